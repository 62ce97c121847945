"""The mounted tree resolves paths as the operating system does, but for leaving it."""

import errno
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wasmllm.errors import ConfigError
from wasmllm.sandbox import Err, Guest
from wasmllm.wasi.filesystem import Descriptor, mount

FILES = ("a/a/f", "a/f", "b/f", "f")
NONE = frozenset()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def open_top(files):
    return Descriptor(Guest("test"), mount(files))


def by_the_system(root, names):
    """Walks a step at a time, to notice a path that steps out of `root`."""
    for length in range(1, len(names) + 1):
        path = "/".join([str(root), *names[:length]])
        try:
            os.lstat(path)
        except OSError as error:
            return {errno.ENOENT: "no-entry", errno.ENOTDIR: "not-directory"}[error.errno]
        if os.path.samestat(os.lstat(path), root.parent.stat()):
            return "not-permitted"
    target = root / "/".join(names)
    return target.read_bytes() if target.is_file() else "is-directory"


@settings(max_examples=500)
@given(st.lists(st.sampled_from(["a", "b", "f", "x", ".", "..", ""]), max_size=6))
def test_any_path_leads_where_the_system_says_or_is_refused(root, names):
    top = open_top({f"/{name}": root / name for name in FILES})
    try:
        found = top.open_at(NONE, "/".join([".", *names]), NONE, NONE).read(100, 0)[0]
    except Err as error:
        found = error.value
    assert found == by_the_system(root, [".", *names])


def test_a_file_that_is_replaced_while_open_is_not_read_half_old_and_half_new(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).write_text(name)
    stream = open_top({"/f": tmp_path / "old"}).open_at(NONE, "f", NONE, NONE).read_via_stream(0)
    assert stream.read(1) == b"o"
    (tmp_path / "new").replace(tmp_path / "old")
    with pytest.raises(Err) as failed:
        stream.read(1)
    assert failed.value.value.value.filesystem_code == "io"


def test_a_name_cannot_be_both_a_file_and_a_folder(root):
    with pytest.raises(ConfigError, match="both a file and a folder"):
        mount({"/a": root / "f", "/a/b": root / "f"})
