"""The resource `options`."""

import math
from dataclasses import replace
from typing import Any

from wasmllm.capabilities.llm.access import Access, size_of
from wasmllm.inference import Choices, JsonSchema, Options, Regex

DEFAULTS = Options(max_tokens=512, temperature=0.8, top_k=40, top_p=0.9, repeat_last_n=64)
_SAMPLERS = frozenset(("temperature", "top_k", "top_p"))
_BIAS_BYTES = 120


class OptionsBuilder:
    """Collects values. The back end judges them, the same way for every interface."""

    def __init__(self, access: Access) -> None:
        self.timeout = math.inf
        self._values: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}
        self._charge = access.guest.charge()

    def set_max_tokens(self, count: int) -> None:
        self._set("max_tokens", count)

    def set_temperature(self, temperature: float) -> None:
        self._set("temperature", temperature)

    def set_top_k(self, count: int) -> None:
        self._set("top_k", count)

    def set_top_p(self, probability: float) -> None:
        self._set("top_p", probability)

    def set_min_p(self, share: float) -> None:
        self._set("min_p", share)

    def set_repeat_penalty(self, penalty: float) -> None:
        self._set("repeat_penalty", penalty)

    def set_repeat_last_n(self, count: int) -> None:
        self._set("repeat_last_n", count)

    def set_presence_penalty(self, penalty: float) -> None:
        self._set("presence_penalty", penalty)

    def set_frequency_penalty(self, penalty: float) -> None:
        self._set("frequency_penalty", penalty)

    def set_logit_bias(self, bias: list[tuple[int, float]]) -> None:
        self._set("logit_bias", tuple(bias), _BIAS_BYTES * len(bias))

    def set_banned_words(self, words: list[str]) -> None:
        self._set("banned_words", tuple(words), size_of(words))

    def set_seed(self, seed: int) -> None:
        self._set("seed", seed)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds

    def set_stop(self, strings: list[str]) -> None:
        self._set("stop", tuple(strings), size_of(strings))

    def set_logprobs(self, alternatives: int) -> None:
        self._set("logprobs", alternatives)

    def set_json_schema(self, schema: str) -> None:
        self._set("constraint", JsonSchema(schema), size_of([schema]))

    def set_regex(self, pattern: str) -> None:
        self._set("constraint", Regex(pattern), size_of([pattern]))

    def set_choices(self, choices: list[str]) -> None:
        self._set("constraint", Choices(tuple(choices)), size_of(choices))

    def set_thinking_budget(self, count: int) -> None:
        self._set("thinking_budget", count)

    def close(self) -> None:
        self._charge.close()

    @property
    def size(self) -> int:
        return self._charge.size

    def build(self) -> Options:
        return replace(DEFAULTS, **self._values, unchosen=_SAMPLERS.difference(self._values))

    def _set(self, name: str, value: object, size: int = 0) -> None:
        self._charge.resize(self.size - self._sizes.get(name, 0) + size)
        self._values[name], self._sizes[name] = value, size
