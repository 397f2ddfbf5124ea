"""An embeddings service on loopback, which answers as a test tells it to."""

import base64
import json
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np

from tests.support import rows


def vectors(texts):
    """Each text has its own, of width 8."""
    return np.stack([rows(8, seed=zlib.crc32(str(text).encode())) for text in texts])


def listing(embeddings, as_base64=False):
    data = [
        {"object": "embedding", "index": i, "embedding": base64.b64encode(row).decode() if as_base64 else row.tolist()}
        for i, row in enumerate(embeddings)
    ]
    return {"object": "list", "data": data, "usage": {"prompt_tokens": 7, "total_tokens": 7}}


def embed_with(function):
    return lambda call: call.reply(listing(function(call.body["input"]), call.body.get("encoding_format") == "base64"))


class Call(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(SimpleNamespace(path=self.path, headers=self.headers, body=self.body))
        self.server.answer(self)

    def handle(self):
        with suppress(ConnectionError):  # The server hangs up on a reply that it refuses.
            super().handle()

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def embeddings_service(function=vectors, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Call) as service:
        if tls:
            service.socket = tls.wrap_socket(service.socket, server_side=True)
        service.url = f"{'https' if tls else 'http'}://127.0.0.1:{service.server_port}"
        service.calls, service.answer = [], embed_with(function)
        thread = threading.Thread(target=service.serve_forever, args=[0.01])
        thread.start()
        try:
            yield service
        finally:
            service.shutdown()
            thread.join()
