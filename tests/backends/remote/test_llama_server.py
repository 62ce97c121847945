"""A real guest on llama.cpp's server: from PATH, or else conda-forge's, installed by micromamba."""

import ast
import json
import shutil
import socket
import subprocess
from contextlib import closing, suppress

import httpx
import pytest
from filelock import FileLock

from benchmarks.gguf_file import write_gguf
from tests.support.engines import backend_from, request
from tests.support.hub import SMOL, snapshot
from tests.support.remote import complete
from tests.support.scripts import write_config
from tests.support.server import eventually
from tests.support.serving import run_guest
from wasmllm.inference import Chat, Message
from wasmllm.machine import cache_directory
from wasmllm.store.directory import read_directory

GUEST = """
FRANCE, GREEDY = "The capital of France is", {"temperature": 0, "max_tokens": 6}
ASK = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
SCHEMA |= {"required": ["city"], "additionalProperties": False}

def seen(answer):
    usage = answer.usage
    counts = usage.prompt_token_count, usage.generated_token_count
    return answer.text, answer.finish_reason.value, counts

def failure(*arguments, **options):
    try:
        llm.infer(*arguments, **options)
    except llm.LlmError as error:
        return type(error).__name__

[first] = llm.chat("smol", ASK, logprobs=2, temperature=0, max_tokens=1).logprobs
[raw] = llm.infer("smol", FRANCE, logprobs=0, temperature=0, max_tokens=1).logprobs
print({
    "raw": seen(llm.infer("smol", FRANCE, **GREEDY)),
    "chat": seen(llm.chat("smol", ASK, **GREEDY)),
    "stop": llm.infer("smol", FRANCE, stop=".", **GREEDY).text,
    "tokens": [(token.id, token.text) for token in (raw, first, *first.alternatives)],
    "choice": llm.infer("smol", FRANCE, choices=[' "Paris" \\\\ é🦙']).text,
    "long": failure("smol", "word " * 9000),
    "logprob": first.logprob,
    "schema": [
        llm.chat("smol", ASK, json_schema=SCHEMA, temperature=0).text,
        llm.infer("smol", FRANCE, json_schema=SCHEMA, temperature=0).text,
    ],
})
"""
SPIN_GUEST = """
from wasmllm_sdk._bindings.imports import spin_llm
parameters = spin_llm.InferencingParams(20, 1.1, 64, 0.0, 40, 0.9)
print(spin_llm.infer("smol", "What is the capital of France?", parameters).text)
"""


def llama_server():
    prefix = cache_directory("test-programs") / "llama.cpp"
    with FileLock(f"{prefix}.lock"):
        if program := shutil.which("llama-server") or shutil.which(prefix / "bin/llama-server"):
            return program
        assert shutil.which("micromamba"), "put llama-server or micromamba on PATH"
        install = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
        subprocess.run([*install, "--channel", "conda-forge", "llama.cpp=*=cpu*"], check=True)
    return prefix / "bin/llama-server"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    file = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    write_gguf(read_directory(snapshot(SMOL)), file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [llama_server(), "--model", file, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--api-key", "secret", "--ctx-size", "512", "--parallel", "1", "--threads", "1"]
    with subprocess.Popen([*command, "--offline", "--no-warmup"]) as process:

        def is_ready():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        try:
            eventually(is_ready, 240)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
    file.unlink()


def remote(directory, url, more=""):
    table = f'type = "remote_http"\napi_type = "open_ai"\nurl = "{url}"\nauth_token = "secret"'
    return write_config(directory, {}, f"[llm_compute]\n{table}\n{more}")


def test_a_guest_gets_what_it_does_from_the_local_model(url, tmp_path):
    there = run_guest(GUEST, remote(tmp_path, url, 'server = "llama.cpp"'), "smol").stdout
    here = run_guest(GUEST, write_config(tmp_path, {"smol": snapshot(SMOL)}), "smol").stdout
    there, here = ast.literal_eval(there), ast.literal_eval(here)
    assert there.pop("logprob") == pytest.approx(here.pop("logprob"), abs=0.1)
    for answers in (there, here):
        assert [list(json.loads(text)) for text in answers.pop("schema")] == [["city"]] * 2
    assert there == here
    assert (there["stop"], there["long"]) == (" Paris", "TooLongError")


def test_a_last_message_is_continued_and_not_repeated(url, tmp_path):
    said = (
        Message("user", ("What is the capital of France?",)),
        Message("assistant", ("The capital of France is",)),
    )
    chat = Chat(said, thinking=False, continue_final_message=True)
    config = remote(tmp_path, url, 'server = "llama.cpp"').read_text()
    with closing(backend_from(tmp_path, config)) as backend:
        text = complete(backend, request(chat, temperature=0, max_tokens=1)).text
    assert text == " Paris"


def test_spins_interface_with_spins_own_config(url, tmp_path):
    assert "Paris" in run_guest(SPIN_GUEST, remote(tmp_path, url), "smol").stdout
