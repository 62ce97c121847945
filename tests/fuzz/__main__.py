"""Coverage-guided fuzzing: `python -m tests.fuzz [--seconds N] [TARGET ...]`.

Each target's corpus grows under build/fuzz/ from run to run, and an input that fails is left there.
"""

import argparse
import gc
import logging
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import FunctionType

import atheris

OUTPUT = Path(__file__).parents[2] / "build/fuzz"
WATCHED = {
    "boundary": ["wasmllm.sandbox", "wasmllm.wasi", "wasmllm.capabilities"],
    "binaries": ["wasmllm.sandbox"],
    "values": ["wasmllm.sandbox"],
    "interfaces": ["wasmllm.sandbox.wit"],
    "manifests": ["wasmllm.config", "wasmllm.http.routing", "tomllib"],
    "grammars": ["wasmllm.engine"],
}
"""The packages whose coverage guides each target."""


def fuzz(name, seconds):
    """Never returns: libFuzzer ends the process."""
    from tests.fuzz.targets import TARGETS

    _instrument(tuple(WATCHED[name]))
    logging.disable()
    (corpus := OUTPUT / name).mkdir(parents=True, exist_ok=True)
    (scratch := OUTPUT / f"{name}-scratch").mkdir(exist_ok=True)
    with ExitStack() as stack:
        target = TARGETS[name](scratch, stack)
        for index, seed in enumerate(target.seeds):
            (corpus / f"seed-{index}").write_bytes(seed)
        flags = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", "-timeout=60"]
        # Wasmtime turns a guest's faults into traps, in handlers of its own.
        flags += [f"-handle_{signal}=0" for signal in ("segv", "bus", "ill", "fpe")]
        atheris.Setup(
            [name, *flags, "-len_control=0", "-print_final_stats=1", str(corpus)], target.run
        )
        atheris.Fuzz()


def _instrument(packages):
    """After importing, as atheris's import hook cannot tell one subpackage from another."""
    for function in [each for each in gc.get_objects() if type(each) is FunctionType]:
        is_outermost = "<" not in function.__code__.co_qualname  # The others are within one.
        if is_outermost and function.__globals__.get("__name__", "").startswith(packages):
            atheris.instrument_func(function)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(WATCHED))
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(WATCHED):
        parser.error(f"there is no target {unknown.pop()}")
    if len(options.targets) == 1:
        fuzz(options.targets[0], options.seconds)
    command = [sys.executable, "-m", "tests.fuzz", f"--seconds={options.seconds}"]
    names = options.targets or WATCHED
    if failed := [name for name in names if subprocess.run([*command, name]).returncode]:
        sys.exit(f"These targets found a fault: {', '.join(failed)}")


if __name__ == "__main__":
    main()
