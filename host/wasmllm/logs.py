"""The command line's log: one record to a line on stderr, as text or JSON."""

import json
import logging
from datetime import UTC, datetime

_CONTROLS = *range(0x09), *range(0x0A, 0x20), *range(0x7F, 0xA0), 0x2028, 0x2029
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}


class _TextFormatter(logging.Formatter):
    """Escapes control characters, so a guest's text cannot forge a line or drive a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        message = record.message
        if not message.isprintable():
            message = message.translate(_ESCAPES)
        if record.levelno == logging.INFO:
            return message
        return f"{record.levelname.lower()}: {message}"


class _JsonFormatter(logging.Formatter):
    """Adds what a caller gave as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def configure_logging(level: str, *, as_json: bool = False) -> None:
    """Show our records from `level` up. Libraries only warn: their info lines hold URLs."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("wasmllm").setLevel(level.upper())
