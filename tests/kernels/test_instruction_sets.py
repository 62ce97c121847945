"""check/ on every instruction set: on this processor under sanitizers, and emulated."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from wasmllm import kernels
from wasmllm.kernels.library import instruction_sets

HERE = Path(__file__).parent
SOURCES = Path(kernels.__file__).parent
FLAGS = [*(SOURCES / "compile_flags.txt").read_text().split(), f"-I{SOURCES}"]
FLAGS += ["-Werror", "-Wno-missing-field-initializers"]
COMPILER = os.environ.get("CC", "cc")
SEEDS = "66"
VNNI = ["avx512_vnni.c", "avx_vnni.c"]

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates on x86-64 only")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def build(directory, flags, special=(), special_flags=(), compiler=COMPILER):
    """The sources named in `special` get `special_flags` in place of `flags`."""
    objects = []
    for source in [*HERE.glob("check/*.c"), *SOURCES.glob("*.c")]:
        objects.append(directory / f"{source.parent.name}-{source.stem}.o")
        own = special_flags if source.name in special else flags
        run(compiler, *FLAGS, *own, "-c", source, "-o", objects[-1])
    run(compiler, *FLAGS, *flags, *objects, "-lm", "-o", directory / "check")
    return directory / "check"


def test_this_processors_sets_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-Og", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    unusable = [name for name in VNNI if name[:-2].replace("_", "-") not in instruction_sets()]
    program = build(tmp_path, flags, unusable, ["-Og"])
    assert run(program, SEEDS) == list(instruction_sets())


@on_x86
def test_vnni_through_simde(tmp_path):
    emulation = ["-Og", "-mavx2", "-mfma", "-mf16c", "-w", "-include", HERE / "emulated_vnni.h"]
    program = build(tmp_path, ["-Og", "-DEMULATED_VNNI"], VNNI, emulation)
    assert run(program, SEEDS) == ["avx512-vnni", "avx-vnni"]


@on_x86
def test_neon_under_qemu_and_an_older_arm_processor_without_it(tmp_path):
    program = build(tmp_path, ["-static"], compiler="aarch64-linux-gnu-gcc")
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", program, "22") == ["neon-dot", "portable"]
    assert run("qemu-aarch64", "-cpu", "cortex-a72", program, "1") == ["portable"]
