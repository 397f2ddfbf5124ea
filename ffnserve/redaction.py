"""Keeps the passwords of URLs out of the command's output, whichever library words a message."""

import logging
import os
import re
import sys
from typing import Any

# A mistyped URL may lack its scheme, and a password may hold any character. ORG/MODEL@REVISION does not match.
_CREDENTIALS = re.compile(r"(?:--[\w-]+=)?(?:\w*:?//(.+)|([^/]*:.*))@", re.DOTALL)
_URL_VARIABLES = ("FFNSERVE_", "HF_ENDPOINT", "RAY_ADDRESS")


def redacted(message: str) -> str:
    for secret in _credentials():
        for form in (secret, repr(secret)[1:-1]):
            message = message.replace(f"{form}@", "***@")
    return message


def redact_logs() -> None:
    """The Hub's client logs the whole URL of each request that it retries."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*arguments: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*arguments, **named)
        record.msg, record.args = redacted(record.getMessage()), ()
        return record

    if _credentials():
        logging.setLogRecordFactory(make_redacted)


def _credentials() -> list[str]:
    """What precedes the host in each URL among the arguments and our variables."""
    values = [*sys.argv[1:], *(value for name, value in os.environ.items() if name.startswith(_URL_VARIABLES))]
    matches = (_CREDENTIALS.match(item.strip()) for value in values for item in (value, *value.split(",")))
    return [match[1] or match[2] for match in matches if match]
