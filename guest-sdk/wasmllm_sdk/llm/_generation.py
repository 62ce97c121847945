"""Completion, chat and structured output."""

import json
from typing import TypeVar, Unpack

from wasmllm_sdk._bindings.imports import llm_generation, llm_types
from wasmllm_sdk.llm import _values
from wasmllm_sdk.llm._errors import TooLongError, calls_host
from wasmllm_sdk.llm._messages import Messages
from wasmllm_sdk.llm._options import ChatOptions, Options, configure_chat, host_options
from wasmllm_sdk.llm._prompts import Prompt, ToolChoice, host_chat, host_prompt
from wasmllm_sdk.llm._results import Completion, FinishReason, Stream
from wasmllm_sdk.llm._schema import from_json, json_schema
from wasmllm_sdk.llm._tools import Tools

T = TypeVar("T")


def infer(model: str, prompt: Prompt, **options: Unpack[Options]) -> Completion:
    """Continue a prompt. The result's text is the continuation alone."""
    with stream(model, prompt, **options) as pieces:
        return pieces.result()


@calls_host
def stream(model: str, prompt: Prompt, **options: Unpack[Options]) -> Stream:
    """Start to continue a prompt. Streams that are open together run as one batch."""
    return _start(model, host_prompt(prompt), options)


def chat(
    model: str,
    messages: str | Messages,
    *,
    tools: Tools = (),
    tool_choice: ToolChoice = "auto",
    **options: Unpack[ChatOptions],
) -> Completion:
    """Answer a conversation, through the model's own template. A string is one user message."""
    with stream_chat(model, messages, tools=tools, tool_choice=tool_choice, **options) as pieces:
        return pieces.result()


@calls_host
def stream_chat(
    model: str,
    messages: str | Messages,
    *,
    tools: Tools = (),
    tool_choice: ToolChoice = "auto",
    **options: Unpack[ChatOptions],
) -> Stream:
    """Start to answer a conversation."""
    prompt = host_chat(messages, tools, tool_choice)
    return _start(model, prompt, configure_chat(prompt.value, options))


def extract(
    model: str, messages: str | Messages, kind: type[T], **options: Unpack[ChatOptions]
) -> T:
    """Answer with an instance of `kind`: a dataclass, or any type that `json_schema` knows.

    The model cannot write anything else, but it does not see the schema: say what you want.
    """
    options["json_schema"] = json_schema(kind)
    answer = chat(model, messages, **options)
    if answer.finish_reason is FinishReason.LENGTH:
        raise TooLongError(
            f"the answer was cut short after {answer.usage.generated_token_count} tokens; "
            "raise max_tokens, or bound the strings and lists in the schema"
        )
    instance: T = from_json(kind, json.loads(answer.text))
    return instance


def _start(model: str, prompt: llm_types.Prompt, options: Options) -> Stream:
    with host_options(options) as built:
        return Stream(llm_generation.generate(_values.text(model, "model"), prompt, built))
