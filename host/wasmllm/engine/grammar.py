"""Constraints, compiled by llguidance into a mask for each token."""

import copy
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from wasmllm.engine.forcing import forced_by_regex, forced_by_schema, forcing_option
from wasmllm.engine.growth import Meter
from wasmllm.engine.schemas import MAX_PROBLEM_CHARACTERS, json_rule
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Choices, Constraint, JsonSchema, Regex, Tool
from wasmllm.models.generator import GeneratorModel
from wasmllm.text.tools import ToolSyntax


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


def constraint_source(constraint: Constraint) -> str:
    match constraint:
        case JsonSchema(schema, strict):
            return f"start: {_bounded(json_rule(schema, 'the schema', strict=strict))}"
        case Regex(pattern):
            option = forcing_option(forced_by_regex(pattern))
            return f"start: /{regex_to_lark(pattern, '')}/{option}"
        case Choices(choices):
            option = forcing_option(max(map(len, choices), default=0))
            return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}{option}"


def _bounded(rule: str) -> str:
    return rule + forcing_option(forced_by_schema(rule.removeprefix("%json ")))


def arguments_source(tools: Sequence[Tool]) -> str:
    """The arguments of any one of the tools, with a rule for each."""
    rules = [f"start: {' | '.join(f'arguments_{index}' for index in range(len(tools)))}"]
    for index, tool in enumerate(tools):
        what = f"the schema of the tool `{tool.name}`"
        rule = json_rule(tool.parameters, what, strict=tool.strict, for_tool=True)
        rules.append(f"arguments_{index}: {_bounded(rule)}")
    return "\n".join(rules)


def calls_source(
    tools: Sequence[Tool],
    arguments: str,
    syntax: ToolSyntax,
    markers: Mapping[str, int],
    limit: int,
) -> str:
    """Up to `limit` calls, around the tools' `arguments_source`.

    `markers` has the ids of the special tokens that the syntax names.
    """

    def fixed(text: str) -> str:
        pieces = split_at_markers(text, markers)
        return " ".join(f"<[{markers[p]}]>" if p in markers else literal(p) for p in pieces)

    more = f"({fixed(syntax.separator or '')} call){{0,{limit - 1}}}" if limit > 1 else ""
    calls = [f"{fixed(tool.name + syntax.middle)} arguments_{n}" for n, tool in enumerate(tools)]
    rules = [f"start: {fixed(syntax.opening)} call {more} {fixed(syntax.closing)}"]
    _, _, for_each_tool = arguments.partition("\n")
    return "\n".join([*rules, f"call: {' | '.join(calls)}", for_each_tool])


def split_at_markers(text: str, markers: Collection[str]) -> list[str]:
    """The special tokens in a text, and the plain text between them."""
    pieces = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
    return [piece for piece in pieces if piece]


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, vocabulary: LLTokenizer, source: str, meter: Meter | None = None) -> None:
        self._vocabulary = vocabulary
        self._meter = meter or nullcontext()
        limits = LLParserLimits(verbose_errors=False)
        with self._meter:
            self._matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
        self._check()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> bytes:
        with self._meter:
            mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        with self._meter:
            self._matcher.consume_token(token)
        self._check()

    def try_accept(self, tokens: Iterable[int]) -> bool:
        """Accept all of the tokens, or none."""
        ids, matcher = list(tokens), self._matcher
        with self._meter:
            return matcher.validate_tokens(ids) == len(ids) and matcher.consume_tokens(ids)

    def fits_after(self, text: str) -> bool:
        """Accept the text, and tell whether all so far is a whole match."""
        is_taken = not text or self.try_accept(self._vocabulary.greedy_tokenize(text))
        return is_taken and self._matcher.is_accepting()

    def copy(self) -> "Grammar":
        twin = copy.copy(self)
        with self._meter:
            twin._matcher = self._matcher.deep_copy()
        return twin

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = " ".join(self._matcher.get_error().split())[:MAX_PROBLEM_CHARACTERS]
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                f"the constraint cannot be enforced ({problem}); correct or simplify it",
            )
