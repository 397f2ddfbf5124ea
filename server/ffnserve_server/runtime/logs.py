"""The server's log, on standard error."""

import json
import logging
from datetime import UTC, datetime

from ..core.records import Record
from ..protocols.status import STATUSES

_access = logging.getLogger("ffnserve.access")
_LONGEST_TARGET = 512
# A caller that has left gets no status, and 499 is what nginx logs for that.
_STATUSES = STATUSES | {"ok": 200, "disconnected": 499}


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={json.dumps(value)}" for name, value in getattr(record, "request", {}).items())
        return " ".join([super().format(record), *fields])


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "process": record.process,
            "message": record.getMessage(),
            "request_id": getattr(record, "request_id", None),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value} | getattr(record, "request", {}))


def log_access(record: Record) -> None:
    """Values are written as JSON, so that a caller's text can neither end the line nor pass for another field."""
    fields = {
        "request_id": record.request_id,
        "transport": record.transport,
        "peer": record.peer,
        "method": record.method,
        "target": record.target[:_LONGEST_TARGET],
        "status": _STATUSES[record.outcome],
        "outcome": record.outcome,
        "model": record.model,
        "layer": record.layer,
        "tokens": record.tokens,
        "seconds": round(record.seconds, 6),
    }
    _access.info("request", extra={"request": {name: value for name, value in fields.items() if value}})


def configure_logs(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonLines() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("ffnserve").setLevel(logging.INFO)
