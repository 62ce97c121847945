"""A one-node Ray cluster for this host alone, which talks to nothing beyond loopback.

Left to its defaults, Ray listens on every interface with no authentication, and asks three clouds'
metadata services where it runs, even with usage statistics off.
"""

import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wasmllm.machine import cache_directory

_OBJECT_STORE_BYTES = 512 << 20
_CONFINED = {
    # Despite its name, this is the switch that makes a node's address 127.0.0.1 on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}


@contextmanager
def private_cluster() -> Iterator[str]:
    """Gives its address, and sets the variables by which Ray in this process may join it.

    It runs in a child process, which ends when this process closes its input or dies.
    """
    os.environ.update(_CONFINED)
    # Ray reads the token once, so a process keeps one for all its clusters.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        assert process.stdout is not None
        if not (address := process.stdout.readline().strip()):
            raise OSError("a local Ray cluster did not start; its own message is above")
        yield address


def _serve() -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory(prefix="ray-") as home:
        _move_home(Path(home))
        import ray

        context = ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            # Ray would ask Google's metadata service about any TPU that it found.
            resources={"TPU": 0},
            logging_level="error",
            log_to_driver=False,
            _temp_dir=home,
        )
        try:
            print(context.address_info["gcs_address"], file=answer, flush=True)
            sys.stdin.read()
        finally:
            ray.shutdown()


def _move_home(home: Path) -> None:
    """Ray skips cloud detection only if the home folder holds a cluster's description."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(Path(cache, "huggingface")))
    os.environ["WASMLLM_CACHE_DIR"] = str(cache_directory(""))
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    os.environ["HOME"] = str(home)
