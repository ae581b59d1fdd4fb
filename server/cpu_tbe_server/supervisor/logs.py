"""Logs on standard error: one JSON object a line for machines, or one plain line for a terminal.

A line that cannot be written is dropped, and the next one that can says how many were.
"""

import contextlib
import json
import logging
import os
import stat
import threading
from collections import deque
from datetime import UTC, datetime
from typing import Any

from cpu_tbe_server.service.settings import Settings

_STANDARD_ERROR = 2
_MAX_WAITING_BYTES = 1 << 20
_FLUSH_SECONDS = 1.0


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


class _Handler(logging.Handler):
    """Writes to a file at once. A pipe or a terminal can block for ever, so a thread writes to those."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[bytes] = deque()  # the first may be being written
        self._changed, self._waiting_bytes, self._dropped = threading.Condition(), 0, 0
        self._is_file = stat.S_ISREG(os.fstat(_STANDARD_ERROR).st_mode)
        if not self._is_file:
            threading.Thread(target=self._write_waiting_lines, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with (
            self._changed,
            contextlib.suppress(Exception),
        ):  # a record that cannot be formatted must not fail its caller
            dropped, self._dropped = self._dropped, 0
            if dropped:
                record.fields = getattr(record, "fields", {}) | {"dropped_lines": dropped}
            line = (self.format(record) + "\n").encode(errors="backslashreplace")
            if self._is_file:
                self._dropped = 0 if _write(line) else dropped + 1
            elif self._waiting_bytes > _MAX_WAITING_BYTES:
                self._dropped = dropped + 1
            else:
                self._lines.append(line)
                self._waiting_bytes += len(line)
                self._changed.notify_all()

    def _write_waiting_lines(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            written = _write(self._lines[0])
            with self._changed:
                self._waiting_bytes -= len(self._lines.popleft())
                self._dropped += not written
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, _FLUSH_SECONDS)


def _write(line: bytes) -> bool:
    """Past `sys.stderr`, whose lock a blocked thread would hold when Python exits."""
    try:
        while line:
            line = line[os.write(_STANDARD_ERROR, line) :]
    except OSError:
        return False
    return True


def flush_logs() -> None:
    """Waits, but not for long, until the lines so far are written."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def configure_logs(settings: Settings) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(settings.json_logs))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("cpu_tbe").setLevel(settings.log_level.upper())
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # its warnings are a line for each malformed request
