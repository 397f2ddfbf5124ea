"""Runs a server for as long as an example needs one."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def serving(*arguments: str) -> Iterator[str]:
    """Yields the URL of `ffnserve serve ARGUMENTS`, once it is ready."""
    command = [sys.executable, "-m", "ffnserve", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not log.endswith("INFO ready\n"):
                log += server.stderr.readline() or sys.exit(log)
            yield re.search(r"listening on (\S+)", log)[1]
        finally:
            server.terminate()
