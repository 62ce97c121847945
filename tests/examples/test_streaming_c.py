"""The C example, built as its first lines say."""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.apps import wasmllm
from tests.support.guests import ROOT
from tests.support.mock_server import mock_server, stream
from tests.support.remote import OPEN_AI, delta


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    shutil.copy(ROOT / "examples/streaming-c/app.c", folder)
    [command] = (line for line in (folder / "app.c").open() if line.startswith("//   clang"))
    flags = ["-Wall", "-Werror"]
    subprocess.run([*shlex.split(command.removeprefix("//")), *flags], cwd=folder, check=True)
    return folder


def test_words_are_printed_before_the_answer_has_ended(folder):
    with mock_server(stream(delta(content="Ré"), delta(content="ponse"), then="stall")) as remote:
        config = folder / "remote.toml"
        config.write_text(f'[models.llama2-chat.remote]\n{OPEN_AI}url = "{remote.url}"')
        command = [sys.executable, "-m", "wasmllm", "run", "app.wasm", "--ai-model", "llama2-chat"]
        command += ["--runtime-config-file", config, "--", "Où?"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            printed = process.stdout.read(len("Réponse"))
            process.kill()
    assert printed == "Réponse"
    assert remote.received[0].body["messages"] == [{"role": "user", "content": "Où?"}]


def test_an_error_is_printed_with_its_remedy(folder):
    result = wasmllm("run", "app.wasm", cwd=folder)
    assert result.returncode == 1
    assert "--ai-model" in result.stderr
