"""The server's log, on standard error."""

import json
import logging
from datetime import UTC, datetime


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
        return json.dumps({name: value for name, value in fields.items() if value})


def configure_logs(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonLines() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("ffnserve").setLevel(logging.INFO)
