"""What a model's settings make of a request, the same way on every back end."""

import json
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from wasmllm.backends.checks import MAX_MESSAGES, template_arguments
from wasmllm.config.models import ModelSettings
from wasmllm.inference import Chat, GenerateRequest, Message, Request, Result, Text, TokenizeRequest

_INSTRUCTION_START, _INSTRUCTION_END = "[INST]", "[/INST]"
_SYSTEM_START, _SYSTEM_END = "<<SYS>>", "<</SYS>>"


def with_settings(
    request: Request[Result], settings: ModelSettings, default_format: str = "raw"
) -> Request[Result]:
    """Applies `prompt_format`, and fills in what a chat leaves to the model's settings."""
    changes: dict[str, Any] = {}
    match request:
        case GenerateRequest(prompt=prompt, options=options):
            if isinstance(prompt, Text) and (settings.prompt_format or default_format) == "chat":
                prompt = as_chat(prompt.text)
            if isinstance(prompt, Chat):
                changes["prompt"] = _with_defaults(prompt, settings)
                if options.thinking_budget is None:
                    changes["options"] = replace(options, thinking_budget=settings.thinking_budget)
        case TokenizeRequest(prompt=Chat() as chat):
            changes["prompt"] = _with_defaults(chat, settings)
    return replace(request, **changes) if changes else request


def as_chat(text: str) -> Chat:
    """The messages of a prompt in Llama 2's form. Any other text is one message from the user."""
    before, *turns = text.split(_INSTRUCTION_START, MAX_MESSAGES // 2 - 1)
    system, before = _split_system(before)
    if not system and (_bare(before) or not turns):
        return Chat((Message("user", (text,)),))
    if not system:
        system, turns[0] = _split_system(turns[0])
    said = [("system", system), ("user", _bare(before))]
    for turn in turns:
        question, _, answer = turn.partition(_INSTRUCTION_END)
        said += [("user", _bare(question)), ("assistant", _bare(answer))]
    said = [(role, words) for role, words in said if words]
    if all(role != "user" for role, _ in said):
        said = [("user", words) for _, words in said] or [("user", text)]
    # Many templates want turns taken.
    runs = groupby(said, itemgetter(0))
    messages = tuple(Message(role, ("\n".join(words for _, words in run),)) for role, run in runs)
    return Chat(messages, continue_final_message=messages[-1].role == "assistant")


def _split_system(text: str) -> tuple[str, str]:
    """The system message with which the text begins, if it does, and the rest."""
    before, _, rest = text.partition(_SYSTEM_START)
    system, closed, after = rest.partition(_SYSTEM_END)
    return (system.strip(), after) if closed and not _bare(before) else ("", text)


def _bare(text: str) -> str:
    """Without the marks that Llama 2 has between turns."""
    return (
        text.strip().removeprefix("<s>").removesuffix("<s>").rstrip().removesuffix("</s>").strip()
    )


def _with_defaults(chat: Chat, settings: ModelSettings) -> Chat:
    own = template_arguments(chat.template_arguments)
    if chat.thinking is None and "enable_thinking" not in own:
        chat = replace(chat, thinking=settings.thinking)
    if not settings.template_arguments:
        return chat
    # TOML has dates, which JSON lacks.
    merged = json.dumps(settings.template_arguments | own, default=str)
    return replace(chat, template_arguments=merged)
