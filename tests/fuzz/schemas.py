"""Schemas made from any bytes, and what must hold of their grammars. jsonschema is the judge."""

import functools
import json
import random
from contextlib import suppress

import jsonschema
import numpy as np
from llguidance import LLTokenizer
from referencing import Registry
from referencing.exceptions import Unresolvable

from tests.support.tiny_tokenizers import STYLES
from wasmllm.engine.forcing import MAX_FORCED_CHARACTERS
from wasmllm.engine.grammar import Grammar, arguments_source, constraint_source
from wasmllm.engine.light import is_light_grammar
from wasmllm.errors import InferenceError
from wasmllm.inference import JsonSchema, Tool

NAMES = ["a", "b", "kind", "0", 'é"', "$ref", "enum", "n" * 900]
VALUES = [None, True, False, 0, 1, -1, 2.5, 1e300, "", "a", "é\n", "v" * 900, [], [1], {}, {"a": 1}]
COUNTS = [0, 1, 2, 3, 40, 900]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null", ["string", "null"]]
PATTERNS = ["^a+$", "^[a-c]{2}$", "b", "^(ab){900}$", "^(?=a)", "(", "^k[0-9]$", "^$"]
REFERENCES = ["#", *(f"#/$defs/{name}" for name in NAMES[:4]), "#/properties/a", "#/items", "#a"]
SCALARS = {
    "type": TYPES,
    "const": VALUES,
    "pattern": PATTERNS,
    "$ref": REFERENCES,
    "format": ["date", "time", "date-time", "uuid", "uuid4", "ipv4", "path"],
    "uniqueItems": [True, False],
    "multipleOf": [1, 2, 7],
    **dict.fromkeys(["$anchor", "$id", "title", "default"], NAMES[:2]),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], VALUES[3:7]),
    **{end + what: COUNTS for end in ("min", "max") for what in ("Items", "Length", "Properties")},
}
SINGLES = ["items", "additionalProperties", "propertyNames", "not", "contains", "if"]
LISTS = ["anyOf", "oneOf", "allOf", "prefixItems"]
TABLES = {"properties": NAMES, "$defs": NAMES[:4], "patternProperties": PATTERNS}
KEYWORDS = [*SCALARS, *SINGLES, *LISTS, *TABLES, "enum", "required"]
KEYWORDS += ["type", "properties", "required", "$ref", "$defs", "items"] * 3
STEPS = 60


class Builder:
    """Each byte makes one choice, so a small change to the bytes is a small one to the schema."""

    def __init__(self, data):
        self._bytes = iter(data)

    def pick(self, options):
        return options[next(self._bytes, 0) % len(options)]

    def schema(self, depth=0):
        keywords = self._some(KEYWORDS, 6 - depth)
        return {keyword: self._value(keyword, depth + 1) for keyword in keywords}

    def _some(self, options, most=4):
        return [self.pick(options) for _ in range(self.pick(range(max(1, most))))]

    def _value(self, keyword, depth):
        if self.pick(range(32)) == 31:
            return self.pick(VALUES)
        if keyword in SCALARS:
            return self.pick(SCALARS[keyword])
        if keyword in SINGLES:
            return self.schema(depth)
        if keyword in LISTS:
            return [self.schema(depth) for _ in range(self.pick([1, 2, 3]))]
        if keyword in TABLES:
            return {name: self.schema(depth) for name in self._some(TABLES[keyword])}
        return self._some(VALUES) if keyword == "enum" else [*dict.fromkeys(self._some(NAMES))]


def seeds():
    source = random.Random(0)
    texts = [
        {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": [1, "b"]}}},
        {"oneOf": [{"type": "object", "properties": {"k": {"const": n}}} for n in (1, 2)]},
        {"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": {}},
        {"$id": "a", "type": "null", "$defs": {"b": {"$id": "a", "type": "boolean"}}},
        {"type": "null", "$defs": {"b": {"$id": "", "type": "boolean"}}},
    ]
    written = [b"\1\0" + json.dumps(each).encode() for each in texts]
    return [*written, *(source.randbytes(96) for _ in range(60))]


def check(data):
    builder = Builder(data)
    strict, for_tool = builder.pick([(True, False), (True, True), (False, False), (False, True)])
    is_text = builder.pick(range(8)) == 0
    text = data[2:].decode(errors="replace") if is_text else json.dumps(builder.schema())
    input = (Tool("t", "", text, strict=strict),) if for_tool else JsonSchema(text, strict)
    is_light_grammar(input)
    with suppress(InferenceError):
        source = arguments_source(input) if for_tool else constraint_source(input)
        if (written := _walk(source, random.Random(data))) is not None:
            value = json.loads(written)
            assert isinstance(value, dict) or not for_tool, (text, written)
            # Python's own dialect of patterns is not llguidance's, but for those above.
            if strict and not (is_text and "attern" in text):
                assert _fits(value, json.loads(text or "{}")), (text, written)


@functools.cache
def _vocabulary():
    tokenizer, _ = STYLES["byte-level"]()
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=0)
    spellings = [vocabulary.decode_bytes([id]) for id in range(vocabulary.vocab_size)]
    odds = [60 if each in b'"]},' else 1 / len(each) ** 3 for each in spellings]
    return vocabulary, spellings, np.array(odds)


def _walk(source, chance):
    """What a model that picks at random writes, if it comes to an end soon."""
    vocabulary, spellings, odds = _vocabulary()
    grammar, text = Grammar(vocabulary, source), b""
    for _ in range(STEPS):
        mask = np.unpackbits(np.frombuffer(grammar.allowed(), np.uint8), bitorder="little")
        if "no_forcing" not in source:
            assert len(grammar._matcher.compute_ff_bytes()) <= 6 * MAX_FORCED_CHARACTERS, source
        sums = np.cumsum(odds * mask[: len(odds)])
        if not (token := int(np.searchsorted(sums, chance.random() * sums[-1], "right"))):
            return text
        grammar.accept(token)
        text += spellings[token]
        if grammar.finished:
            return text
    return None


def _fits(value, schema):
    """True also where jsonschema cannot judge. The empty registry keeps it off the network."""
    judge = jsonschema.Draft202012Validator
    try:
        if not judge(schema, registry=Registry()).is_valid(value):
            judge.check_schema(schema)
            return False
    except (jsonschema.SchemaError, Unresolvable, RecursionError):
        pass
    except Exception:
        if judge(judge.META_SCHEMA).is_valid(schema):
            raise
    return True
