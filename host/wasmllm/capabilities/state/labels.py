"""The labels that one instance may open."""

import logging
from collections.abc import Mapping

from wasmllm.capabilities.state.database import Database
from wasmllm.sandbox import Err, Guest

logger = logging.getLogger(__name__)


class Labels:
    def __init__(self, guest: Guest, key: str, databases: Mapping[str, Database]) -> None:
        self._guest = guest
        self._key = key
        self._databases = databases
        self._warned = False

    def require(self, label: str) -> Database:
        """One answer for every other label, so a guest cannot learn which exist."""
        if label in self._databases:
            return self._databases[label]
        if not self._warned:
            self._warned = True
            name = self._guest.name
            logger.warning("%s was denied %.100r; add it to its `%s`", name, label, self._key)
        raise Err("access-denied")
