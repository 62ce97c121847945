"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Lets text through until a stop string begins, holding back what might yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None]:
        """The text that is safe to show, and, once a stop is found, the text from there on."""
        text, self._held = self._held + text, ""
        # The first to end wins, so that the result does not depend on how the text was cut up.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            start = min(found)[1]
            return text[:start], text[start:]
        start = min((_unfinished(text, stop) for stop in self._stops), default=len(text))
        self._held = text[start:]
        return text[:start], None

    def would_stop(self, text: str) -> bool:
        return any(stop in self._held + text for stop in self._stops)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
