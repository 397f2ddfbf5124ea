"""One way to send rows through each transport, so that one suite can hold them all to the same behaviour."""

import gzip
import socket
import tempfile
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ffnserve import FfnserveError, LocalClient
from ffnserve.client.transports import CallOptions, same_host
from tests.support import RAW, head, hosted, only_reply
from tests.transports.raw_grpc import RawGrpc, framed

REMOTE = ["http", "socket", "shared memory", "grpc", "grpc stream"]
# On these, the rows themselves travel over the connection.
WIRED = ["http", "socket", "grpc", "grpc stream"]
WAYS = [*REMOTE, "local"]
UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


@contextmanager
def socket_path():
    """A socket's path may have only about a hundred bytes, which pytest's folders can pass."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "socket")


def infer_request(model, x, request_id="", **parameters):
    """Triton's own message, with the rows as raw contents."""
    request = service_pb2.ModelInferRequest(model_name=model, id=request_id, raw_input_contents=[x.tobytes()])
    request.inputs.add(name="embeddings", datatype=f"FP{8 * x.itemsize}", shape=x.shape)
    for name, value in parameters.items():
        setattr(request.parameters[name], "bool_param" if value is True else "string_param", value)
    return request


def output_of(reply):
    described = reply.outputs[0]
    return np.frombuffer(reply.raw_output_contents[0], f"float{described.datatype[2:]}").reshape(described.shape)


@contextmanager
def stub_for(address, **options):
    with grpc.insecure_channel(address, UNLIMITED, **options) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


class Way:
    """`send` makes one request, once. A refusal is an FfnserveError with the server's code."""

    def __init__(self, service):
        self.service = service

    def fingerprint(self, model):
        found = self.service.repository.models.get(model)
        return found.manifest.fingerprint if found else "none"

    def count(self, outcome):
        return sum(count for (_, ended), count in list(self.service.metrics.requests.items()) if ended == outcome)

    def held(self):
        """The bytes that requests hold, without what idle connections share."""
        return self.service.ledger.held - self.service.ledger.shared


class ByClient(Way):
    def __init__(self, service, transport):
        super().__init__(service)
        self.transport = transport

    def send(self, model, x, layer=None, part="block", lengths=None, edit=(), fingerprint=None, gradient=False):
        out = np.empty((len(x), 3 if model == "narrow" else 8), x.dtype)
        self.transport.transform(
            CallOptions(model, layer, part, edit, fingerprint or self.fingerprint(model), backward=gradient),
            x,
            lengths,
            out,
        )
        return out


class ByGrpc(Way):
    def __init__(self, service, stub, key, in_stream):
        super().__init__(service)
        self._stub, self._in_stream = stub, in_stream
        self._metadata = [("authorization", f"Bearer {key}")] if key else []

    def send(self, model, x, layer=None, lengths=None, edit=(), **parameters):
        if lengths is not None:
            parameters["lengths"] = ",".join(map(str, lengths))
        if edit:
            parameters["edit"] = ",".join(f"{index}:{value}" for index, value in edit)
        request = infer_request(model if layer is None else f"{model}/layers/{layer}", x, **parameters)
        try:
            if not self._in_stream:
                return output_of(self._stub.ModelInfer(request, metadata=self._metadata))
            (reply,) = self._stub.ModelStreamInfer(iter([request]), metadata=self._metadata)
        except grpc.RpcError as error:
            raise FfnserveError(error.details(), dict(error.trailing_metadata()).get("x-error-code")) from None
        if reply.error_message:
            raise FfnserveError(reply.error_message, reply.infer_response.parameters["code"].string_param)
        return output_of(reply.infer_response)


class HttpByHand:
    """One request on a connection of its own, which sends only as much as it is told to and reads only when asked."""

    def __init__(self, connection, x, compressed):
        self._connection, body = connection, gzip.compress(x.tobytes()) if compressed else x.tobytes()
        headers = {"Content-Type": RAW, "Content-Length": len(body), "Content-Encoding": "gzip" if compressed else ""}
        self.wire = head("/v1/models/block/transform", headers) + body

    def send(self, data):
        self._connection.sendall(data)

    def code(self):
        reply = only_reply(self._connection)
        return "ok" if reply.status == 200 else reply.json()["code"]


class GrpcByHand:
    """The same for gRPC."""

    def __init__(self, client, x, compressed, in_stream):
        self._client, self._in_stream, message = client, in_stream, infer_request("block", x).SerializeToString()
        self._stream = client.open("ModelStreamInfer" if in_stream else "ModelInfer", grpc_encoding="gzip")
        self.wire, self._sent = framed(gzip.compress(message) if compressed else message, compressed), 0

    def send(self, data):
        self._sent += len(data)
        self._client.send(self._stream, data, end=self._sent == len(self.wire))

    def code(self):
        self._client.widen(self._stream, 1 << 30)
        if self._in_stream:
            self.send(self.wire[self._sent :])  # A stream answers only a message that has ended.
        code = self._client.trailers(self._stream).get("x-error-code", "ok")
        if self._in_stream and code == "ok":
            reply = service_pb2.ModelStreamInferResponse.FromString(self._client.data[self._stream][5:])
            return reply.infer_response.parameters["code"].string_param or "ok"
        return code


def _by_hand(name, server, path, stack, x, compressed=False):
    if name.startswith("grpc"):
        return GrpcByHand(stack.enter_context(RawGrpc(server.grpc)), x, compressed, name == "grpc stream")
    connection = stack.enter_context(socket.socket(socket.AF_INET if name == "http" else socket.AF_UNIX))
    connection.settimeout(20)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.connect(("127.0.0.1", server.port) if name == "http" else str(path))
    return HttpByHand(connection, x, compressed)


@contextmanager
def opened(name, source, key=None, **settings):
    """A service with these settings, and the way to it. `key` is the one that the caller sends."""
    with ExitStack() as stack:
        if name == "local":
            client = stack.enter_context(LocalClient(source, device="cpu", threads=1, **settings))
            embedded = client._transport.open()
            way = ByClient(embedded.service, client._transport)
            way.stop = embedded.stop
        else:
            path = stack.enter_context(socket_path())
            port = {"grpc_port": 0} if name.startswith("grpc") else {}
            server = stack.enter_context(hosted(source, uds=path, **port, **settings))
            if port:
                way = ByGrpc(server.service, stack.enter_context(stub_for(server.grpc)), key, name == "grpc stream")
            else:
                stack.enter_context(patch.object(same_host, "_LEAST_SHARED_BYTES", 1 << 60 if name == "socket" else 0))
                transport = same_host.transport_for(server.url if name == "http" else f"unix://{path}", key, 60)
                way = ByClient(server.service, stack.enter_context(closing(transport)))
            way.stop = lambda: setattr(server.worker, "stopping", True)
            way.by_hand = partial(_by_hand, name, server, path, stack)
        yield way
