"""What a peer's user writes round MiniLM's ONNX file."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from benchmarks.harness import items_a_second

BATCH_SIZES = (1, 4, 8, 16, 32)


class Encoder:
    """Tokenises, sorts by length, pads each batch and pools, all in the caller's process."""

    def __init__(self, run: Callable[[dict[str, Any]], Any], tokenizer: str) -> None:
        self._run, self._tokenizer = run, tokenizers.Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(256)

    def embed(self, texts: Sequence[str], batch_size: int = 8) -> NDArray[np.float32]:
        encoded = [each.ids for each in self._tokenizer.encode_batch_fast(list(texts))]
        order = sorted(range(len(texts)), key=lambda index: len(encoded[index]))
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(encoded[index])] = encoded[index]
            mask = (ids > 0).astype(np.int64)
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[batch] = (mask[:, None].astype(np.float32) @ self._run(feed))[:, 0]
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))

    def rate(self, texts: Sequence[str], batch_size: int) -> float:
        return items_a_second(functools.partial(self.embed, batch_size=batch_size), texts)
