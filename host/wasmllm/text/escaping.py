"""Keeping users' text as text on its way through a chat template and the tokenizer.

A mark goes into whatever could spell a control token, so that only the template's own survive.
Stretches that hold a mark are then tokenised again without it, as plain text. Ordinary messages
get no mark, and so exactly the ids that transformers gives them.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from wasmllm.text.pieces import ANY_TEXT, TokenLimit
from wasmllm.text.tokenizer import Tokenizer

# Unicode keeps these two noncharacters for a program's internal use.
_ESCAPE = "\ufdd0"
_MARK = _ESCAPE + "\ufdd1"
_ESCAPED = re.compile(f"{_ESCAPE}(?:\ufdd1|({_ESCAPE}))")

END_OF_PROMPT = f"\ufdd1{_ESCAPE}\ufdd2"
"""Marks a place in a rendering. No escaped text can hold it."""


class Escaper:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        ends = {id: tokenizer.raw.id_to_token(id) or "" for id in end_tokens}
        added = tokenizer.raw.get_added_tokens_decoder()
        self._controls = tokenizer.control_tokens | {
            id: text for id, text in ends.items() if id in added
        }
        texts = sorted(set(self._controls.values()))
        self._control = re.compile(f"(?={_any_of(texts)})" if texts else "(?!)")
        self._beginnings = {text[:end] for text in texts for end in range(1, len(text))}
        self._longest = max(map(len, texts), default=0)

    def escape(self, text: str) -> str:
        text = text.replace(_ESCAPE, _ESCAPE * 2)
        cuts = {match.start() + 1 for match in self._control.finditer(text)}
        # What follows the text could complete a token that it only begins.
        tail = text.rstrip()
        last = range(max(0, len(tail) - self._longest), len(tail))
        cuts.update(start + 1 for start in last if tail[start:] in self._beginnings)
        # Some templates write names and keys as tags.
        if any(self._control.match(tag) for tag in (f"<{text}>", f"</{text}>", f"<|{text}|>")):
            cuts.add(0)
        edges = itertools.pairwise([0, *sorted(cuts), len(text)])
        return _MARK.join(text[start:end] for start, end in edges)

    def escape_json(self, value: Any) -> Any:
        match value:
            case str():
                return self.escape(value)
            case list():
                return [self.escape_json(item) for item in value]
            case dict():
                return {self.escape(key): self.escape_json(item) for key, item in value.items()}
        return value

    def encode(self, rendered: str, limit: TokenLimit = ANY_TEXT) -> list[int]:
        """Tokenise a template's output, all of whose input was escaped."""
        limit = ANY_TEXT if _ESCAPE in rendered else limit  # The marks' own tokens do not count.
        pieces = self._tokenizer.pieces(rendered, limit, add_special_tokens=False)
        tokens = (zip(piece.ids, piece.offsets, strict=True) for piece in pieces)
        unknown = self._tokenizer.named_id("unk_token")
        ids: list[int] = []
        stretch: list[int] = []
        start, forged = 0, False
        for id, (begin, end) in itertools.chain.from_iterable(tokens):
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

    def _as_text(self, text: str, ids: list[int], forged: bool) -> list[int]:
        if not forged and _ESCAPE not in text:
            return ids
        # SentencePiece may have put a space before the stretch.
        spaced = bool(ids) and self._tokenizer.token_bytes(ids[0]).startswith(b" ")
        space = " " if spaced and not text.startswith(" ") else ""
        return self._tokenizer.encode_fragment(space + _ESCAPED.sub(r"\1", text))


def _any_of(texts: list[str]) -> str:
    """A pattern for sorted texts as a trie, since some models have thousands of control tokens."""
    if not texts[0]:
        return ""
    branches = [
        re.escape(initial) + _any_of([text[1:] for text in group])
        for initial, group in itertools.groupby(texts, key=lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
