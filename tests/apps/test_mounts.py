import glob
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm.apps import mounts as mounts_module
from wasmllm.apps.mounts import Mounts
from wasmllm.config.manifest_tables import Component, Placement
from wasmllm.errors import ConfigError

FILES = [
    "a.txt",
    "web/é\u202fb.html",
    "web/.hidden",
    "web/js/x.js",
    "web/js/x.map",
    "web/js/old/a.txt",
]


def fill(root):
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


@pytest.fixture
def root(tmp_path):
    return fill(tmp_path / "my [app]")


def mount(root, *files, exclude=(), private=()):
    component = Component(source="", files=list(files), exclude_files=list(exclude))
    return Mounts(root, component, lambda path: path.name in private)


def contents(mounts):
    return {path: file.read_text() for path, file in mounts.files.items()}


def test_paths_and_placements(root):
    (root.parent / "shared.txt").write_text("shared")
    mounts = mount(
        root,
        "./a.txt",
        "web/js/old/",
        Placement("web/js/old", "/"),
        Placement("../shared.txt", "s"),
    )
    old = "web/js/old/a.txt"
    assert contents(mounts) == {"/a.txt": old, f"/{old}": old, "/s": "shared"}


PARTS = st.sampled_from(["*", "**", "web", "js", "*.txt", "?.*", "[aw]*"])


@given(st.lists(PARTS, min_size=1, max_size=4).map("/".join).filter(glob.has_magic))
def test_a_glob_finds_what_pythons_does(pattern):
    with tempfile.TemporaryDirectory() as folder:
        root = fill(Path(folder))
        found = glob.glob(pattern, root_dir=root, recursive=True, include_hidden=True)  # noqa: PTH207
        assert set(mount(root, pattern).files) == {f"/{name}" for name in found if name in FILES}


@pytest.mark.parametrize(
    ("exclude", "gone"),
    [
        ("*.map", {"web/js/x.map"}),
        ("**/a.txt", {"a.txt", "web/js/old/a.txt"}),
        ("./web/**/x.*", {"web/js/x.js", "web/js/x.map"}),
        ("web/js/old", {"web/js/old/a.txt"}),
    ],
)
def test_exclusions_name_the_apps_paths(root, exclude, gone):
    mounts = mount(root, Placement(".", "/elsewhere"), exclude=[exclude])
    assert set(FILES) - set(contents(mounts).values()) == gone


@pytest.mark.parametrize("files", ["web", "web/**/*", Placement("web", "/web")])
def test_no_link_leads_out_of_its_mount(root, files):
    before = contents(mount(root, files))
    for name, target in {"up": "..", "file": "../a.txt", "whole": root / "a.txt"}.items():
        (root / "web" / name).symlink_to(target)
    for name, target in {"loop": "loop", "here": ".", "broken": "no", "in": "js/x.js"}.items():
        (root / "web" / name).symlink_to(target)
    mounts = mount(root, files)
    assert contents(mounts) == {**before, "/web/in": "web/js/x.js"}
    assert mounts.notices == [
        "not mounted, since a link may not lead out of its mount: web/file, web/up, web/whole"
    ]


def test_a_link_reaches_nothing_that_is_private_or_excluded(root):
    (root / "old").symlink_to("web/js/old")
    (root / "script").symlink_to("web/js/x.js")
    (root / "page").symlink_to("web/é\u202fb.html")
    mounts = mount(root, "**/*", private=["js"], exclude=["web/*.html"])
    assert set(mounts.files) == {"/a.txt", "/web/.hidden"}
    assert set(mount(root, "a.txt", private=["a.txt"]).files) == {"/a.txt"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("../*", "leaves the app's folder"),
        ("/a.txt", "leaves the app's folder"),
        ("b.txt", "no file or folder"),
        (Placement("web", "/a/../.."), "holds `..`"),
        (Placement("a.txt", "/"), "needs a file's name"),
    ],
)
def test_refusals(root, files, message):
    with pytest.raises(ConfigError, match=message):
        mount(root, files)


def test_an_empty_glob_is_reported(root):
    assert mount(root, "wbe/*").notices == ["`wbe/*` matches no file"]


def test_links_cannot_multiply_a_tree_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts_module, "MAX_ENTRIES", 500)
    for level in range(40):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    with pytest.raises(ConfigError, match="over 500 entries"):
        mount(tmp_path, "**/*")


@pytest.mark.parametrize(
    ("pattern", "found"),
    [("[^a]", {"^", "a"}), ("a\\*", {"a\\b"}), ("{a,b}*", {"{a,b}"}), ("[[:alpha:]]", {"a]"})],
)
def test_only_spins_wildcards_are_special(tmp_path, pattern, found):
    for name in ("a", "b", "^", "a\\b", "a*", "a]", "{a,b}"):
        (tmp_path / name).touch()
    assert set(mount(tmp_path, pattern).files) == {f"/{name}" for name in found}


def test_a_glob_does_not_try_every_way_to_match(tmp_path):
    (folder := tmp_path.joinpath(*"a" * 60)).mkdir(parents=True)
    (folder / ("a" * 200)).touch()
    assert mount(tmp_path, "**/a/" * 20 + "*a" * 20 + "*b").files == {}


def test_a_folder_in_which_nothing_can_match_is_not_read(root, monkeypatch):
    monkeypatch.setattr(mounts_module, "MAX_ENTRIES", 5)
    assert set(mount(root, "*/*.html").files) == {"/web/é\u202fb.html"}
