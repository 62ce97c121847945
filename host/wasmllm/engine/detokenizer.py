"""Tokens to text, one at a time."""

import re

from wasmllm.text.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_REPLACEMENT = "\ufffd"


class Detokenizer:
    """The pieces that it returns join to exactly the decoding of all the tokens at once.

    Tokens are decoded behind those that came just before, because decoders drop the space at the
    start of a text.
    """

    def __init__(self, tokenizer: Tokenizer, *, continues_text: bool) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer.encode_fragment("a") if continues_text else []
        self._skip = len(tokenizer.decode(self._before))
        self._unsettled: list[int] = []
        self.pending = ""
        """The text of the last tokens, which later ones may still change."""

    def push(self, token: int) -> str:
        """The text that this token settles."""
        tokenizer = self._tokenizer
        piece = tokenizer.raw.id_to_token(token)
        if piece is None or token in tokenizer.special_ids:
            return ""
        self._unsettled.append(token)
        text = tokenizer.decode(self._before + self._unsettled)[self._skip :]
        # One bad byte turns a whole run of byte tokens into replacement characters, so even a
        # complete character is not settled until its run ends.
        if text.endswith(_REPLACEMENT) or _BYTE_TOKEN.fullmatch(piece):
            self.pending = text
            return ""
        self._before, self._unsettled, self.pending = self._unsettled, [], ""
        self._skip = len(tokenizer.decode(self._before))
        return text
