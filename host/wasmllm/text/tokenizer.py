"""A model's tokenizer, on the `tokenizers` library."""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from wasmllm.errors import ErrorKind, InferenceError, ModelError
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.files import REFETCH, is_present, one_line, read_text
from wasmllm.text.pieces import ANY_LETTER, ANY_TEXT, FIRST_LETTER, Piece, TokenLimit, in_pieces

_OLDER_FILES = ("vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
_MARKUP = re.compile(r"<.+>|\[.+\]")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Safe to use from many threads. Ids follow `tokenizer.json`, less padding and truncation."""

    def __init__(self, directory: ModelDirectory) -> None:
        self.settings = {
            **directory.settings("special_tokens_map.json"),
            **directory.settings("tokenizer_config.json"),
        }
        self.named_tokens = {
            key: content
            for key, value in self.settings.items()
            if key.endswith("_token") and (content := _content(value))
        }
        """The text of `bos_token`, `eos_token` and the like."""
        self.raw = _open(directory)
        baked_side = (self.raw.truncation or {}).get("direction")
        self.cuts_left = self.settings.get("truncation_side", baked_side) == "left"
        self.raw.no_padding()
        self.raw.no_truncation()
        lowercase = self.settings.get("do_lower_case")
        if isinstance(self.raw.normalizer, normalizers.BertNormalizer) and lowercase is not None:
            self.raw.normalizer.lowercase = bool(lowercase)
        _add_declared_tokens(self.raw, self.settings, list(self.named_tokens.values()))
        added = self.raw.get_added_tokens_decoder()
        self._added = {id: token.content for id, token in added.items()}
        self.size = self.raw.get_vocab_size(with_added_tokens=False)
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.control_tokens = {
            id: token.content
            for id, token in added.items()
            if token.special or _MARKUP.fullmatch(token.content)
        }
        """What users' text must never turn into. Many models leave `<tool_call>` unmarked."""
        self._decoders = {step["type"]: step for step in _steps(_state(self.raw.decoder))}
        self._seams = ANY_LETTER if isinstance(self.raw.model, models.BPE) else FIRST_LETTER

    def named_id(self, name: str) -> int | None:
        content = self.named_tokens.get(name)
        return None if content is None else self.raw.token_to_id(content)

    def encode(self, text: str, limit: TokenLimit = ANY_TEXT) -> list[int]:
        """A whole prompt: special tokens count, and a BOS that it begins with is not doubled."""
        pieces = self.pieces(text, limit, add_special_tokens=True)
        ids = (first := next(pieces)).ids
        if ids[1:2] == ids[:1] and first.encoding.special_tokens_mask[:2] == [1, 0]:
            del ids[:1]
        for piece in pieces:
            ids += piece.ids
        return ids

    def pieces(self, text: str, limit: TokenLimit, *, add_special_tokens: bool) -> Iterator[Piece]:
        encode = functools.partial(_encoding, self.raw, add_special_tokens)
        return in_pieces(text, encode, self._seams, limit)

    def encode_text(self, text: str, *, add_special_tokens: bool) -> tokenizers.Encoding:
        return _encoding(self.raw, add_special_tokens, text)

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Special tokens in the texts count, and none is added."""
        with _valid_unicode():
            encodings = self.raw.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_fragment(self, text: str) -> list[int]:
        """Text that continues other text: no BOS, no space put before it, no control tokens."""
        encode = functools.partial(_encoding, self._plain, False)
        ids = [id for piece in in_pieces(text, encode, self._seams, ANY_TEXT) for id in piece.ids]
        if self._spelled_out.keys().isdisjoint(ids):
            return ids
        return [part for id in ids for part in self._spelled_out.get(id, (id,))]

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.raw.decode(list(ids), skip_special_tokens=True)
        return text

    def token_bytes(self, id: int) -> bytes:
        """What a token adds in the middle of a text; a special token gives its name."""
        if id in self._added:
            return self._added[id].encode()
        piece: str | None = self.raw.id_to_token(id)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders:
            return piece.translate(_byte_alphabet()).encode("latin-1", "replace")
        if "ByteFallback" in self._decoders and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if word_piece := self._decoders.get("WordPiece"):
            continued = piece.startswith(word_piece["prefix"])
            return (piece.removeprefix(word_piece["prefix"]) if continued else f" {piece}").encode()
        return piece.replace("▁", " ").replace("</w>", " ").encode()

    @functools.cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """The same vocabulary, shared, without the control tokens or the leading space."""
        plain = tokenizers.Tokenizer(self.raw.model)
        if state := _without_leading_space(_state(self.raw.normalizer)):
            plain.normalizer = _restore(normalizers.Sequence([]), state)
        if state := _without_leading_space(_state(self.raw.pre_tokenizer)):
            plain.pre_tokenizer = _restore(pre_tokenizers.Sequence([]), state)
        # An added token that the vocabulary lacks would get another id here.
        plain.add_tokens(
            [
                token
                for id, token in self.raw.get_added_tokens_decoder().items()
                if id not in self.control_tokens and plain.token_to_id(token.content) == id
            ]
        )
        return plain

    @functools.cached_property
    def _spelled_out(self) -> dict[int, list[int]]:
        """Unigram and word vocabularies hold control tokens as ordinary pieces too."""
        model = self.raw.model
        unknown = {self.named_id("unk_token")}
        return {
            id: [token.id for character in content for token in model.tokenize(character)]
            for id, content in self.control_tokens.items()
            if id not in unknown and model.token_to_id(content) == id
        }


def check_ids(ids: Collection[int], vocabulary_size: int) -> None:
    for id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= id < vocabulary_size:
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                f"this model has no token {id}; use ids from 0 to {vocabulary_size - 1}",
            )


def _encoding(
    raw: tokenizers.Tokenizer, add_special_tokens: bool, text: str
) -> tokenizers.Encoding:
    # Unlike `encode`, the batch forms release the GIL, so a long text stalls nobody else.
    with _valid_unicode():
        [encoding] = raw.encode_batch([text], add_special_tokens=add_special_tokens)
    return encoding


@contextlib.contextmanager
def _valid_unicode() -> Iterator[None]:
    try:
        yield
    except (TypeError, UnicodeEncodeError):
        raise InferenceError(
            ErrorKind.INVALID_INPUT, "the text holds half of a surrogate pair; send valid Unicode"
        ) from None


def _open(directory: ModelDirectory) -> tokenizers.Tokenizer:
    file = directory.path / "tokenizer.json"
    if directory.gguf or is_present(file):
        text = directory.gguf.vocabulary.tokenizer_json() if directory.gguf else read_text(file)
        try:
            return tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            what = f"the vocabulary in {directory.path}" if directory.gguf else file
            raise ModelError(f"{what} is not a valid tokenizer ({error}); {REFETCH}") from None
    if not any((directory.path / name).exists() for name in _OLDER_FILES):
        raise ModelError(f"{directory.path} has no tokenizer.json; {REFETCH}")
    import transformers  # It takes seconds, and only models from before tokenizer.json need it.

    try:
        converted: tokenizers.Tokenizer = transformers.AutoTokenizer.from_pretrained(
            directory.path, local_files_only=True, trust_remote_code=False
        ).backend_tokenizer
    except Exception as error:
        raise ModelError(
            f"{directory.path} has no tokenizer.json, and its older tokenizer files could not be "
            f"converted ({one_line(error)}); add the model's tokenizer.json"
        ) from None
    return converted


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _add_declared_tokens(
    raw: tokenizers.Tokenizer, settings: dict[str, Any], named: list[str]
) -> None:
    """As in transformers, a token is special if any of the files says so."""
    declared = settings.get("added_tokens_decoder")
    declared = declared if isinstance(declared, dict) else {}
    for id in sorted(filter(str.isdecimal, declared), key=int):
        if (content := _content(declared[id])) and raw.token_to_id(content) is None:
            raw.add_tokens([tokenizers.AddedToken(content, normalized=False)])
        if content and isinstance(declared[id], dict) and declared[id].get("special"):
            named = [*named, content]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(listed := settings.get(key), list):
            named = [*named, *filter(None, map(_content, listed))]
    added = {token.content: token for token in raw.get_added_tokens_decoder().values()}
    unmarked = [
        added.get(content, content)
        for content in dict.fromkeys(named)
        if raw.token_to_id(content) is not None
        and not (content in added and added[content].special)
    ]
    if unmarked:
        raw.add_special_tokens(unmarked)


def _state(part: normalizers.Normalizer | pre_tokenizers.PreTokenizer | decoders.Decoder) -> Any:
    """One stage's JSON, without serialising the whole vocabulary."""
    return None if part is None else json.loads(part.__getstate__())


def _restore(part: Any, state: dict[str, Any]) -> Any:
    part.__setstate__(json.dumps(state).encode())
    return part


def _steps(state: Any) -> Iterator[dict[str, Any]]:
    if state is None:
        return
    if state["type"] != "Sequence":
        yield state
        return
    for key in ("normalizers", "pretokenizers", "decoders"):
        for step in state.get(key, ()):
            yield from _steps(step)


def _without_leading_space(state: Any) -> Any:
    for step in _steps(state):
        match step["type"]:
            case "Prepend":
                step["prepend"] = ""
            case "Metaspace":
                step["prepend_scheme"] = "never"
            case "ByteLevel" if "add_prefix_space" in step:
                step["add_prefix_space"] = False
    return state


@functools.cache
def _byte_alphabet() -> dict[int, int]:
    """Byte-level vocabularies write each unprintable byte as a character from U+0100 up."""
    hidden = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    return {0x100 + index: byte for index, byte in enumerate(hidden)}
