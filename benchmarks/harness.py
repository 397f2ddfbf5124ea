"""What the benchmarks share: servers in child processes, and load from wrk."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results"
RAW = {"Content-Type": "application/octet-stream"}
FFNSERVE = [sys.executable, "-m", "ffnserve"]


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolate():
    """Starts this script again in a network of its own, with only loopback: some peers listen on every address."""
    if not is_isolated():
        script = 'ip link set lo up && exec "$@"'
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", script, "-", sys.executable, *sys.argv]
        )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def pinned(command, core):
    """`core` counts among those that we may use. None leaves the command free."""
    prefix = [] if core is None else ["taskset", "--cpu-list", sorted(os.sched_getaffinity(0))[core]]
    return list(map(str, [*prefix, *command]))


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.url, self._log = process, port, f"http://127.0.0.1:{port}", log

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=600)

    def ask(self, path, body=None, headers=RAW):
        """The first reply with status 200, however long the server takes to start."""
        problem, end = None, time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < end:
            with suppress(OSError):
                connection = self.connect()
                connection.request("GET" if body is None else "POST", path, body, headers)
                reply = connection.getresponse()
                if reply.status == 200:
                    return reply.read(), reply.headers
                problem = reply.read()
            time.sleep(0.2)
        self.give_up(f"the server did not answer: {problem}")

    def give_up(self, reason):
        self._log.seek(0)
        sys.exit(f"{self._log.read()[-2000:]}\n{reason}")

    def megabytes(self):
        """Of all its processes, with shared pages counted once."""
        parent = psutil.Process(self.process.pid)
        return sum(each.memory_full_info().pss for each in [parent, *parent.children(recursive=True)]) / 1e6


@contextmanager
def running(command, port, core=None, env=None):
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            pinned(command, core), env=os.environ | (env or {}), stdout=log, stderr=log, start_new_session=True
        )
        try:
            yield Server(process, port, log)
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def ffnserve(*arguments, core=None):
    port = free_port()
    with running([*FFNSERVE, "serve", *arguments, "--port", port], port, core) as server:
        server.ask("/health/ready")
        yield server


def wrk(url, requests, connections, seconds, core=1):
    """Sends each (body, headers) in turn, in a closed loop, and gives requests a second, and p50 and p99 in ms.

    A request may have a third item, which is its own path in place of the URL's.
    """
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(requests))]
        for file, (body, headers, *own) in zip(files, requests, strict=True):
            path = own[0] if own else f"/{url.split('/', 3)[3]}"
            lines = {"Host": "localhost", "Content-Length": len(body), **headers}.items()
            head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in lines) + "\r\n"
            file.write_bytes(head.encode() + body)
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s", "-s", HERE / "replay.lua"]
        printed = subprocess.check_output(pinned(["wrk", *options, url, "--", *files], core), text=True)
    figures = json.loads(printed.splitlines()[-1])
    if figures.pop("errors"):
        sys.exit(f"{printed}\nsome requests failed")
    return figures


def rows(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def row_errors(actual, expected):
    return np.linalg.norm(actual.reshape(expected.shape) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def table(header, lines):
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *lines])
