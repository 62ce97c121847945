"""The granted models and their tokenizers."""

from collections.abc import Iterable

from wasmllm_sdk._bindings.imports import llm_models
from wasmllm_sdk.llm import _values
from wasmllm_sdk.llm._errors import calls_host
from wasmllm_sdk.llm._prompts import Prompt, host_prompt


@calls_host
def models() -> list[str]:
    """The names granted to this guest."""
    return llm_models.granted()


@calls_host
def tokenize(model: str, prompt: Prompt) -> list[int]:
    """The ids that the model would read for this text or these messages."""
    return llm_models.tokenize(_values.text(model, "model"), host_prompt(prompt))


@calls_host
def count_tokens(model: str, prompt: Prompt) -> int:
    """How many tokens the model would read for this text or these messages."""
    return llm_models.count_tokens(_values.text(model, "model"), host_prompt(prompt))


@calls_host
def detokenize(model: str, tokens: Iterable[int]) -> str:
    """The text of these ids, without special tokens."""
    return llm_models.detokenize(_values.text(model, "model"), _values.token_ids(tokens))
