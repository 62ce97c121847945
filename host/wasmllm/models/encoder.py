"""A model that embeds texts or scores pairs of them, as sentence-transformers would."""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import normalizers

from wasmllm.errors import ErrorKind, InferenceError, ModelError
from wasmllm.models.conversation import Conversation, is_conversational
from wasmllm.models.pooling import read_pooling, read_scoring
from wasmllm.runners.protocol import EncoderInput, EncoderRunner
from wasmllm.store.directory import ModelDirectory, whole_number
from wasmllm.store.files import read_object
from wasmllm.text.tokenizer import Tokenizer

DEFAULT_MAX_LENGTH = 512
CHARACTERS_PER_TOKEN = 32
"""Only so much of a long text is tokenised, if that turns out to be more than enough."""

_SETTINGS_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_POSITIONS_FROM_TWO = ("camembert", "mpnet", "roberta", "xlm-roberta", "xlm-roberta-xl")
_UNLIMITED = 10**9
"""transformers writes an enormous `model_max_length` to mean that there is none."""


class _Frame:
    """The special tokens and token types that a tokenizer puts around one text, or two."""

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        probe = tokenizer.raw.encode("a", "a" if texts == 2 else None)
        rows = zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True)
        self._pieces: list[tuple[int | None, int, int]] = []
        for text, group in itertools.groupby(rows, key=lambda row: row[0]):
            self._pieces += itertools.islice(group, None if text is None else 1)
        self.overhead = len(self._pieces) - texts

    def around(self, *texts: Sequence[int]) -> EncoderInput:
        tokens: list[int] = []
        types: list[int] = []
        for text, id, type_id in self._pieces:
            piece = (id,) if text is None else texts[text]
            tokens += piece
            types += [type_id] * len(piece)
        return EncoderInput(tokens, types)


class EncoderModel:
    def __init__(
        self,
        directory: ModelDirectory,
        tokenizer: Tokenizer,
        runner: EncoderRunner,
        description: str,
    ) -> None:
        self.directory = directory
        self.tokenizer = tokenizer
        self.runner = runner
        self.description = description
        self.reranks = directory.kind == "reranker"
        settings = next(filter(None, map(directory.settings, _SETTINGS_FILES)), {})
        if settings.get("do_lower_case") is True:
            steps = filter(None, [normalizers.Lowercase(), tokenizer.raw.normalizer])
            tokenizer.raw.normalizer = normalizers.Sequence(list(steps))
        self.context_length = _max_length(directory, tokenizer, settings)
        self._frame = _Frame(tokenizer, 2 if self.reranks else 1)
        self._room = self.context_length - self._frame.overhead
        if self._room < 2:
            raise ModelError(f"{directory.path} allows texts of no length; raise `max_seq_length`")
        self._vocabulary_size = directory.vocabulary_size
        self._prompt = _default_prompt(directory)
        self._conversation = None
        if is_conversational(settings):
            self._conversation = Conversation(directory, tokenizer, settings, self._prompt)
        if self.reranks:
            self._finish = read_scoring(directory)
        else:
            pooling = read_pooling(directory)
            prompt = (
                tokenizer.encode(self._prompt) if self._prompt and not self._conversation else []
            )
            skipped = len(prompt) - (bool(prompt) and prompt[-1] in tokenizer.special_ids)
            self._finish = lambda states: pooling(states, skipped)

    def prepare(self, texts: Sequence[str]) -> list[tuple[EncoderInput, bool]]:
        """Each text's input, and whether it was cut. Safe to call from many threads."""
        if self._conversation:
            return [self._converse(self._conversation, text) for text in texts]
        return [
            (self._checked(self._frame.around(self._cut(ids, self._room))), len(ids) > self._room)
            for ids in self._encode([self._prompt + text for text in texts])
        ]

    def prepare_pairs(
        self, query: str, documents: Sequence[str]
    ) -> list[tuple[EncoderInput, bool]]:
        """Where a pair is too long, the longer of its two texts is cut first."""
        if self._conversation:
            return [self._converse(self._conversation, query, text) for text in documents]
        first, *others = self._encode([self._prompt + query, *documents])
        prepared = []
        for second in others:
            shorter = min(len(first), len(second), self._room // 2)
            share = shorter if len(first) <= len(second) else self._room - shorter
            pair = self._cut(first, share), self._cut(second, self._room - share)
            truncated = len(first) + len(second) > self._room
            prepared.append((self._checked(self._frame.around(*pair)), truncated))
        return prepared

    def forward(self, inputs: Sequence[EncoderInput]) -> NDArray[np.float32]:
        """A new array of [inputs, dimensions] finished vectors, or of [inputs, 1] scores."""
        return np.array(list(map(self._finish, self.runner.forward(inputs))), dtype=np.float32)

    def _converse(self, conversation: Conversation, *texts: str) -> tuple[EncoderInput, bool]:
        limit = CHARACTERS_PER_TOKEN * self.context_length
        kept = [self._cut(text, limit) for text in texts]
        ids, cut = conversation.tokens(kept, self.context_length)
        return self._checked(EncoderInput(ids, [0] * len(ids))), cut or kept != list(texts)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        limit = CHARACTERS_PER_TOKEN * self.context_length
        encoded = self.tokenizer.encode_each([self._cut(text, limit) for text in texts])
        for index, text in enumerate(texts):
            # The cut changes the tokens next to it, so those that are kept must be far from it.
            size = limit
            while size < len(text) and len(encoded[index]) < 2 * self.context_length:
                size *= 4
                [encoded[index]] = self.tokenizer.encode_each([self._cut(text, size)])
        return encoded

    def _cut(self, items: Any, length: int) -> Any:
        return items[max(0, len(items) - length) :] if self.tokenizer.cuts_left else items[:length]

    def _checked(self, input: EncoderInput) -> EncoderInput:
        if not input.tokens:
            raise InferenceError(
                ErrorKind.INVALID_INPUT, "this model has no vector for an empty text; leave it out"
            )
        if (id := max(input.tokens)) >= self._vocabulary_size:
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                f"the model has no weights for {self.tokenizer.raw.id_to_token(id)!r}, which its "
                "tokenizer knows; leave it out of the text",
            )
        # A large batch waits its turn whole, and in lists it would take six times the memory.
        return EncoderInput(array("I", input.tokens), array("I", input.token_types))


def _max_length(directory: ModelDirectory, tokenizer: Tokenizer, settings: dict[str, Any]) -> int:
    positions = directory.context_length if "max_position_embeddings" in directory.config else None
    if positions and directory.model_type in _POSITIONS_FROM_TWO:
        positions -= 2
    places = [
        (settings.get(key), "model_max_length") for key in ("processor_kwargs", "tokenizer_args")
    ]
    places += [(settings, "max_seq_length"), (tokenizer.settings, "model_max_length")]
    for table, key in places:
        if isinstance(table, dict) and table.get(key) is not None:
            stated = whole_number(table[key], directory.path, key)
            if stated < _UNLIMITED:
                return min(stated, positions or stated)
    return positions or DEFAULT_MAX_LENGTH


def _default_prompt(directory: ModelDirectory) -> str:
    file = directory.root / "config_sentence_transformers.json"
    settings = read_object(file)
    if not (name := settings.get("default_prompt_name")):
        return ""
    prompts = settings.get("prompts")
    if not isinstance(prompts, dict) or not isinstance(prompts.get(str(name)), str):
        raise ModelError(f"{file}: `default_prompt_name` is {name!r}; add that to its `prompts`")
    return str(prompts[name])
