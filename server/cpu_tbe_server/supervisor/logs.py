"""Logs on standard error: one JSON object a line for machines, or one plain line for a terminal."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from cpu_tbe_server.service.settings import Settings


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time, message = datetime.fromtimestamp(record.created, UTC), record.getMessage()
        fields: dict[str, Any] = getattr(record, "fields", {})
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            entry = {"time": time.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
            entry |= {"logger": record.name, "message": message}
            return json.dumps(entry | {"pid": record.process} | fields | ({"traceback": trace} if trace else {}))
        words = [f"{time.astimezone():%H:%M:%S} {record.levelname:<7}", message]
        line = " ".join([*words, *(f"{name}={value}" for name, value in fields.items())])
        line = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
        return f"{line}\n{trace}" if trace else line


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings.json_logs))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("cpu_tbe").setLevel(settings.log_level.upper())
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # its warnings are a line for each malformed request
