"""A gRPC client that writes HTTP/2's frames itself, so that it can stall, stop reading, or break the rules."""

import select
import socket
import struct
from collections import defaultdict

import hpack

SERVICE = "/inference.GRPCInferenceService/"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def framed(message, compressed=False):
    return struct.pack(">?I", compressed, len(message)) + message


class RawGrpc:
    """It reads only when asked to, and widens no window unless asked to."""

    def __init__(self, address):
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0))
        self._encoder, self._decoder, self._last, self._pongs = hpack.Encoder(), hpack.Decoder(), -1, 0
        self._windows, self._initial_window = defaultdict(int), 65535
        self.data, self.ended, self.goaway = defaultdict(bytes), {}, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def block(self, method, **metadata):
        path = method if method.startswith("/") else SERVICE + method
        fixed = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        named = {name.replace("_", "-"): value for name, value in metadata.items()}
        return self._encoder.encode(fixed | {"content-type": "application/grpc", "te": "trailers"} | named)

    def open(self, method, **metadata):
        self._last += 2
        self.socket.sendall(frame(HEADERS, 4, self._last, self.block(method, **metadata)))
        return self._last

    def send(self, stream, data, end=False):
        """Stops early if the server ends the call."""
        data = memoryview(data)
        while data and stream not in self.ended:
            size = min(len(data), 16384, 65535 + self._windows[0], self._initial_window + self._windows[stream])
            if size <= 0 or select.select([self.socket], [], [], 0)[0]:
                self.read()
                continue
            self.socket.sendall(frame(DATA, end and size == len(data), stream, bytes(data[:size])))
            self._windows[0] -= size
            self._windows[stream] -= size
            data = data[size:]

    def widen(self, stream, size):
        self.socket.sendall(b"".join(frame(WINDOW_UPDATE, 0, each, size.to_bytes(4)) for each in (0, stream)))

    def sync(self):
        """Returns once the server has read all that was sent."""
        self.socket.sendall(frame(PING, 0, 0, bytes(8)))
        pongs = self._pongs
        while self._pongs == pongs:
            self.read()

    def trailers(self, stream):
        while stream not in self.ended:
            self.read()
        return self.ended[stream]

    def read(self):
        head = self._receive(9)
        kind, flags, stream = struct.unpack(">BBI", head[3:])
        payload = self._receive(int.from_bytes(head[:3]))
        if kind == DATA:
            self.data[stream] += payload
        elif kind == HEADERS and (headers := dict(self._decoder.decode(payload))) and flags & 1:
            self.ended[stream] = headers
        elif kind == RST_STREAM:
            self.ended.setdefault(stream, {"reset": int.from_bytes(payload)})
        elif kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == SETTINGS and not flags:
            self._initial_window = dict(struct.iter_unpack(">HI", payload)).get(4, self._initial_window)
            self.socket.sendall(frame(SETTINGS, 1, 0))
        elif kind == PING and flags:
            self._pongs += 1
        elif kind == PING:
            self.socket.sendall(frame(PING, 1, 0, payload))
        elif kind == GOAWAY:
            self.goaway = int.from_bytes(payload[4:8])

    def _receive(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionError("the server has closed the connection")
            data += more
        return data
