import pytest

from wasmllm.machine import usable_cores, usable_memory


def cgroups(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1048576"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1048576",
        },
    ],
)
def test_a_containers_limits_count(tmp_path, files):
    root = cgroups(tmp_path, files)
    assert (usable_cores(root), usable_memory(root)) == (1, 1 << 20)


def test_an_unlimited_cgroup_changes_nothing(tmp_path):
    machine = usable_cores(tmp_path), usable_memory(tmp_path)
    unlimited = {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
    root = cgroups(tmp_path, {"cpu.max": "max 100000", "memory.max": "max", **unlimited})
    assert (usable_cores(root), usable_memory(root)) == machine
