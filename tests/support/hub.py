"""Real models, downloaded once into the Hugging Face cache."""

import functools
from pathlib import Path

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"


@functools.cache
def snapshot(repository):
    return Path(
        snapshot_download(
            repository,
            allow_patterns=["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"],
            ignore_patterns=["onnx/*", "openvino/*", "runs/*"],
        )
    )
