"""The usual kinds of response."""

import dataclasses
import json
import mimetypes
import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import Any

from wasmllm_sdk._runtime import files
from wasmllm_sdk.http._headers import Fields
from wasmllm_sdk.http._messages import HttpError, Response

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_FILE_CHUNK_BYTES = 64 << 10
# Made at import, so that the table is built once, into the component.
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]
_ENCODER = json.JSONEncoder(default=dataclasses.asdict, allow_nan=False, separators=(",", ":"))


def to_json(value: Any) -> str:
    return _ENCODER.encode(value)


class JsonResponse(Response):
    """Of anything that `json.dumps` takes, and of dataclasses."""

    def __init__(self, value: Any, *, status: int = 200, headers: Fields = ()) -> None:
        super().__init__(to_json(value), status=status, headers=headers)
        self.headers.setdefault("content-type", "application/json")


@dataclasses.dataclass(frozen=True)
class Event:
    """A server-sent event. A string is sent as it is, and other data as JSON."""

    data: Any
    name: str | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        if _LINE_BREAK.search(f"{self.name}{self.id}"):
            raise ValueError("an event's name and id cannot hold a line break")

    def __str__(self) -> str:
        text = self.data if isinstance(self.data, str) else to_json(self.data)
        fields = [("event", self.name), ("id", self.id)]
        fields += [("data", line) for line in _LINE_BREAK.split(text)]
        return "".join(f"{name}: {value}\n" for name, value in fields if value is not None) + "\n"


class EventResponse(Response):
    """Server-sent events, each sent as soon as it is made. An item is an `Event`, or its data."""

    def __init__(
        self, events: Iterable[Any] | AsyncIterable[Any], *, status: int = 200, headers: Fields = ()
    ) -> None:
        body = _encoded(events) if isinstance(events, Iterable) else _encoded_async(events)
        super().__init__(body, status=status, headers=headers)
        self.headers.setdefault("content-type", "text/event-stream")
        self.headers.setdefault("cache-control", "no-store")
        # Or nginx holds the events back until it has a buffer full.
        self.headers.setdefault("x-accel-buffering", "no")


class FileResponse(Response):
    """A mounted file, or a folder's `index.html`. `path` cannot leave `directory`.

    Raises `HttpError(404)` if there is no such file.
    """

    def __init__(
        self, directory: str | os.PathLike[str], path: str, *, headers: Fields = ()
    ) -> None:
        parts = path.split("/")
        file = Path(directory, *parts)
        try:
            if file.is_dir():
                file /= "index.html"
            found = ".." not in parts and file.is_file() and not _is_source(file)
        except OSError:
            found = False
        if not found:
            raise HttpError(404)
        super().__init__(_contents(file), headers=headers)
        kind = _MEDIA_TYPES.get(file.suffix.lower(), "application/octet-stream")
        charset = "; charset=utf-8" if kind.startswith("text/") else ""
        self.headers.setdefault("content-type", kind + charset)
        self.headers["content-length"] = str(file.stat().st_size)


def _encoded(events: Iterable[Any]) -> Iterator[str]:
    try:
        for event in events:
            yield _text(event)
    finally:
        if close := getattr(events, "close", None):
            close()


async def _encoded_async(events: AsyncIterable[Any]) -> AsyncIterator[str]:
    try:
        async for event in events:
            yield _text(event)
    finally:
        if close := getattr(events, "aclose", None):
            await close()


def _text(event: Any) -> str:
    return str(event if isinstance(event, Event) else Event(event))


def _is_source(file: Path) -> bool:
    """The app's own source lies under `/` too, where a site is often mounted."""
    return file.stat().st_dev == files.DEVICE or f"/{file.name}" == files.DRAFT


def _contents(file: Path) -> Iterator[bytes]:
    with file.open("rb", buffering=0) as opened:
        while chunk := opened.read(_FILE_CHUNK_BYTES):
            yield chunk
