"""How much text a constraint may dictate in a row, with no choice left to the model.

At every token llguidance writes out all such text that lies ahead and tokenises it, so that the
model gets it in the tokens that it knows. Nothing limits that, and a small schema can dictate
gigabytes. So a grammar that may dictate much leaves the choice of those tokens to the model.
"""

import json
import math
import re
from typing import Any

from wasmllm.engine.schemas import Schema, target_of

MAX_FORCED_CHARACTERS = 32 << 10

_TOO_MANY = MAX_FORCED_CHARACTERS + 1
_DEPTH = 64
_DIGITS_OF_A_FLOAT = 330
_COUNT = re.compile(r"(?<=(.))\{\s*(\d+)", re.DOTALL)
_VERBOSE = re.compile(r"\(\?[a-zA-Z-]*x")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_REPEATED = ("items", "additionalItems", "additionalProperties")
_COUNTS = ("minItems", "minProperties")
_STRUCTURE = {"properties", "patternProperties", "required", "prefixItems", *_REPEATED, *_COUNTS}


def forcing_option(characters: int) -> str:
    """The line to add to a grammar that may dictate so much."""
    return '\n%llguidance {"no_forcing": true}' if characters > MAX_FORCED_CHARACTERS else ""


def forced_by_regex(pattern: str) -> int:
    """At most. A count after a group is taken to repeat the whole pattern."""
    if _VERBOSE.search(pattern):
        return _TOO_MANY
    length, times = len(pattern), 1
    for before, digits in _COUNT.findall(pattern):
        count = int(digits) if len(digits) < 9 else _TOO_MANY
        if before in ")}?*+":
            times = min(times * max(1, count), _TOO_MANY)
        else:
            length += count
    return length * times


def forced_by_schema(source: str) -> int:
    """At most. One that is recursive, or intersects two structures, is taken to have no bound."""
    root = json.loads(source)
    if '"$id"' in source or '"$schema"' in source:  # Either may change where a reference leads.
        return _TOO_MANY
    known: dict[int, int] = {}

    def measure(node: Any, depth: int) -> int:
        if not isinstance(node, dict):
            return len("false")
        if id(node) not in known:
            known[id(node)] = _TOO_MANY
            if depth < _DEPTH:
                known[id(node)] = min(_own_text(node) + within(node, depth + 1), _TOO_MANY)
        return known[id(node)]

    def within(node: Schema, depth: int) -> int:
        unions = [_listed(node[keyword]) for keyword in ("anyOf", "oneOf") if keyword in node]
        unions += ([part] for part in _listed(node.get("allOf", [])))
        if "$ref" in node:
            unions.append([target_of(root, node)])
        if unions:
            if len(unions) > 1 or None in unions[0] or not _STRUCTURE.isdisjoint(node):
                return _TOO_MANY
            return max((measure(branch, depth) for branch in unions[0]), default=0)
        properties, patterns = _table(node, "properties"), _table(node, "patternProperties")
        once = [*properties.values(), *_listed(node.get("prefixItems", []))]
        repeated = [part for keyword in _REPEATED for part in _listed(node.get(keyword, []))]
        names = {*properties, *map(str, _listed(node.get("required", [])))}
        others = names if patterns else names - properties.keys()
        times = max(1, len(others), *(_count(node.get(keyword)) for keyword in _COUNTS))
        each = sum(measure(part, depth) + 4 for part in [*repeated, *patterns.values(), True])
        return (
            sum(len(name) + 6 for name in names)
            + sum(measure(part, depth) + 2 for part in once)
            + times * (each + sum(map(forced_by_regex, patterns)))
        )

    return measure(root, 0)


def _own_text(node: Schema) -> int:
    values = [*_listed(node.get("enum", [])), node.get("const"), *map(node.get, _BOUNDS)]
    texts = [json.dumps(value) for value in values if value is not None]
    # llguidance writes 1e-300 in full.
    lengths = (len(t) + _DIGITS_OF_A_FLOAT * (t.count("e+") + t.count("e-")) for t in texts)
    spelled = forced_by_regex(pattern) if isinstance(pattern := node.get("pattern"), str) else 0
    return max(lengths, default=0) + spelled + _count(node.get("minLength"))


def _count(value: Any) -> int:
    return math.ceil(min(max(0, value), _TOO_MANY)) if isinstance(value, int | float) else 0


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _table(node: Schema, keyword: str) -> Schema:
    return table if isinstance(table := node.get(keyword), dict) else {}
