"""The models and the text that are measured."""

import functools
from pathlib import Path

from huggingface_hub import snapshot_download

from wasmllm.models.directory import read_directory
from wasmllm.models.tokenizer import Tokenizer

REPOSITORIES = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
}
PROSE = (Path(__file__).parent / "prose.txt").read_text("utf-8")


@functools.cache
def model_path(name: str) -> Path:
    """The directory of one of REPOSITORIES, downloaded on first use."""
    return Path(
        snapshot_download(
            REPOSITORIES[name],
            allow_patterns=["*.json", "*.safetensors", "*.txt"],
            ignore_patterns=["onnx/*", "openvino/*", "runs/*"],
        )
    )


@functools.cache
def tokenizer(name: str) -> Tokenizer:
    return Tokenizer(read_directory(model_path(name)))
