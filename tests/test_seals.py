import os

import pytest

from wasmllm import seals


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "entrée 1.bin").write_bytes(b"weights" * 1000)
    assert not seals.is_intact(file)
    seals.seal(file)
    return file


def test_a_file_is_read_again_only_after_a_change_or_a_restart(file, monkeypatch):
    reads, checksum = [], seals._checksum
    monkeypatch.setattr(seals, "_checksum", lambda file: reads.append(1) or checksum(file))

    def reads_after_two_starts():
        assert [seals.is_intact(file), seals.is_intact(file)] == [True, True]
        return len(reads)

    assert reads_after_two_starts() == 0
    os.utime(file, (0, 0))
    assert reads_after_two_starts() == 1
    monkeypatch.setattr(seals, "_boot", lambda: "another")
    assert reads_after_two_starts() == 2


@pytest.mark.parametrize("content", [b"", b"weights" * 999, b"weights" * 999 + b"weighty"])
def test_damage_is_found_though_the_files_time_is_kept(file, content):
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # Some file systems' clocks are coarse.
        file.write_bytes(content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not seals.is_intact(file)


@pytest.mark.parametrize("content", [b"", b"\0" * 80, b"\xff\xfe 1"])
def test_a_damaged_seal_vouches_for_nothing(file, content):
    seals.seal_of(file).write_bytes(content)
    assert not seals.is_intact(file)
