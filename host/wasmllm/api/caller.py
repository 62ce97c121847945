"""What a route is given, and what it gives back. Routes block, and run off the event loop."""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from wasmllm.api.errors import ApiError
from wasmllm.api.keys import Tenant
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Backend, Deadline

T = TypeVar("T")

Json = dict[str, Any]
Events = Generator[Json, None, None]

_FIELD = re.compile(r"at `\$\.([^`]+)`$|field `([^`]+)`$")
_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Caller:
    backend: Backend
    tenant: Tenant
    deadline: Deadline
    path: str
    body: bytes

    def parse(self, kind: type[T]) -> T:
        """Whatever the content type says: Spin's client sends none."""
        try:
            return msgspec.json.decode(self.body.removeprefix(b"\xef\xbb\xbf"), type=kind)
        except msgspec.ValidationError as error:
            problem = str(error)[:_SHOWN_CHARACTERS]
            field = _FIELD.search(problem)
            message = f"{problem.replace('`$.', '`')}; mend the request"
            raise ApiError(
                400, "invalid_value", message, field and (field[1] or field[2])
            ) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            message = "the body is not valid JSON, or is nested too deeply; send a JSON object"
            raise ApiError(400, "invalid_json", message) from None

    def granted(self, model: str) -> str:
        """Asked before the back end, so that a tenant cannot learn which other models exist."""
        if not self.tenant.may_use(model):
            raise InferenceError(
                ErrorKind.DENIED,
                f"the model {model[:100]!r} was not granted to this key; add it to `models` under "
                f"`[tenants.{self.tenant.name}]`",
            )
        return model


Route = Callable[[Caller], Json | Events]
