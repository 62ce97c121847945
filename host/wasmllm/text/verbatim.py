"""JSON as models were trained on it, with room for text that only set out to be JSON."""

import json
import secrets
from dataclasses import dataclass
from itertools import chain


@dataclass(frozen=True, slots=True)
class Verbatim:
    """Stands where a JSON value would, and is written as it is: the arguments of a call cut off."""

    text: str

    def __str__(self) -> str:
        return self.text


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    stand_in, texts = secrets.token_hex(16), []

    def set_aside(item: object) -> str:
        if not isinstance(item, Verbatim):
            raise TypeError(f"{type(item).__name__} has no JSON form")
        texts.append(item.text)
        return stand_in

    written = json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
        default=set_aside,
    )
    return "".join(chain(*zip(written.split(f'"{stand_in}"'), [*texts, ""], strict=True)))
