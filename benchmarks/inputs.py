"""The models and the text that are measured."""

import functools
import itertools
import random
import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from wasmllm.store.directory import read_directory
from wasmllm.text.tokenizer import Tokenizer

REPOSITORIES = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "Granite MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "MPNet": "sentence-transformers/all-mpnet-base-v2",
    "ModernBERT": "answerdotai/ModernBERT-base",
}
END_TOKENS = (0, 1, 2)
"""SmolLM2's control tokens."""
PROSE = (Path(__file__).parent / "prose.txt").read_text("utf-8")


@functools.cache
def model_path(name: str) -> Path:
    """The directory of one of REPOSITORIES, downloaded on first use."""
    disable_progress_bars()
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


def prose_tokens(count: int, start: int = 0) -> list[int]:
    """Of the tokenizer that the three generators share."""
    tokens = itertools.cycle(tokenizer("135M").encode(PROSE))
    return list(itertools.islice(tokens, start, start + count))


class Prompts:
    """Each begins with a word of its own, so that no cache can answer any part of it."""

    def __init__(self) -> None:
        words = (tokenizer("135M").decode([token]) for token in itertools.count(1000))
        self._words = (word for word in words if re.fullmatch(" [a-z]+", word))
        self._prose = prose_tokens(10_000)
        self._random = random.Random(0)

    def take(self, tokens: int) -> str:
        """Text of that many tokens, give or take one."""
        start = self._random.randrange(2000)
        return next(self._words) + tokenizer("135M").decode(self._prose[start : start + tokens - 1])


def passages(count: int, fewest: int = 3, most: int = 120) -> list[str]:
    """Different runs of so many words, most of them nearer the fewest."""
    words, generator = PROSE.split(), random.Random(0)
    lengths = [round(fewest * (most / fewest) ** generator.random()) for _ in range(count)]
    starts = generator.sample(range(len(words) - most), count)
    return [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)]
