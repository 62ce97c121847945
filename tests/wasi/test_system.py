"""Clocks, polling, randomness, the environment, the log and files, as a guest sees them."""

import hashlib
import os
import time

import pytest

from tests.support.http_scripts import evaluate, script, write_app, write_limits
from tests.support.server import serve

LARGE = bytes(range(251)) * 1000
GRANTS = """
environment = { GREETING = "héllo" }
files = [{ source = "public", destination = "/data" }]
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("my app é")
    for name in ("a.txt", "sub/é b.txt", "swapped.txt", "moved/secret.txt"):
        (root / "public" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "public" / name).write_text(name)
    (root / "public/large.bin").write_bytes(LARGE)
    (root / "secret.txt").write_text("secret")
    return root


@pytest.fixture(scope="module")
def server(root):
    manifests = write_app(root, component=GRANTS), "-f", write_app(root / "b", "bare", ["/bare"])
    environment = {**os.environ, "HOST_SECRET": "secret"}
    with serve(*manifests, *write_limits(root, log_kib=4), env=environment) as server:
        yield server


def test_clocks_and_timers(server):
    def clocks(call):
        import time

        start = call.clock.now()
        late = call.clock.subscribe_duration(2**64 - 1)
        soon = call.clock.subscribe_instant(start + 30_000_000)
        ready = call.poll.poll([late, soon, late])
        waited = call.clock.now() - start
        time.sleep(0.03)
        return list(ready), late.ready(), waited, call.clock.now() - start - waited, time.time()

    before = time.time()
    ready, late, waited, slept, now = evaluate(server, clocks)
    assert (ready, late) == ([1], False)
    assert min(waited, slept) >= 30_000_000
    assert before <= now <= time.time()


def test_each_request_has_a_fresh_instance_and_fresh_randomness(server):
    def remember(call):
        import os

        seen = hasattr(os, "seen")
        os.seen = True
        return seen, os.urandom(100)

    (first_seen, first), (second_seen, second) = (evaluate(server, remember) for _ in range(2))
    assert (first_seen, second_seen, len(first)) == (False, False, 100)
    assert first != second


def test_a_guest_sees_only_its_own_environment_and_no_input(server):
    def look(call):
        import os
        import sys

        return dict(os.environ), sys.stdin.read()

    environment, text = evaluate(server, look)
    assert (environment["GREETING"], "HOST_SECRET" in environment, text) == ("héllo", False, "")
    assert "GREETING" not in evaluate(server, look, path="/bare")[0]


def test_output_and_tracebacks_reach_the_log_under_the_guests_name(server):
    def talk(call):
        import os

        os.write(1, "split é".encode()[:-1])
        os.write(2, b"on stderr\r\n")
        os.write(1, "é".encode()[-1:] + b" \x1b[2J\nunfinished")
        raise ValueError("my mistake")

    assert server.client.get("/", headers=script(talk)).status_code == 500
    for line in ("on stderr", r"split é \\x1b\[2J", "ValueError: my mistake", "unfinished"):
        server.logged(rf"(?m)^\[app/main\] {line}$")


@pytest.mark.parametrize("noise", [b"x" * 1000, b"\n" * 1000], ids=["one line", "empty lines"])
def test_the_log_is_limited(server, noise):
    def shout(call, noise):
        import os

        return sum(os.write(1, noise) for _ in range(200))

    before = len(server.log())
    assert evaluate(server, shout, noise) == 200_000
    added = server.log()[before:]
    assert len(added) < 5000
    assert added.count("limits.log_kib") == 1


def test_mounted_files_read_as_files_do(server, root):
    def read(call):
        import hashlib
        import os

        with open("/data/large.bin", "rb") as file:  # noqa: PTH123
            whole = hashlib.sha256(file.read()).hexdigest()
            file.seek(-3, os.SEEK_END)
            end = file.read(), os.pread(file.fileno(), 2, 5)
            status = os.fstat(file.fileno())
        with open("data/sub/../sub/./é b.txt") as file:  # noqa: PTH123
            text = file.read()
        tree = [(path, sorted(files)) for path, _, files in sorted(os.walk("/"))]
        return whole, end, status.st_size, status.st_mtime_ns, text, tree

    assert evaluate(server, read) == (
        hashlib.sha256(LARGE).hexdigest(),
        (LARGE[-3:], LARGE[5:7]),
        len(LARGE),
        (root / "public/large.bin").stat().st_mtime_ns,
        "sub/é b.txt",
        [
            ("/", []),
            ("/data", ["a.txt", "large.bin", "swapped.txt"]),
            ("/data/moved", ["secret.txt"]),
            ("/data/sub", ["é b.txt"]),
        ],
    )


def open_each(call, paths):
    """Straight through WASI, as the guest's C library would tidy the paths first."""
    ((top, _),) = call.preopens.get_directories()
    files = call.filesystem
    how = files.OpenFlags(0), files.DescriptorFlags.READ
    return [call.failure(top.open_at, files.PathFlags.SYMLINK_FOLLOW, path, *how) for path in paths]


def test_no_path_leaves_the_mounts(server, root):
    expected = {
        "data/a.txt": None,
        "data/../secret.txt": "NO_ENTRY",
        "data/../../secret.txt": "NOT_PERMITTED",
        "../data/a.txt": "NOT_PERMITTED",
        str(root / "secret.txt"): "NOT_PERMITTED",
        "data/..\\secret.txt": "NO_ENTRY",
        "data/a.txt\0": "NO_ENTRY",
        "data/a.txt/..": "NOT_DIRECTORY",
        "": "NO_ENTRY",
    }
    assert evaluate(server, open_each, list(expected)) == list(expected.values())

    def mounts(call):
        return len(call.preopens.get_directories())

    assert evaluate(server, mounts, path="/bare") == 0


def test_a_link_that_replaces_a_mounted_file_or_folder_is_not_followed(server, root):
    paths = ["data/swapped.txt", "data/moved/secret.txt"]
    assert evaluate(server, open_each, paths) == [None, None]
    for name, target in [("swapped.txt", root / "secret.txt"), ("moved", root)]:
        (root / "public" / name).rename(root / f"old-{name}")
        (root / "public" / name).symlink_to(target)
    try:
        assert evaluate(server, open_each, paths) == ["NOT_PERMITTED"] * 2
    finally:
        for name in ("swapped.txt", "moved"):
            (root / "public" / name).unlink()
            (root / f"old-{name}").rename(root / "public" / name)


def test_nothing_can_be_changed(server, root):
    def change(call):
        import os

        return [
            call.failure(open, "/data/a.txt", "w"),
            call.failure(open, "/data/a.txt", "r+"),
            call.failure(open, "/data/new.txt", "x"),
            call.failure(os.remove, "/data/a.txt"),
            call.failure(os.mkdir, "/data/new"),
            call.failure(os.rename, "/data/a.txt", "/data/b.txt"),
            call.failure(os.symlink, "../secret.txt", "/data/link"),
            call.failure(os.utime, "/data/a.txt"),
        ]

    assert evaluate(server, change) == ["EROFS"] * 8
    assert (root / "public/a.txt").read_text() == "a.txt"
