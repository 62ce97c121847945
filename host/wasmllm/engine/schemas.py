"""JSON Schemas as pydantic and zod write them, rewritten into what llguidance can enforce.

Each pass visits a subschema once, without recursion, and nothing is ever copied into two places.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from wasmllm.errors import ErrorKind, InferenceError

Schema = dict[str, Any]

MAX_PROBLEM_CHARACTERS = 400

# Laid over a schema's own. Free white space lets a small model pad for ever.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_ANNOTATIONS = ("$schema", "contentSchema", "default", "deprecated", "description", "examples")
_BEYOND_A_GRAMMAR = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "not", "if", "then", "else"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_HARD_IN_SOME_COMPANY = (
    *("oneOf", "multipleOf", "minProperties", "maxProperties", "patternProperties"),
    *("pattern", "format", "allOf", "$ref"),
)
_ALTERNATIVES = ("allOf", "anyOf", "oneOf")
_FORMATS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
_MAX_TAGS, _MAX_TAG_VALUES = 8, 64

# llguidance's own formats allow a 29 February in any year, and a leap second in any minute.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_LATE_DAY = "(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = f"(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|{_LATE_DAY}"
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"
_UUID = "H{8}-H{4}-%dH{3}-[89abAB]H{3}-H{12}".replace("H", "[0-9a-fA-F]")
_FORMAT_PATTERNS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"} | {
    f"uuid{version}": _UUID % version for version in range(1, 9)
}


def json_rule(source: str, what: str, *, strict: bool, for_tool: bool = False) -> str:
    """The body of a grammar's rule that matches a JSON Schema, or all that can be held of it.

    A tool's arguments are an object, and have no properties but those that are declared.
    """
    root = _parse(source, what)
    if for_tool:
        if "object" not in _types(root, "object"):
            raise _invalid(f'{what} must have `"type": "object"`; wrap the value in a property')
        root["type"] = "object"
    nodes = _reachable(root, [root])
    dropped = _rewrite(root, nodes, strict, for_tool)
    if strict and dropped:
        raise _unenforceable(what, dropped[0])
    if (problem := _problem(rule := _rule(root, strict, what))) is None:
        return rule
    suspects = [keyword for keyword in _HARD_IN_SOME_COMPANY if any(keyword in n for n in nodes)]
    for keywords in [[suspect] for suspect in suspects] + [suspects] * (len(suspects) > 1):
        simpler = _without(root, keywords)
        if _problem(rule := _rule(simpler, strict, what)) is None:
            if strict:
                raise _unenforceable(what, "` with `".join(keywords))
            return rule
    raise _invalid(f"{what} is not a JSON Schema that anything can fit ({problem}); correct it")


def _rewrite(root: Schema, nodes: list[Schema], strict: bool, for_tool: bool) -> list[str]:
    """In place. Returns the keywords that had to go."""
    references = [node["$ref"] for node in nodes if isinstance(node.get("$ref"), str)]
    may_move_values = not any("/additionalProperties" in each for each in references)
    _drop_idle_ids(root, references)
    unions = _tagged_unions(root, nodes)
    # Whether the branches of a `oneOf` exclude each other must be judged on them as they were.
    if not strict or len(unions) == sum("oneOf" in node for node in nodes):
        _require_tags(unions)
        if for_tool:
            _close_objects(root, nodes)
    dropped: list[str] = []
    for node in nodes:
        for keyword in _ANNOTATIONS:
            node.pop(keyword, None)
        if may_move_values:
            _restate_names(root, node)
        _restate_trivial(node)
        dropped += _restate_strings(node)
        rounded = [key for key in ("const", "enum") if _would_be_rounded(node.get(key))]
        for keyword in (*rounded, *_BEYOND_A_GRAMMAR):
            if keyword in node:
                del node[keyword]
                dropped.append(keyword)
    return dropped


def _drop_idle_ids(root: Schema, references: list[str]) -> None:
    """llguidance would take a part that has the root's id, or an empty one, for the whole."""
    if all(each.startswith("#") for each in references):
        root.pop("$id", None)
    for node in _reachable(root, [root], unused_too=True):
        if node.get("$id") in ("", "#"):
            del node["$id"]


def _reachable(root: Schema, starts: Iterable[Any], unused_too: bool = False) -> list[Schema]:
    """The subschemas that a value may be held to, from `starts` on."""
    found: dict[int, Schema] = {}
    waiting, has_seen_definitions = list(starts), False
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict) or id(node) in found:
            continue
        found[id(node)] = node
        waiting += _values(node, "properties", "patternProperties")
        for keyword in (*_ALTERNATIVES, "prefixItems", "items", "additionalItems"):
            waiting += value if isinstance(value := node.get(keyword), list) else [value]
        waiting.append(node.get("additionalProperties"))
        if unused_too:
            waiting += _values(node, "$defs", "definitions")
        if (target := target_of(root, node)) is not None:
            waiting.append(target)
        elif not has_seen_definitions:  # An anchor or an id, which llguidance will look up.
            waiting += _values(root, "$defs", "definitions")
            has_seen_definitions = True
    return list(found.values())


def _values(node: Schema, *keywords: str) -> Iterator[Any]:
    for keyword in keywords:
        if isinstance(table := node.get(keyword), dict):
            yield from table.values()


def target_of(root: Schema, node: Any) -> Any:
    """What a node's `$ref` points at, or the node if it has none. None if that is no pointer."""
    if not isinstance(node, dict) or "$ref" not in node:
        return node
    start, *steps = unquote(str(node["$ref"])).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        try:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def _types(node: Schema, default: str) -> list[Any]:
    return kinds if isinstance(kinds := node.get("type", default), list) else [kinds]


_Union = tuple[Schema, str, list[Schema]]
"""A node with `oneOf`, the property that tells its branches apart, and those branches."""


def _tagged_unions(root: Schema, nodes: list[Schema]) -> list[_Union]:
    """llguidance cannot see that branches exclude each other behind a `$ref`."""
    tags: dict[int, dict[str, frozenset[str | int]]] = {}
    unions = []
    for node in nodes:
        if not isinstance(listed := node.get("oneOf"), list) or not listed or "anyOf" in node:
            continue
        branches = [target_of(root, branch) for branch in listed]
        for branch in branches:
            if id(branch) not in tags:
                tags[id(branch)] = _tags(branch)
        for name in islice(tags[id(branches[0])], _MAX_TAGS):
            values = [tags[id(branch)].get(name, frozenset()) for branch in branches]
            if all(values) and len(frozenset().union(*values)) == sum(map(len, values)):
                unions.append((node, name, branches))
                break
    return unions


def _tags(branch: Any) -> dict[str, frozenset[str | int]]:
    """The properties of an object that have only a few values."""
    match branch:
        case {"type": "object", "properties": dict(properties)} if isinstance(
            branch.get("required", []), list
        ):
            return {name: tag for name, each in properties.items() if (tag := _constants(each))}
    return {}


def _constants(node: Any) -> frozenset[str | int]:
    values = node.get("enum", [node.get("const")]) if isinstance(node, dict) else None
    is_short = isinstance(values, list) and len(values) <= _MAX_TAG_VALUES
    if values and is_short and all(isinstance(value, str | int) for value in values):
        return frozenset(values)
    return frozenset()


def _require_tags(unions: list[_Union]) -> None:
    """pydantic does not require a tag that has a default, yet refuses a value without it."""
    done = set()
    for node, name, branches in unions:
        node["anyOf"] = node.pop("oneOf")
        for branch in branches:
            if (id(branch), name) not in done:
                done.add((id(branch), name))
                branch.setdefault("required", []).append(name)


def _close_objects(root: Schema, nodes: list[Schema]) -> None:
    """Except one that is a part of an object, whose other properties are declared elsewhere."""

    def merges(node: Schema) -> bool:
        parts = sum(keyword in node for keyword in ("properties", "anyOf", "oneOf", "$ref"))
        return parts + (len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0) > 1

    parts = set(map(id, _reachable(root, filter(merges, nodes))))
    speaks_of_others = {"additionalProperties", "propertyNames", "minProperties"}
    for node in nodes:
        declared, required = node.get("properties"), node.get("required", [])
        if id(node) in parts or not speaks_of_others.isdisjoint(node):
            continue
        if "patternProperties" in node:  # pydantic's dict, whose keys must match.
            if not required:
                node["additionalProperties"] = False
        elif (
            isinstance(declared, dict) and isinstance(required, list) and (declared or node is root)
        ):
            declared |= {name: True for name in map(str, required) if name not in declared}
            node["additionalProperties"] = False


def _restate_names(root: Schema, node: Schema) -> None:
    """`propertyNames`, as the keys of a dict or a record have it."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and len(names) == 1:
        target = target_of(root, names)
        names = target if isinstance(target, dict) and len(target) <= _MAX_TAGS else names
    if not isinstance(names, dict) or node.get("properties"):
        return
    rules = {k: v for k, v in names.items() if k not in (*_ANNOTATIONS, "title")}
    if rules.pop("type", "string") != "string":
        return
    if not rules:
        del node["propertyNames"]
    elif "patternProperties" not in node:
        values = node.get("additionalProperties", True)
        if listed := _listed_names(rules):
            if (shared := _define(root, values)) is None:
                return
            node["properties"] = dict.fromkeys(listed, shared)
        elif pattern := _names_pattern(rules):
            node["patternProperties"] = {pattern: values}
        else:
            return
        del node["propertyNames"]
        node["additionalProperties"] = False


def _listed_names(rules: Schema) -> list[str]:
    """As a pattern, these would let a model begin one more property when none is left."""
    if rules.keys() not in ({"enum"}, {"const"}) or not _constants(rules):
        return []
    return [name for name in rules.get("enum", [rules.get("const")]) if isinstance(name, str)]


def _define(root: Schema, schema: Any) -> Schema | None:
    """Moves a schema among the root's definitions, and gives a reference to it."""
    if not isinstance(definitions := root.setdefault("$defs", {}), dict):
        return None
    name = next(name for name in map(str, count(len(definitions))) if name not in definitions)
    definitions[name] = schema
    return {"$ref": f"#/$defs/{name}"}


def _names_pattern(rules: Schema) -> str | None:
    pattern = None
    if rules.keys() == {"pattern"} and isinstance(rules["pattern"], str):
        pattern = rules["pattern"]
    elif rules.keys() <= {"minLength", "maxLength"}:
        pattern = rf"^[^\n]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return pattern if pattern and len(pattern) <= 4096 and _is_regular(pattern) else None


def _restate_trivial(node: Schema) -> None:
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if node.get("not") in ({}, True):  # zod's `never` and `undefined`.
        del node["not"]
        node["enum"] = []


def _restate_strings(node: Schema) -> Iterator[str]:
    """Yields the keywords that had to go."""
    if isinstance(pattern := node.get("pattern"), str) and not _is_regular(pattern):
        del node["pattern"]
        yield "pattern"
    if not isinstance(name := node.get("format"), str) or name in _FORMATS:
        return
    del node["format"]
    # zod spells out each of its formats in a pattern, or several under `allOf`.
    parts = [node, *parts] if isinstance(parts := node.get("allOf"), list) else [node]
    is_spelled = any(isinstance(part, dict) and "pattern" in part for part in parts)
    if is_spelled and name in ("date", "time", "date-time"):
        node["format"] = name
    if not is_spelled and "string" in _types(node, "string"):
        if name in _FORMAT_PATTERNS:
            node["pattern"] = f"^{_FORMAT_PATTERNS[name]}$"
        else:
            yield "format"


def _would_be_rounded(value: Any) -> bool:
    """llguidance keeps a number as a double, and writes a whole one in 64 bits."""
    waiting = [value]
    while waiting:
        match waiting.pop():
            case list(items):
                waiting += items
            case dict(table):
                waiting += table.values()
            case int(number) | float(number) if abs(number) >= 1 << 63 or float(number) != number:
                return True
    return False


def _is_regular(pattern: str) -> bool:
    return _problem("%json " + json.dumps({"type": "string", "pattern": pattern})) is None


def _without(root: Schema, keywords: list[str]) -> Schema:
    copy: Schema = json.loads(json.dumps(root))
    for node in _reachable(copy, [copy]):
        if "patternProperties" in keywords and "patternProperties" in node:
            node.pop("additionalProperties", None)
        for keyword in keywords:
            node.pop(keyword, None)
    return copy


def _parse(source: str, what: str) -> Schema:
    parsed = _translating(lambda: json.loads(source or "{}"), what)
    if parsed is not True and not isinstance(parsed, dict):
        raise _invalid(f"{what} is not a JSON Schema (it must be an object); correct it")
    return {} if parsed is True else parsed


def _rule(schema: Schema, strict: bool, what: str) -> str:
    options = _LAYOUT | {"coerce_one_of": not strict, "lenient": not strict}
    text = _translating(lambda: json.dumps(schema | {"x-guidance": options}, allow_nan=False), what)
    return f"%json {text}"


def _translating(work: Callable[[], Any], what: str) -> Any:
    try:
        return work()
    except (ValueError, RecursionError) as error:
        raise _invalid(f"{what} is not a JSON Schema ({error}); correct it") from None


def _problem(rule: str) -> str | None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    if not failed:
        return None
    # The lines after the first quote the grammar, which is no business of the caller's.
    first = messages[0].strip().partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", first)[
        :MAX_PROBLEM_CHARACTERS
    ]


def _unenforceable(what: str, keyword: str) -> InferenceError:
    return _invalid(
        f"{what} has a `{keyword}` that cannot be enforced; remove it, or, for a tool or a "
        "response format, turn `strict` off"
    )


def _invalid(message: str) -> InferenceError:
    return InferenceError(ErrorKind.INVALID_INPUT, message)
