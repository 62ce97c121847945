"""Input whose size and shape alone bound what it costs, so that it needs no process of its own.

All of it may also go the other way, with the same result. So in doubt, the answer is no.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from wasmllm.inference import Chat, Choices, JsonSchema, Regex, Tool

TEXT_BYTES = 64 << 10
"""At worst a token for each byte, and a tokenizer takes about 500 bytes for each token."""
_ITEMS = 16384
_MESSAGES = 256
_DEPTH = 12
_SCHEMA_DEPTH = 24
_GRAMMAR_CHARACTERS = 16 << 10
_REGEX_CHARACTERS = 256

_FLAGS = re.compile(r"\(\?(?!:)")
"""One of them lets spaces and comments into a count."""
_NOTES = {"title", "description", "default", "examples", "$schema"}
_BOUNDS = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), 1 << 53),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), 4096),
}
_BOUND_CHARACTERS = 256
"""What a bound or a format counts as, for the pattern that it becomes."""
_NAME = re.compile(r"[\w.-]+", re.ASCII)
_SWELLING = re.compile("[\u3200-\u33ff\ufdfa-\ufdfc]")
"""Characters that a tokenizer's normaliser may spell out as whole words."""
_SWOLLEN_BYTES = 30


def is_light_text(input: object) -> bool:
    """For a text, a chat, or a sequence of texts or of token ids."""
    match input:
        case str():
            return size_of(input) <= TEXT_BYTES
        case Chat():
            return (
                len(input.messages) <= _MESSAGES
                and sum(len(message.content) for message in input.messages) <= _ITEMS
                and is_light_text(tuple(input.texts()))
                # A template may loop or repeat as often as a number says.
                and not re.search(r"\d", input.template_arguments)
                and all(map(_is_shallow, _json_texts(input)))
            )
        case Sequence() if len(input) <= _ITEMS:
            return sum(size_of(each) for each in input if isinstance(each, str)) <= TEXT_BYTES
    return False


def size_of(text: str) -> int:
    """In bytes; or, for a text that is too long to be light, at least in characters."""
    if text.isascii() or len(text) > TEXT_BYTES:
        return len(text)
    return len(text.encode(errors="replace")) + _SWOLLEN_BYTES * len(_SWELLING.findall(text))


def is_light_grammar(input: object) -> bool:
    """For a constraint, or a sequence of tools."""
    match input:
        case Choices(choices):
            return sum(map(len, choices)) + len(choices) <= _GRAMMAR_CHARACTERS
        case Regex(pattern) if len(pattern) <= _REGEX_CHARACTERS and not _FLAGS.search(pattern):
            counts = re.findall(r"\d+", "".join(re.findall(r"\{[^}]*\}", pattern)))
            return len(pattern) * math.prod(max(1, int(n)) for n in counts) <= _REGEX_CHARACTERS
        case JsonSchema(schema):
            return _are_plain([schema])
        case (Tool(), *_) as tools:
            return _are_plain([tool.parameters for tool in tools if isinstance(tool, Tool)])
    return False


def _are_plain(schemas: list[str]) -> bool:
    """Trees that compile part by part, and stay small with their references written out."""
    room = _GRAMMAR_CHARACTERS - sum(map(len, schemas))
    if room < 0 or not all(map(_is_shallow, schemas)):
        return False
    for root in map(_parse, schemas):
        definitions = root.pop("$defs", {}) if isinstance(root, dict) else {}
        if not isinstance(definitions, dict) or not all(map(_NAME.fullmatch, definitions)):
            return False
        targets = {f"#/$defs/{name}": each for name, each in definitions.items()}
        waiting = [(each, 0) for each in (root, *targets.values())]
        while waiting:
            schema, depth = waiting.pop()
            parts = _plain_parts(schema, targets)
            if parts and "$ref" in schema:
                room -= len(json.dumps(parts))
            if isinstance(schema, dict):
                room -= _BOUND_CHARACTERS * len(schema.keys() & {*_BOUNDS, "format"})
            if parts is None or depth > _SCHEMA_DEPTH or room < 0:
                return False
            waiting += ((part, depth + 1) for part in parts)
    return True


def _plain_parts(schema: Any, targets: dict[str, Any]) -> list[Any] | None:
    """Its subschemas. None for a pattern, a large count, an intersection or a stray `$ref`."""
    if not isinstance(schema, dict):
        return [] if isinstance(schema, bool) else None
    rules = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
    match rules:
        case {"$ref": str(reference), **others} if not others and reference in targets:
            return [targets[reference]]
        case {"anyOf": list(branches), **others} if not others:
            return branches
        case {"enum": _} | {"const": _}:
            return [] if len(rules.keys() - {"type"}) == 1 else None
        case {"format": str(), "type": "string", **others} if not others:
            return []
    if not all(_is_small(rules.pop(keyword, 0), most) for keyword, most in _BOUNDS.items()):
        return None
    properties = rules.pop("properties", {})
    parts = [rules.pop(keyword, True) for keyword in ("items", "additionalProperties")]
    is_plain = rules.keys() <= {"type", "required"} and isinstance(properties, dict)
    return [*properties.values(), *parts] if is_plain else None


def _is_small(number: object, most: int) -> bool:
    """And written without an exponent, which would be spelled out."""
    return isinstance(number, int | float) and abs(number) <= most and "e" not in repr(number)


def _json_texts(chat: Chat) -> Iterator[str]:
    yield chat.template_arguments
    yield from (tool.parameters for tool in chat.tools)
    yield from (call.arguments for message in chat.messages for call in message.tool_calls)


def _is_shallow(text: str) -> bool:
    """Templates recurse over JSON, and indent it."""
    if text.count("{") + text.count("[") <= _DEPTH:
        return True
    level = [_parse(text)]
    if level == [None]:
        return False
    for _ in range(_DEPTH):
        nests = (item for item in level if isinstance(item, dict | list))
        level = [
            item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)
        ]
    return not level


def _parse(text: str) -> Any:
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError):
        return None
