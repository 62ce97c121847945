"""Constraints, compiled by llguidance into a mask for each token."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Choices, Constraint, JsonSchema, Regex
from wasmllm.models.generator import GeneratorModel

# Laid over a schema's own. Free white space lets a small model pad for ever, and the lenient
# modes would let through text that does not validate.
_JSON_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": False,
    "lenient": False,
}
_MAX_PROBLEM_CHARACTERS = 400


def load_vocabulary(model: GeneratorModel) -> LLTokenizer:
    if not model.end_tokens:
        raise InferenceError(
            ErrorKind.UNSUPPORTED,
            "constraints need an end-of-text token; set `eos_token_id` in the model's config",
        )
    size = max(model.vocabulary_size, model.tokenizer.raw.get_vocab_size())
    ends = sorted(model.end_tokens)
    try:
        return LLTokenizer(model.tokenizer.raw.to_str(), size, ends)
    except ValueError:
        return LLTokenizer(TokenizerWrapper(_PlainVocabulary(model, size)), size, ends)


class _PlainVocabulary:
    """A tokenizer that is neither byte-level nor byte-fallback, described for llguidance."""

    bos_token_id = None

    def __init__(self, model: GeneratorModel, size: int) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self.eos_token_id = min(model.end_tokens)
        self.special_token_ids = sorted(tokenizer.special_ids | model.end_tokens)
        self.tokens = [tokenizer.token_bytes(id) for id in range(size)]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_fragment(text.decode())


def literal(text: str) -> str:
    """The text as a string in a grammar."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: str, what: str) -> str:
    """The body of a rule that matches a JSON Schema."""
    try:
        parsed: Any = json.loads(schema)
        parsed = {} if parsed is True else parsed
        if not isinstance(parsed, dict):
            raise ValueError("it must be an object")
        return "%json " + json.dumps(parsed | {"x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise InferenceError(
            ErrorKind.INVALID_INPUT, f"{what} is not a JSON Schema ({error}); correct it"
        ) from None


def constraint_source(constraint: Constraint) -> str:
    match constraint:
        case JsonSchema(schema):
            return f"start: {json_rule(schema, 'the schema')}"
        case Regex(pattern):
            return LLMatcher.grammar_from_regex(pattern)
        case Choices(choices):
            return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}"


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
        self._check()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def try_accept(self, tokens: Iterable[int]) -> bool:
        """Accept all of the tokens, or none."""
        ids = list(tokens)
        return self._matcher.validate_tokens(ids) == len(ids) and self._matcher.consume_tokens(ids)

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = " ".join(self._matcher.get_error().split())[:_MAX_PROBLEM_CHARACTERS]
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                f"the constraint cannot be enforced ({problem}); correct or simplify it",
            )
