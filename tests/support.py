"""Servers on real sockets, and plain HTTP calls to them."""

import gzip
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection, parse_headers
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from ffnserve_ir.folder.manifest import MANIFEST, checksum
from ffnserve_server.core.dispatcher import Dispatcher
from ffnserve_server.core.settings import Settings
from ffnserve_server.engine.kernels.program import KernelProgram
from ffnserve_server.engine.onnx.backend import SessionProgram
from ffnserve_server.engine.stack import Stack
from ffnserve_server.runtime.sockets import open_sockets
from ffnserve_server.runtime.worker import Worker

ROOT = Path(__file__).parent.parent
FFNSERVE = str(Path(sys.executable).with_name("ffnserve"))
JSON, NPY, RAW = "application/json", "application/x-npy", "application/octet-stream"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DISTILGPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "Michael Jordan plays the sport of basketball, and Michael Phelps won 23 gold medals in the pool."


def rows(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


class Function(torch.nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner or torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.function(self.inner, x)


def computed(module, x):
    with torch.no_grad():
        return module(torch.tensor(x)).numpy()


def by_autograd(function, x, grad_y, dtype="f8"):
    with torch.enable_grad():
        x = torch.tensor(x.astype(dtype), requires_grad=True)
        function(x).backward(torch.tensor(grad_y.astype(dtype)))
    return x.grad.numpy()


def row_error(actual, expected):
    """The worst relative error of a row, each judged by its own size."""
    actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
    assert actual.shape == expected.shape
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def randomised(module, seed=0):
    """Fresh norms, biases and spatial weights are ones and zeros, which hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        choice_biases = [buffer for name, buffer in module.named_buffers() if name.endswith(("_bias", "layer_scalar"))]
        for parameter in [*module.parameters(), *choice_biases]:
            scale = 0.5 if parameter.ndim < 2 else max(1, parameter.shape[-1]) ** -0.5
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale)
    return module.eval()


@contextmanager
def editing_manifest(folder):
    """Gives its fields to change, and then writes them back with a checksum that fits."""
    fields = json.loads((folder / MANIFEST).read_text())
    yield fields
    (folder / MANIFEST).write_text(json.dumps(fields | {"checksum": checksum(fields)}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.005)
    return result


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    def json(self):
        return json.loads(self.body)

    def refused(self, status, code, *phrases):
        assert self.status == status, self.body[:300]
        assert self.headers["content-type"] == JSON
        assert self.json()["code"] == code, self.body
        assert all(phrase in self.json()["error"] for phrase in phrases), self.body


def head(path, headers, method="POST"):
    lines = [f"{method} {path} HTTP/1.1", "Host: localhost", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def read_reply(stream, has_body=True):
    """The next reply in a socket's file."""
    status = int(stream.readline().split()[1])
    headers = parse_headers(stream)
    return Reply(status, headers, stream.read(int(headers.get("Content-Length", 0)) if has_body else 0))


def only_reply(connection):
    with connection.makefile("rb") as stream:
        return read_reply(stream)


def every_form(x, model="block"):
    """A request for these rows in each encoding: its path, body, media type and other headers."""
    v1, v2 = f"/v1/models/{model}/transform", f"/v2/models/{model}/infer"
    tensor = {"name": "embeddings", "datatype": "FP32", "shape": x.shape}
    envelope = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]}).encode()
    return [
        (v1, x.tobytes(), RAW, {}),
        (v1, npy(x), NPY, {}),
        (v1, json.dumps({"embeddings": x.tolist()}).encode(), JSON, {}),
        (v1, gzip.compress(x.tobytes()), RAW, {"Content-Encoding": "gzip"}),
        (v2, json.dumps({"inputs": [tensor | {"data": x.tolist()}]}).encode(), JSON, {}),
        (v2, envelope + x.tobytes(), RAW, {"Inference-Header-Content-Length": len(envelope)}),
    ]


class Address:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def request(self, method, path, body=None, headers=None):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def get(self, path, **headers):
        return self.request("GET", path, headers=headers)

    def post(self, path, body, media_type=JSON, **headers):
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        return self.request("POST", path, body, {"Content-Type": media_type, **headers})

    def transform(self, model, x, layer=None, query=""):
        where = model if layer is None else f"{model}/layers/{layer}"
        reply = self.post(f"/v1/models/{where}/transform?{query}", npy(x), NPY)
        assert reply.status == 200, reply.body
        return np.load(io.BytesIO(reply.body))

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def open(self, path, body, declared=None, media_type=RAW, **headers):
        """A socket on which a request has been sent, and nothing read."""
        connection = self.connect()
        size = len(body) if declared is None else declared
        connection.sendall(head(path, {"Content-Type": media_type, "Content-Length": size} | headers) + body)
        return connection

    def memory(self):
        """What a served process holds now, in bytes."""
        return psutil.Process(self.process.pid).memory_info().rss


@contextmanager
def hosted(*sources, ready=True, resolve=None, **settings):
    """A server on a thread of this process, so that a test can see its state."""
    chosen = Settings(**{"device": "cpu", "threads": 1, "port": 0} | settings)
    with open_sockets(chosen) as sockets:
        worker = Worker(chosen, resolve or (lambda _: sources), sockets)
        server = Address(sockets.http.getsockname()[1])
        server.service = service = worker.service
        server.worker, server.grpc = worker, sockets.grpc_address
        server.metrics = sockets.metrics and Address(sockets.metrics.getsockname()[1])
        thread = threading.Thread(target=worker.run)
        thread.start()
        try:
            until(lambda: not ready or service.state == "ready" or not thread.is_alive())
            if worker.failure:
                raise worker.failure
            yield server
        finally:
            worker.stopping = True
            thread.join()


@contextmanager
def served(*arguments, command=(FFNSERVE, "serve", "--port", "0"), env=None, cwd=None):
    """The real command, in a process of its own."""
    log = []
    with subprocess.Popen(
        [*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True, env=os.environ | (env or {}), cwd=cwd
    ) as process:
        reader = threading.Thread(target=lambda: [log.append(line) for line in process.stderr])
        reader.start()
        try:
            until(lambda: re.search(r'INFO ready|"ready"', "".join(log)) or not reader.is_alive(), 300)
            assert reader.is_alive(), "".join(log)
            server = Address(int(re.search(r"listening on https?://[\d.]+:(\d+)", "".join(log))[1]))
            server.process, server.log = process, log
            yield server
        finally:
            process.terminate()
            reader.join()


def is_live_worker(process):
    try:
        return "spawn_main" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:  # or a zombie
        return False


def workers(server):
    return list(filter(is_live_worker, psutil.Process(server.process.pid).children()))


def command(*arguments, env=None, **options):
    return subprocess.run(
        [FFNSERVE, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )


class Hold:
    """Pauses the engine, and records the shape of each batch that reaches it."""

    def __init__(self, monkeypatch):
        self.batches, self.jobs, self.fail_on = [], [], None
        self._permits, self._open = threading.Semaphore(0), False
        runs = {kind: kind.run for kind in (SessionProgram, KernelProgram, Stack)}
        inside = threading.local()

        def held(program, x, *rest, **named):
            if getattr(inside, "stack", False):  # A stack's layers are part of its own batch.
                return runs[type(program)](program, x, *rest, **named)
            x = np.concatenate(x) if isinstance(x, list) else x
            self.batches.append(x.shape[:-1])
            if not self._open:
                assert self._permits.acquire(timeout=60)
            if self.fail_on is not None and (x == self.fail_on).any():
                raise RuntimeError("secret detail")
            inside.stack = isinstance(program, Stack)
            try:
                return runs[type(program)](program, x, *rest, **named)
            finally:
                inside.stack = False

        monkeypatch.setattr("ffnserve_server.core.dispatcher.QUICK_SECONDS", 0)
        for kind in runs:
            monkeypatch.setattr(kind, "run", held)
        submit = Dispatcher.submit
        monkeypatch.setattr(Dispatcher, "submit", lambda owner, job: (submit(owner, job), self.jobs.append(job)))

    def step(self):
        self._permits.release()

    def release(self):
        self._open = True
        self._permits.release()


def queued(server):
    """How many requests have been handed to the scheduler, and are not yet answered."""
    return sum(not job.done for job in list(server.hold.jobs))
