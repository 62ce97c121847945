"""A model's chat template, run in Jinja's sandbox with the names that transformers provides."""

from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from wasmllm.errors import ErrorKind, InferenceError, ModelError
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.files import is_present, read_text
from wasmllm.text.tokenizer import Tokenizer
from wasmllm.text.verbatim import to_json

_SHOWN_REASON_LENGTH = 300


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's words for training; here it does nothing."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class ChatTemplate:
    def __init__(self, directory: ModelDirectory, tokenizer: Tokenizer) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = to_json
        environment.globals.update(
            tokenizer.named_tokens, raise_exception=_refuse, strftime_now=_format_now
        )
        self.own_names = {"messages", "tools", "add_generation_prompt", *environment.globals}
        """What no template argument may replace."""
        try:
            sources = _find_sources(directory, tokenizer)
            if "default" not in sources:
                raise InferenceError(
                    ErrorKind.UNSUPPORTED,
                    "this model has no chat template; send it a plain prompt, or use an "
                    "instruction-tuned model",
                )
            self.source = sources["default"]
            self._plain = environment.from_string(sources["default"])
            for_tools = sources.get("tool_use")
            self._for_tools = environment.from_string(for_tools) if for_tools else self._plain
        except (jinja2.TemplateSyntaxError, ModelError, RecursionError) as error:
            raise InferenceError(
                ErrorKind.RUNTIME, f"the model's chat template is broken ({error}); mend its file"
            ) from None

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        try:
            return (self._for_tools if tools else self._plain).render(
                {"documents": None} | (variables or {}),
                messages=messages,
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                "the model's chat template refused these messages "
                f"({str(error)[:_SHOWN_REASON_LENGTH]}); check their roles and order",
            ) from None


def _find_sources(directory: ModelDirectory, tokenizer: Tokenizer) -> dict[str, str]:
    """Templates by name, from the newest of the places that transformers has kept them in."""
    files = {
        "default": directory.path / "chat_template.jinja",
        "tool_use": directory.path / "additional_chat_templates" / "tool_use.jinja",
    }
    if is_present(files["default"]):
        return {name: read_text(file) for name, file in files.items() if is_present(file)}
    for settings in (directory.settings("chat_template.json"), tokenizer.settings):
        match settings.get("chat_template"):
            case str(source) if source:
                return {"default": source}
            case list(named):
                entries = (entry for entry in named if isinstance(entry, dict))
                return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
    return {}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
