"""Formats a log record as text or as one JSON object."""

import json
import logging
import re
from datetime import datetime

# These could move a terminal's cursor, or end a line for some reader.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_UNINDENTED_LINE = re.compile(r"\n(?! )")


class TextFormatter(logging.Formatter):
    """Writes the time, the level and the message. Later lines are indented, so that none can pass for a record."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record).rstrip("\n")
        text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)
        text = _UNINDENTED_LINE.sub("\n  ", text)
        return f"{_timestamp(record)} {record.levelname} {text}"


class JsonFormatter(logging.Formatter):
    """Writes one line of ASCII. A call adds keys of its own with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": _timestamp(record),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        entry |= getattr(record, "fields", {})
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


FORMATTERS = {"text": TextFormatter(), "json": JsonFormatter()}


def _timestamp(record: logging.LogRecord) -> str:
    local_time = datetime.fromtimestamp(record.created).astimezone()
    return local_time.isoformat(timespec="milliseconds")
