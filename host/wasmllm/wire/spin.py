"""Spin's remote protocol: `/infer` and `/embed`."""

import math

from msgspec import Struct

from wasmllm.inference import Options
from wasmllm.wire.openai import Count


class Parameters(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    max_tokens: int = 100
    repeat_penalty: float = 1.1
    repeat_penalty_last_n_token_count: int = 64
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.9

    def options(self) -> Options:
        window = self.repeat_penalty_last_n_token_count
        return Options(
            max_tokens=self.max_tokens,
            # Guests switch the penalty off by its window, and then leave any number here.
            repeat_penalty=self.repeat_penalty if window else 1.0,
            repeat_last_n=window,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            # Spin's SDKs fill in the defaults themselves, as 32-bit floats.
            unchosen=frozenset(
                name
                for name in ("temperature", "top_k", "top_p", "repeat_penalty")
                if math.isclose(getattr(self, name), getattr(_DEFAULTS, name), rel_tol=1e-6)
            ),
        )


_DEFAULTS = Parameters()


class Infer(Struct):
    model: str
    prompt: str
    options: Parameters | None = None


class Embed(Struct):
    model: str
    input: tuple[str, ...]


class PromptCount(Struct, rename="camel"):
    prompt_token_count: Count


class Counts(PromptCount, rename="camel"):
    generated_token_count: Count = 0


class Inferred(Struct):
    text: str
    usage: Counts


class Embedded(Struct):
    embeddings: list[list[float]]
    usage: PromptCount
