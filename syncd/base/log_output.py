"""How syncd's own processes write their log: to stderr, as text or JSON, without secrets."""

import json
import logging
import os
import sys
import time
from datetime import UTC, datetime

from syncd.base.redaction import redact_setting


def printable(text: str) -> str:
    """Names come from users' files, and must not reach a terminal as its control codes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f" {record.levelname.lower()}:" if record.levelno != logging.INFO else ""
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        lines = [f"{when} syncd:{level} {record.getMessage()}"]
        if record.exc_info:
            lines.extend(self.formatException(record.exc_info).splitlines())
        return "\n".join(printable(redact_setting(line)) for line in lines)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": redact_setting(record.getMessage()),
        }
        if record.exc_info:
            fields["exception"] = redact_setting(self.formatException(record.exc_info))
        return json.dumps(fields)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, since a progress bar puts its own in the place.
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            return  # a closed terminal must not end the sync


def start_logging(log_format: str = "text") -> None:
    """May be called again, once the settings are known."""
    handler = _StderrHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _LineFormatter())
    logging.captureWarnings(True)  # or a library's warning would be a line that is not JSON
    # Libraries log the requests that they retry, with their secrets. We report what counts.
    logging.basicConfig(handlers=[handler], level=logging.CRITICAL, force=True)
    level = logging.DEBUG if os.environ.get("SYNCD_DEBUG") else logging.INFO
    for package in ("syncd", "syncd_mlflow", "syncd_ray", "syncd_wandb"):
        logging.getLogger(package).setLevel(level)


def is_log_json() -> bool:
    return any(isinstance(each.formatter, _JsonFormatter) for each in logging.root.handlers)
