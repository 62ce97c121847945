"""Other engines, each made ready for a piece of work. OpenVINO's environment imports this too."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Work:
    kind: Literal["decode", "prefill", "streams"]
    prompt: int
    steps: int = 0
    """The passes of one token for each stream, after the prompt's."""
    streams: int = 1

    def rate(self, prefill_seconds: float, decode_seconds: float) -> float:
        """Tokens a second."""
        if self.kind == "prefill":
            return self.prompt / prefill_seconds
        if self.kind == "decode":
            return self.steps / decode_seconds
        return self.streams * (self.steps + 1) / (prefill_seconds + decode_seconds)


Peer = Callable[[Work], AbstractContextManager[Callable[[], float]]]
"""One model in one engine, with one choice of settings. It gives a way to sample its rate."""
