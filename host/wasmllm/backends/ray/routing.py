"""Which requests should meet on one replica. Ray's consistent-hash router does the rest."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wasmllm.config.compute import Replicas
from wasmllm.inference import Chat, GenerateRequest, Prompt, Request, Text

PREFIX_CHARACTERS = 256
PREFIX_TOKENS = 64


class Sessions:
    """Used on one thread."""

    def __init__(self) -> None:
        self._running: Counter[str] = Counter()

    @contextmanager
    def of(self, request: Request[Any], replicas: Replicas) -> Iterator[str]:
        """The key to route by, or "" for any replica.

        A prefix that is too popular for one replica spills to further keys, and so to others.
        """
        if request.affinity or not isinstance(request, GenerateRequest):
            yield request.affinity or ""
            return
        scope = (request.model, request.tenant, _opening(request.prompt))
        prefix, spill = hashlib.sha256(repr(scope).encode()).hexdigest(), 0
        while self._running[key := f"{prefix}-{spill}"] >= replicas.target_ongoing_requests:
            spill += 1
        self._running[key] += 1
        try:
            yield key
        finally:
            self._running[key] -= 1
            if not self._running[key]:
                del self._running[key]


def _opening(prompt: Prompt) -> object:
    """A conversation is known by its text up to the user's first turn, which never changes."""
    if isinstance(prompt, Chat):
        texts = []
        for message in prompt.messages:
            texts += [part for part in message.content if isinstance(part, str)]
            if message.role == "user":
                break
        return texts
    if isinstance(prompt, Text):
        return prompt.text[:PREFIX_CHARACTERS]
    return prompt.ids[:PREFIX_TOKENS]
