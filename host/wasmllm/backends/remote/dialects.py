"""How the servers that we know differ from OpenAI's own."""

from collections.abc import Mapping
from dataclasses import dataclass

from wasmllm.config.compute import ServerKind

_COMMON = ("temperature", "top_p", "frequency_penalty", "seed", "stop", "logprobs", "json_schema")
_STANDARD = (*_COMMON, "presence_penalty", "logit_bias", "thinking", "tool_choice")
_SAMPLERS = ("top_k", "min_p", "repeat_penalty")
_TEMPLATES = ("thinking_budget", "template_arguments", "continue_final_message")
_EXTENDED = (*_STANDARD, *_SAMPLERS, *_TEMPLATES, "choices")


@dataclass(frozen=True)
class Dialect:
    options: tuple[str, ...]
    is_extended: bool = False
    """It continues raw text, reranks, and takes its template's arguments and more samplers."""
    limit_key: str = "max_tokens"
    budget_key: str = "thinking_token_budget"
    refuses_spare_limit: bool = True
    """It wants room in the context for all of `max_tokens`, where others stop when that is full."""


DIALECTS: Mapping[ServerKind, Dialect] = {
    # OpenAI's reasoning models refuse `max_tokens`, and TGI refuses the two together.
    "standard": Dialect(_STANDARD, limit_key="max_completion_tokens"),
    # It skips `logit_bias` and `tool_choice`, and continues a last message of the assistant's.
    "ollama": Dialect(
        (*_COMMON, "presence_penalty", "thinking", "continue_final_message"),
        refuses_spare_limit=False,
    ),
    # Its `logit_bias` is an unused list, and its `presence_penalty` a repeat penalty less 2.
    "tgi": Dialect((*_COMMON, "tool_choice")),
    "llama.cpp": Dialect(
        _EXTENDED, is_extended=True, budget_key="thinking_budget_tokens", refuses_spare_limit=False
    ),
    "vllm": Dialect((*_EXTENDED, "regex", "banned_words"), is_extended=True),
    "wasmllm": Dialect(
        (*_EXTENDED, "regex", "banned_words"), is_extended=True, refuses_spare_limit=False
    ),
}
