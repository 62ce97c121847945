"""`wasmllm run`, as a process, with a real guest."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.scripts import scripted_guest, write_config
from tests.support.server import eventually
from tests.support.tiny_models import copy_model, tiny_model

INFER = """
from wasmllm_sdk import llm
print(llm.infer("tiny", "hi", max_tokens=3, choices=["a long answer"]).usage.generated_token_count)
"""
STREAM_FOR_EVER = """
from wasmllm_sdk import llm
stream = llm.stream("tiny", "hi")
print(ascii(next(stream)), flush=True)
while True:
    llm.infer("tiny", "hi")
"""


@pytest.fixture
def config(tmp_path):
    return write_config(tmp_path, {"tiny": tiny_model()})


def command(script, *flags, component=None, arguments=()):
    start = [sys.executable, "-m", "wasmllm", "run", component or scripted_guest()]
    return [*start, "--log-level=error", *flags, "--", script, *arguments]


def run(script, *flags, stdin="", **keywords):
    return subprocess.run(
        command(script, *flags, **keywords), input=stdin, capture_output=True, encoding="utf-8"
    )


def assert_one_message(result, *words):
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert [word for word in words if word not in line] == []


def test_a_guest_infers(config):
    result = run(INFER, "--ai-model", "tiny", "--runtime-config-file", config)
    assert (result.returncode, result.stdout, result.stderr) == (0, "3\n", "")


def test_a_guest_has_the_stdio_and_arguments_and_only_the_variables_it_is_given():
    script = "import os, sys; print(sys.argv[1:], dict(os.environ), input())"
    result = run(script, "--env", "A=b=c", arguments=["--flag", "é 🦙"], stdin="歪\n")
    assert result.stdout == "['--flag', 'é 🦙'] {'A': 'b=c'} 歪\n"


@pytest.mark.parametrize(
    ("script", "code", "said"),
    [
        ("import sys; sys.exit(0)", 0, ""),
        ("def main(): return 3", 1, ""),
        ("import sys; sys.exit('no input')", 1, "no input"),
        ("1 / 0", 1, "ZeroDivisionError: division by zero"),
    ],
)
def test_the_exit_code_tells_success_from_failure(script, code, said):
    result = run(script)
    assert (result.returncode, result.stderr.strip().rpartition("\n")[2]) == (code, said)


def test_a_guest_ends_quietly_when_its_reader_has_left():
    endless = command("while True: print('y')")
    with subprocess.Popen(endless, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as host:
        assert host.stdout.readline() == b"y\n"
        host.stdout.close()
        assert (host.stderr.read(), host.wait()) == (b"", 1)


def test_a_model_that_was_not_granted(config):
    assert_one_message(run(INFER, "--runtime-config-file", config), "--ai-model tiny")


def test_a_missing_model(tmp_path):
    assert_one_message(run(INFER, "--ai-model=tiny", "--state-dir", tmp_path), "tiny", "pull")


def test_a_broken_model(tmp_path):
    weights = copy_model("llama", tmp_path / "ai-models" / "tiny") / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    result = run(INFER, "--ai-model=tiny", "--state-dir", tmp_path)
    assert_one_message(result, "tiny")


def test_a_misspelt_key(tmp_path):
    config = write_config(tmp_path, {"tiny": {"quantise": "int8"}})
    assert_one_message(run(INFER, "--runtime-config-file", config), "quantise", "`quantize`")


@pytest.mark.parametrize("content", [None, b"", b"print('hello')", b"\0asm\1\0\0\0"])
def test_a_file_that_is_no_component(tmp_path, content):
    file = tmp_path / "app.wasm"
    if content is not None:
        file.write_bytes(content)
    assert_one_message(run("", component=file), str(file))


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_worker_outlives_an_interrupted_or_killed_host(config, how, code):
    with subprocess.Popen(
        command(STREAM_FOR_EVER, "--ai-model=tiny", "--runtime-config-file", config),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell's background jobs, such as this test run may be, inherit it ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as host:
        try:
            assert host.stdout.readline()
            (worker,) = psutil.Process(host.pid).children(recursive=True)
            # A terminal sends Ctrl-C to the whole group.
            (os.killpg if how is signal.SIGINT else os.kill)(host.pid, how)
            errors = host.communicate(timeout=120)[1]
        finally:
            host.kill()
    assert (host.returncode, errors.strip()) == (code, b"")
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_a_command_awaits_several_generations(config):
    script = """
import asyncio
from wasmllm_sdk import llm
async def both():
    await asyncio.sleep(0.01)
    return await asyncio.gather(*(llm.stream("tiny", "hi", choices=[x]) for x in "ab"))
print([answer.text for answer in asyncio.run(both())])
"""
    result = run(script, "--runtime-config-file", config, "--ai-model=tiny")
    assert result.stdout == "['a', 'b']\n", result.stderr


def test_a_long_print_arrives_whole():
    result = run("import sys; print('x' * 200_000); print('é' * 3_000_000, file=sys.stderr)")
    assert (result.stdout, result.stderr) == ("x" * 200_000 + "\n", "é" * 3_000_000 + "\n")
