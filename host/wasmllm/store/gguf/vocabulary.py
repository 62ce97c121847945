"""A GGUF file's vocabulary, as the tokenizer files that transformers would have."""

import base64
import re
from typing import Any

import msgspec
import numpy as np

from wasmllm.errors import ModelError
from wasmllm.store.gguf.header import Metadata, shown
from wasmllm.store.gguf.splitting import SPLITTINGS

MAX_TOKEN_LENGTH = 1024
"""In characters. Finding a SentencePiece token's merges takes its length squared."""

Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
_ROLES |= {"mask": "mask", "eot": "eot", "eom": "eom"}
_USUAL_IDS = {
    "gpt2": {},
    "gemma4": {},
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}
_ENDS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"}
    | {"<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>"}  # noqa: RUF001 - DeepSeek's bars
)
"""A file names one end token where a model may have several, so llama.cpp knows these by sight."""


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._model = metadata.text("tokenizer.ggml.model")
        if self._model not in _USUAL_IDS:
            raise self._unknown("tokenizer", self._model)
        self._tokens = metadata.strings("tokenizer.ggml.tokens")
        if not 0 < max(map(len, self._tokens), default=0) <= MAX_TOKEN_LENGTH:
            raise metadata.wrong("tokenizer.ggml.tokens", f"of 1 to {MAX_TOKEN_LENGTH} characters")
        self._kinds = self._for_each_token("tokenizer.ggml.token_type", _NORMAL)
        count = len(self._tokens)
        self._roles = {role: id for role, id in _USUAL_IDS[self._model].items() if id < count}
        for role, key in _ROLES.items():
            if (id := metadata.index(f"tokenizer.ggml.{key}_token_id", count)) is not None:
                self._roles[role] = id
        if self._model == "bert":
            self._tokens = list(map(_word_piece, self._tokens, self._kinds))
        self._ends = [id for id, token in enumerate(self._tokens) if token in _ENDS]
        for id in self._ends:
            self._kinds[id] = _CONTROL

    def settings(self, name: str) -> Json:
        """What a JSON file of this name would hold."""
        if name == "generation_config.json":
            named = [self._roles[role] for role in ("eos", "eot", "eom") if role in self._roles]
            listed = self._metadata.numbers("tokenizer.ggml.eos_token_ids", np.empty(0, int))
            return {"eos_token_id": named + listed.tolist() + self._ends}
        if name != "tokenizer_config.json":
            return {}
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        templates = [
            {"name": name, "template": template}
            for name, key in keys.items()
            if (template := self._metadata.text(key, ""))
        ]
        return {
            "chat_template": templates,
            **{f"{role}_token": self._tokens[id] for role, id in self._roles.items()},
        }

    def tokenizer_json(self) -> str:
        stages = {
            "gpt2": self._merges,
            "gemma4": self._merges,
            "llama": self._sentencepiece,
            "bert": self._word_pieces,
            "t5": self._unigram,
        }[self._model]()
        return msgspec.json.encode({"added_tokens": self._added_tokens(), **stages}).decode()

    def _merges(self) -> Json:
        name = self._metadata.text("tokenizer.ggml.pre", "default")
        name = self._model if self._model == "gemma4" else name
        if (splitting := SPLITTINGS.get(name)) is None:
            raise self._unknown("pre-tokenizer", name)
        ids = self._ids()
        listed = self._metadata.strings("tokenizer.ggml.merges")
        merges = [merge for merge in listed if merge.replace(" ", "") in ids]
        splits = [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
            for regex in splitting.patterns
        ]
        to_bytes = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        to_bytes_stage = {"type": "ByteLevel", **to_bytes}
        model = {"vocab": ids, "merges": merges, "ignore_merges": splitting.whole_words}
        frame = self._frame(bos=splitting.adds_bos, sep=name == "roberta-bpe")
        if not splitting.in_bytes:
            return {
                "model": {"type": "BPE", **model, "byte_fallback": True},
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
                **_marked_spaces(prefix=False),
                "post_processor": frame,
            }
        composes = self._metadata.flag("tokenizer.ggml.normalizer.nfc", False)
        return {
            "model": {"type": "BPE", **model},
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes_stage]},
            "decoder": to_bytes_stage,
            "post_processor": frame,
        }

    def _sentencepiece(self) -> Json:
        """SentencePiece joins the neighbours whose union scores best, which merges can say too."""
        ids, scores = self._ids(), self._for_each_token("tokenizer.ggml.scores", 0)
        if len(set(scores)) == 1:
            # Made from a tokenizer.json, which has none. Trainers list the pieces best first, but
            # for the runs of spaces.
            scores = [-id if t.strip("▁") else -len(scores) for id, t in enumerate(self._tokens)]
        ranked = sorted(
            (-scores[id], -cut, id, token[:cut], token[cut:])
            for token, id in ids.items()
            if self._kinds[id] == _NORMAL
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        model = {"vocab": ids, "merges": [merge[3:] for merge in ranked], "byte_fallback": True}
        return {
            "model": {"type": "BPE", "unk_token": self._tokens[self._role("unk")], **model},
            **_marked_spaces(self._metadata.flag("tokenizer.ggml.add_space_prefix", True)),
            "post_processor": self._frame(bos=True),
        }

    def _word_pieces(self) -> Json:
        lowercase = self._metadata.flag("tokenizer.ggml.normalizer.lowercase", True)
        strip = self._metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase)
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": strip}
        model = {"vocab": self._ids(), "unk_token": self._tokens[self._role("unk")]}
        words = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        return {
            "model": {"type": "WordPiece", **model, **words},
            "normalizer": {"type": "BertNormalizer", "lowercase": lowercase, **cleaning},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "post_processor": self._template([self._role("bos")], [self._role("sep")], []),
        }

    def _unigram(self) -> Json:
        scores = self._for_each_token("tokenizer.ggml.scores", 0)
        normalizers: list[Json] = []
        if charsmap := self._charsmap():
            normalizers.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
        if self._metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False):
            normalizers.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
            normalizers.append({"type": "Replace", "pattern": {"Regex": r"\A | \z"}, "content": ""})
        prefix = self._metadata.flag("tokenizer.ggml.add_space_prefix", False)
        spaces = {"type": "Metaspace", "replacement": "▁", "split": True}
        spaces["prepend_scheme"] = "always" if prefix else "never"
        pieces = list(zip(self._tokens, scores, strict=True))
        return {
            "model": {"type": "Unigram", "unk_id": self._role("unk"), "vocab": pieces},
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": spaces,
            "decoder": spaces,
            "post_processor": self._frame(eos=True),
        }

    def _charsmap(self) -> str:
        """A trie and its replacements. `tokenizers` panics where one points outside itself."""
        key = "tokenizer.ggml.precompiled_charsmap"
        if not (data := self._metadata.numbers(key, np.empty(0)).tobytes()):
            return ""
        size = int.from_bytes(data[:4], "little")
        texts = data[4 + size :]
        if size and size % 1024 == 0 and texts.decode(errors="ignore").encode() == texts != b"":
            units = np.frombuffer(data, "<u4", size // 4, 4).astype(np.int64)
            children = np.arange(len(units)) ^ (units >> 10) << ((units & 512) >> 6)
            leaves = units >= 1 << 31
            starts = np.frombuffer(texts, np.uint8) & 0xC0 != 0x80
            if (children[~leaves] < len(units)).all():
                values = units[children[~leaves & (units & 256 != 0)]] & (1 << 31) - 1
                if (values < len(texts)).all() and starts[values].all():
                    return base64.b64encode(data).decode()
        raise self._metadata.wrong(key, "a whole table of SentencePiece's")

    def _frame(self, *, bos: bool = False, eos: bool = False, sep: bool = False) -> Json:
        def added(role: str, default: bool) -> list[int]:
            wanted = self._metadata.flag(f"tokenizer.ggml.add_{role}_token", default)
            return [self._roles[role]] if wanted and role in self._roles else []

        return self._template(added("bos", bos), added("eos", eos), added("sep", sep))

    def _template(self, before: list[int], after: list[int], between: list[int]) -> Json:
        """A pair's second text is of the second type, in a model that has two."""
        second = int(self._metadata.count("tokenizer.ggml.token_type_count", 1) > 1)

        def part(first: list[int], text: str, type: int) -> list[Json]:
            def special(id: int) -> Json:
                return {"SpecialToken": {"id": str(id), "type_id": type}}

            sequence = {"Sequence": {"id": text, "type_id": type}}
            return [*map(special, first), sequence, *map(special, after)]

        return {
            "type": "TemplateProcessing",
            "single": part(before, "A", 0),
            "pair": part(before, "A", 0) + part(between, "B", second),
            "special_tokens": {
                str(id): {"id": str(id), "ids": [id], "tokens": [self._tokens[id]]}
                for id in (*before, *after, *between)
            },
        }

    def _added_tokens(self) -> list[Json]:
        """The file does not say which tokens swallow spaces; llama.cpp goes by the model's name."""
        phi3 = re.search("phi-?3", self._metadata.text("general.name", ""), re.IGNORECASE)
        return [
            {
                "id": id,
                "content": token,
                "special": kind != _USER_DEFINED,
                "lstrip": False,
                "rstrip": bool(phi3) and token not in ("<unk>", "<s>", "<|endoftext|>"),
                "single_word": False,
                "normalized": False,
            }
            for id, (token, kind) in enumerate(zip(self._tokens, self._kinds, strict=True))
            if token and kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def _ids(self) -> dict[str, int]:
        """Without the names that the converter made up for spare rows of the embeddings."""
        return {
            token: id
            for id, token in enumerate(self._tokens)
            if self._kinds[id] != _UNUSED or not token.startswith("[PAD")
        }

    def _role(self, role: str) -> int:
        if role not in self._roles:
            raise self._metadata.wrong(f"tokenizer.ggml.{_ROLES[role]}_token_id", "a token's id")
        return self._roles[role]

    def _for_each_token(self, key: str, default: int) -> list[Any]:
        values = self._metadata.numbers(key, np.full(len(self._tokens), default))
        if len(values) != len(self._tokens) or not np.isfinite(values).all():
            raise self._metadata.wrong(key, "a finite number for each token")
        return list(values.tolist())

    def _unknown(self, what: str, name: str) -> ModelError:
        return ModelError(
            f"{self._metadata.file} needs the {what} {shown(name)}, which wasmllm does not know; "
            "use the model's safetensors"
        )


def _word_piece(token: str, kind: int) -> str:
    """llama.cpp marks the pieces that begin a word, and WordPiece those that do not."""
    if token.startswith("▁") and len(token) > 1:
        return token[1:]
    special = kind == _CONTROL or (token.startswith("[") and token.endswith("]"))
    return token if special else f"##{token}"


def _marked_spaces(prefix: bool) -> Json:
    normalizers = [_replace(" ", "▁")]
    decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
