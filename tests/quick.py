"""Ways to run the real code without the waits that are not a test's point.

Run as a script, this is the `ffnserve` command with those waits shortened, in its workers too.
"""

import asyncio
import io
import logging
import os
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from types import SimpleNamespace
from unittest import mock

import uvicorn.server

from ffnserve.cli.main import main
from ffnserve_server.runtime import lifecycle, supervisor, worker

POLL_SECONDS = 0.01
# For `served`. It replaces a dead worker, and notices a changed folder, at once.
SERVE = (sys.executable, "-P", __file__, "serve", "--port", "0")


def shorten_polls():
    """A server polls for the order to stop, and uvicorn then sleeps. That costs a quarter of a second each time."""
    worker._POLL_SECONDS = POLL_SECONDS
    uvicorn.server.asyncio = SimpleNamespace(**vars(asyncio) | {"sleep": lambda _: asyncio.sleep(POLL_SECONDS)})


def command_in_process(*arguments):
    """Like `command`, but in this process, which has imported torch already. What it sets globally is put back."""
    out, err, status, make_record = io.StringIO(), io.StringIO(), 0, logging.getLogRecordFactory()
    with (
        mock.patch.object(sys, "argv", ["ffnserve", *map(str, arguments)]),
        mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
        mock.patch.dict(os.environ),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            if isinstance(status := stop.code, str):
                print(status, file=err)
                status = 1
        finally:
            logging.setLogRecordFactory(make_record)
    return CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


if __name__ in ("__main__", "__mp_main__"):
    shorten_polls()
    supervisor._RESTART_SECONDS, lifecycle.WATCH_SECONDS = 0, 0.05
if __name__ == "__main__":
    main()
