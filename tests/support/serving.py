"""`wasmllm serve` on tiny models, and a guest run from the command line."""

import json
import subprocess
import sys

import psutil
from safetensors.numpy import load_file, save_file

from tests.support.scripts import scripted_guest, write_config
from tests.support.server import start
from tests.support.tiny_models import copy_model, edit_json, tiny_model


def tiny_models(directory):
    """The tables of three models. Greedy text from `chat` goes on for many minutes."""
    endless = directory / "endless"
    copy_model("llama", endless)
    edit_json(endless / "config.json", max_position_embeddings=400_000)
    weights = load_file(endless / "model.safetensors")
    added = json.loads((endless / "tokenizer.json").read_bytes())["added_tokens"]
    weights["lm_head.weight"][[token["id"] for token in added]] = 0  # Never the likeliest.
    save_file(weights, endless / "model.safetensors", {"format": "pt"})
    limits = {"max_input_tokens": 2000, "max_total_tokens": 400_000, "speculation": False}
    return {
        "chat": {"path": endless, "threads": 1, **limits},
        "embedder": {"path": tiny_model("bert"), "threads": 1},
        "reranker": {"path": tiny_model("bert-reranker"), "threads": 1},
    }


def model_server(directory, models, more="", *flags, **options):
    config = write_config(directory, models, more)
    return start("serve", "--runtime-config-file", config, *flags, **options)


def run_guest(script, config, *models, **options):
    """Runs Python in a real guest, with the fullest log."""
    command = [sys.executable, "-m", "wasmllm", "run", scripted_guest(), "--log-level=debug"]
    command += ["--runtime-config-file", config, *(f"--ai-model={model}" for model in models)]
    command += ["--", f"from wasmllm_sdk import llm\n{script}"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stderr
    return result


def descendants(word):
    """The processes below this one that have `word` in their command line."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if word in " ".join(process.cmdline()):
                found.append(process)
        except psutil.Error:
            continue
    return found
