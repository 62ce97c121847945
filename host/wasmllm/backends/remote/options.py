"""What becomes of an option that a server has no parameter for."""

import logging
from collections.abc import Collection
from dataclasses import fields

from wasmllm.config.compute import RemoteServer
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Choices, JsonSchema, Options, Regex

log = logging.getLogger(__name__)

_NEUTRAL = Options()
_RANDOM_ONLY = ("top_k", "top_p", "min_p", "seed")
_UNCHOSEN = {"top_k": 40, "repeat_penalty": 1.1}
"""What the interfaces fill in for a guest that names no value."""
_CONSTRAINTS = {JsonSchema: "json_schema", Regex: "regex", Choices: "choices"}


class OptionFilter:
    def __init__(self, server: RemoteServer, title: str, carried: Collection[str]) -> None:
        self._server = server
        self._title = title
        self._carried = set(carried).difference(server.drop_options)
        self._mentioned: set[str] = set()

    def select(self, model: str, options: Options) -> set[str]:
        """The names of the options to send. One that matters and cannot be sent is an error."""
        wanted = _effective(options)
        for name in sorted(wanted - self._carried):
            unchosen = name in _UNCHOSEN and abs(getattr(options, name) - _UNCHOSEN[name]) < 1e-6
            if name in self._server.drop_options:
                continue
            if not unchosen:
                raise self.refuse(model, f"the option `{name}`", "leave it out")
            if name not in self._mentioned:
                self._mentioned.add(name)
                log.warning(
                    "%s has no `%s`, so guests' default of %g is not applied at %s; set `server` "
                    "if it has one, or list it in `drop_options`",
                    self._title,
                    name,
                    _UNCHOSEN[name],
                    self._server.address,
                )
        return wanted & self._carried

    def refuse(self, model: str, what: str, remedy: str = "do without it") -> InferenceError:
        return InferenceError(
            ErrorKind.UNSUPPORTED,
            f"`{model[:100]}` is served through {self._title}, which cannot carry {what}; "
            f"{remedy}, or configure an `api_type` and `server` that can, or a local model",
        )


def _effective(options: Options) -> set[str]:
    """The options that change the answer, besides the two that every protocol has."""
    names = {
        field.name
        for field in fields(Options)
        if getattr(options, field.name) != getattr(_NEUTRAL, field.name)
    }
    names -= {"max_tokens", "temperature", "repeat_last_n", "constraint"}
    if options.temperature <= 0:
        names.difference_update(_RANDOM_ONLY)
    if not options.repeat_last_n:
        names.discard("repeat_penalty")
    if options.constraint is not None:
        names.add(_CONSTRAINTS[type(options.constraint)])
    return names
