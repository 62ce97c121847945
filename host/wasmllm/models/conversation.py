"""An encoder's input through its chat template, where its sentence-transformers files ask so."""

import itertools
from collections.abc import Sequence
from typing import Any

from wasmllm.errors import InferenceError, ModelError
from wasmllm.store.directory import ModelDirectory
from wasmllm.text.escaping import Escaper
from wasmllm.text.tokenizer import Tokenizer

_PROBES = ("0", "1 2 3 4")


class Conversation:
    """A text is a `user` message, a pair is a `query` and a `document`, and a prompt `system`."""

    def __init__(
        self,
        directory: ModelDirectory,
        tokenizer: Tokenizer,
        settings: dict[str, Any],
        prompt: str,
    ) -> None:
        from wasmllm.text.template import ChatTemplate  # Few encoders need Jinja.

        self._roles = ("query", "document") if directory.kind == "reranker" else ("user",)
        self._in_parts = _table(settings, "modality_config", "message").get("format") != "flat"
        self._variables = _table(settings, "processing_kwargs", "chat_template")
        self._asks = bool(self._variables.pop("add_generation_prompt", False))
        self._keeps_ending = self._variables.pop("restore_suffix", True)
        self._cuts_left = tokenizer.cuts_left
        self._opening = [self._message("system", prompt)] if prompt else []
        self._escaper = Escaper(tokenizer, ())
        try:
            self._template = ChatTemplate(directory, tokenizer)
            probes = [
                self._encode(texts) for texts in itertools.product(*[_PROBES] * len(self._roles))
            ]
        except InferenceError as error:
            raise ModelError(f"{directory.path} needs a chat template, but {error}") from None
        if len(set(map(tuple, probes))) < len(probes):
            raise ModelError(
                f"the chat template of {directory.path} leaves out a message; give it one that "
                f"shows the roles {' and '.join(self._roles)}"
            )
        backwards = zip(reversed(probes[0]), reversed(probes[-1]), strict=False)
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], backwards)
        self._ending = [token for token, _ in shared][::-1]

    def tokens(self, texts: Sequence[str], limit: int) -> tuple[list[int], bool]:
        """And whether they were cut. The template's ending stays: the model answers after it."""
        ids = self._encode(texts)
        if len(ids) <= limit:
            return ids, False
        if self._cuts_left:
            return ids[-limit:], True
        ending = self._ending[-limit:] if self._keeps_ending else []
        return ids[: limit - len(ending)] + ending, True

    def _encode(self, texts: Sequence[str]) -> list[int]:
        messages = map(self._message, self._roles, map(self._escaper.escape, texts))
        rendered = self._template.render(
            [*self._opening, *messages], [], self._variables, add_generation_prompt=self._asks
        )
        return self._escaper.encode(rendered)

    def _message(self, role: str, text: str) -> dict[str, Any]:
        return {
            "role": role,
            "content": [{"type": "text", "text": text}] if self._in_parts else text,
        }


def is_conversational(settings: dict[str, Any]) -> bool:
    return "message" in _table(settings, "modality_config")


def _table(settings: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return dict(settings) if isinstance(settings, dict) else {}
