"""Keeping users' text as text on its way through a chat template and the tokenizer.

A mark goes into whatever could spell a control token, so that only the template's own survive.
Stretches that hold a mark are then tokenised again without it, as plain text. Ordinary messages
get no mark, and so exactly the ids that transformers gives them.
"""

import re
from collections.abc import Iterable
from typing import Any

from wasmllm.models.tokenizer import Tokenizer

# Unicode keeps these two noncharacters for a program's internal use.
_ESCAPE = "\ufdd0"
_MARK = _ESCAPE + "\ufdd1"
_ESCAPED = re.compile(f"{_ESCAPE}(?:\ufdd1|({_ESCAPE}))")
_REASONING_TAGS = ("<think>", "</think>")


class Escaper:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        ends = {id: tokenizer.raw.id_to_token(id) or "" for id in end_tokens}
        added = tokenizer.raw.get_added_tokens_decoder()
        self._controls = tokenizer.control_tokens | {
            id: text for id, text in ends.items() if id in added
        }
        self._texts = frozenset(self._controls.values())
        self._lengths = sorted({len(text) for text in self._texts})
        self._prefixes = {text[:end] for text in self._texts for end in range(1, len(text))}
        initials = "".join({re.escape(text[0]) for text in self._texts})
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")

    def escape(self, text: str, *, reasoning: bool = False) -> str:
        """With `reasoning`, a model's own <think> tags are left for its template to find."""
        text = text.replace(_ESCAPE, _ESCAPE * 2)
        end = len(text.rstrip())

        def mark(initial: re.Match[str]) -> str:
            start = initial.start()
            if reasoning and text.startswith(_REASONING_TAGS, start):
                return initial[0]
            # What follows the text could complete a token that it only begins.
            begun = end - start < self._lengths[-1] and text[start:end] in self._prefixes
            return initial[0] + _MARK if begun or self._is_control(text, start) else initial[0]

        # Some templates write names and keys as tags.
        completes = any(self._is_control(f"{bracket}{text}>", 0) for bracket in ("<", "</"))
        return _MARK * completes + self._initial.sub(mark, text)

    def escape_json(self, value: Any) -> Any:
        match value:
            case str():
                return self.escape(value)
            case list():
                return [self.escape_json(item) for item in value]
            case dict():
                return {self.escape(key): self.escape_json(item) for key, item in value.items()}
        return value

    def encode(self, rendered: str) -> list[int]:
        """Tokenise a template's output, all of whose input was escaped."""
        encoding = self._tokenizer.encode_text(rendered, add_special_tokens=False)
        unknown = self._tokenizer.named_id("unk_token")
        ids: list[int] = []
        stretch: list[int] = []
        start, forged = 0, False
        for id, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            control = self._controls.get(id)
            if control is not None and rendered[begin:end].strip() == control.strip():
                ids += self._as_text(rendered[start:begin], stretch, forged)
                ids.append(id)
                stretch, start, forged = [], end, False
            else:
                stretch.append(id)
                # A normaliser can make a control token out of other characters.
                forged |= control is not None and id != unknown
        return ids + self._as_text(rendered[start:], stretch, forged)

    def _is_control(self, text: str, start: int) -> bool:
        return any(text[start : start + length] in self._texts for length in self._lengths)

    def _as_text(self, text: str, ids: list[int], forged: bool) -> list[int]:
        if not forged and _ESCAPE not in text:
            return ids
        # SentencePiece may have put a space before the stretch.
        spaced = bool(ids) and self._tokenizer.token_bytes(ids[0]).startswith(b" ")
        space = " " if spaced and not text.startswith(" ") else ""
        return self._tokenizer.encode_fragment(space + _ESCAPED.sub(r"\1", text))
