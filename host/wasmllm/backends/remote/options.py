"""What becomes of an option that a server has no parameter for."""

import logging
from collections.abc import Collection
from dataclasses import fields

from wasmllm.config.compute import RemoteServer
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Choices, GenerateRequest, JsonSchema, Options, Regex

log = logging.getLogger(__name__)

_NEUTRAL = Options()
_RANDOM_ONLY = ("top_k", "top_p", "min_p", "seed")
_CONSTRAINTS = {JsonSchema: "json_schema", Regex: "regex", Choices: "choices"}


class OptionFilter:
    def __init__(self, server: RemoteServer, title: str, carried: Collection[str]) -> None:
        self._server = server
        self._title = title
        self._carried = set(carried).difference(server.drop_options)
        self._mentioned: set[str] = set()

    def select(self, request: GenerateRequest) -> set[str]:
        """The names of the options to send. One that was chosen and cannot be sent is an error."""
        wanted = _effective(request)
        for name in sorted(wanted.difference(self._carried, self._server.drop_options)):
            if name not in request.options.unchosen:
                raise self.refuse(request.model, f"the option `{name}`", "leave it out")
            self.mention(name)
        return wanted & self._carried

    def mention(self, name: str) -> None:
        if name not in self._mentioned:
            self._mentioned.add(name)
            log.warning(
                "the server at %s has no `%s`, so the default for it is not applied; set `server` "
                "if it has one, or list it in `drop_options`",
                self._server.address,
                name,
            )

    def refuse(self, model: str, what: str, remedy: str = "do without it") -> InferenceError:
        return InferenceError(
            ErrorKind.UNSUPPORTED,
            f"`{model[:100]}` is served through {self._title}, which cannot carry {what}; "
            f"{remedy}, or configure an `api_type` and `server` that can, or a local model",
        )


def _effective(request: GenerateRequest) -> set[str]:
    """The options that change the answer, besides the limit that every protocol has."""
    options, prompt = request.options, request.prompt
    names = {
        field.name
        for field in fields(Options)
        if getattr(options, field.name) != getattr(_NEUTRAL, field.name)
    }
    names -= {"max_tokens", "repeat_last_n", "constraint", "unchosen"}
    if options.temperature <= 0:
        names.difference_update(_RANDOM_ONLY)
    if not options.repeat_last_n:
        names.discard("repeat_penalty")
    if options.constraint is not None:
        names.add(_CONSTRAINTS[type(options.constraint)])
    if not isinstance(prompt, Chat) or prompt.thinking is False:
        names.discard("thinking_budget")
    if isinstance(prompt, Chat):
        asked = {
            "thinking": prompt.thinking is not None,
            "tool_choice": prompt.tool_choice == "required",
            "template_arguments": bool(prompt.template_arguments),
            "continue_final_message": prompt.continue_final_message,
        }
        names.update(filter(asked.get, asked))
    return names
