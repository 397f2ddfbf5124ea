"""The routes of /v1. A proxy may stand between, so no reply is believed until it has the form that was asked for."""

import json
import os
import re
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

import numpy as np

from ...errors import BY_STATUS, FfnserveError, InvalidRequestError, UnavailableError
from ..packing import WIRE_TYPES, Array
from . import CallOptions, Choice, Info
from .connections import Body, Connections, Reply, connect_to_host

RAW = b"application/octet-stream"
_RAW_TYPE = b"Content-Type: %b\r\n" % RAW
# A request of up to this size is joined and sent in one write.
_JOINED_BYTES = 1 << 16
_MAX_JSON_BYTES = 1 << 28
_LONGEST_URL = (1 << 16) - 1
_ROWS_INSTEAD = 'for so many neurons, take the hidden rows with part="up", and send them back changed with part="down"'
# What follows the supposed host if a password was taken for a path: http://user:12/34@host or http//user:pw@host.
_CUT_PASSWORD = re.compile(r"/[^/@]+@|.*[?#:].*@")
_LIMITS = ("max_body_bytes", "max_reply_bytes", "max_pending_bytes")


class HttpTransport:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        """Without `api_key`, it takes FFNSERVE_API_KEY, and so does each copy in its own process."""
        self._connections, host, root = self._locate(url, timeout)
        self._arguments = self._connections.where + root, api_key, timeout
        api_key = api_key or os.environ.get("FFNSERVE_API_KEY")
        if api_key and not api_key.strip().isprintable():
            raise ValueError("the API key has a control character in it")
        self._root = quote(root, "/%:@!$&'()*+,;=").encode()
        self._headers = b"Host: %b\r\nAccept-Encoding: identity\r\n" % host.encode("idna")
        if api_key:
            self._headers += f"Authorization: Bearer {api_key.strip()}\r\n".encode()

    def _locate(self, url: str, timeout: float) -> tuple[Connections, str, str]:
        """The connections to this URL, its host, and the path that precedes each route."""
        parts = _split_url(url.strip())
        host = parts.netloc.rpartition("@")[2]
        tls = ssl.create_default_context() if parts.scheme == "https" else None
        connect = partial(connect_to_host, str(parts.hostname), parts.port or (443 if tls else 80), tls)
        return Connections(f"{parts.scheme}://{host}", connect, timeout), host, parts.path.rstrip("/")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments

    def close(self) -> None:
        self._connections.close()

    def models(self) -> list[Info]:
        return list(self.listing()["models"])

    def listing(self) -> Info:
        return self._get("/v1/models", lambda found: all(map(_is_description, found["models"])))

    def metrics(self) -> str:
        return b"".join(self._fetch("/metrics").chunks).decode()

    def describe(self, model: str, layer: str | None) -> Info:
        return self._get(_path(model, layer), _is_description)

    def neuron(self, model: str, layer: str | None, index: int) -> Info:
        return self._get(f"{_path(model, layer)}/neurons/{index}", lambda found: found["index"] == index)

    def transform(self, call: CallOptions, rows: Array, lengths: Sequence[int] | None, out: Array) -> None:
        target = _target(call, "gradient" if call.backward else "transform", WIRE_TYPES[rows.dtype])
        if lengths is not None:
            target += f"&lengths={','.join(map(str, lengths))}"
        self._post(target, rows, out.nbytes, out)

    def neurons(self, call: CallOptions, choice: Choice, rows: Array, indices: Array, values: Array) -> None:
        target = _target(call, "neurons", WIRE_TYPES[rows.dtype])
        if call.backward:
            target += "&by=attribution"
        if choice.top_k is not None:
            target += f"&top_k={choice.top_k}"
        if choice.neurons is not None:
            target += f"&neurons={','.join(map(str, choice.neurons))}"
        self._read_into(target, rows, {"indices": indices, "values": values})

    def experts(self, call: CallOptions, rows: Array, indices: Array, weights: Array) -> None:
        target = _target(call, "experts", WIRE_TYPES[rows.dtype])
        self._read_into(target, rows, {"indices": indices, "weights": weights})

    def _read_into(self, target: str, rows: Array, outputs: dict[str, Array]) -> None:
        """Posts the rows, and fills each array from the reply's field of that name."""

        def fill(found: Info) -> bool:
            for name, out in outputs.items():
                listed = np.array(found[name])
                if listed.shape != out.shape:
                    return False
                np.copyto(out, listed, casting="same_kind")
            return True

        self._decode(self._post(target, rows, _MAX_JSON_BYTES), fill)

    def _get(self, path: str, is_right: Callable[[Any], bool]) -> Info:
        return self._decode(self._fetch(path), is_right)

    def _fetch(self, path: str) -> Reply:
        head = b"GET %b%b HTTP/1.1\r\n%b\r\n" % (self._root, path.encode(), self._headers)
        return self._request((head,), _MAX_JSON_BYTES)

    def _post(self, target: str, rows: Array, most_bytes: int, out: Array | None = None) -> Reply:
        """If `out` is given, the reply must be raw rows, and they fill it."""
        head = self._post_head(target, _RAW_TYPE, rows.nbytes)
        if rows.nbytes <= _JOINED_BYTES:
            reply = self._request((head + rows.tobytes(),), most_bytes)
        else:
            reply = self._request((head, np.ascontiguousarray(rows).view(np.uint8).ravel().data), most_bytes)
        if out is not None:
            self._copy_body(reply, out)
        return reply

    def _post_head(self, target: str, headers: bytes, size: int) -> bytes:
        if len(self._root) + len(target) > _LONGEST_URL:
            message = f"the options take {len(target)} bytes, and a URL may have {_LONGEST_URL}; {_ROWS_INSTEAD}"
            raise InvalidRequestError(message, "too_large", 413)
        line = b"POST %b%b HTTP/1.1\r\n" % (self._root, target.encode())
        return b"%b%b%bContent-Length: %d\r\n\r\n" % (line, self._headers, headers, size)

    def _copy_body(self, reply: Reply, out: Array) -> None:
        if reply.content_type.partition(b";")[0].strip() != RAW or sum(map(len, reply.chunks)) != out.nbytes:
            raise self._not_ours(reply, f"{out.nbytes} bytes of {RAW.decode()}")
        room, start = out.view(np.uint8).ravel().data, 0
        for chunk in reply.chunks:
            room[start : start + len(chunk)] = chunk
            start += len(chunk)

    def _request(self, parts: tuple[Body, ...], most_bytes: int) -> Reply:
        return self._accepted(self._connections.request(parts, most_bytes))

    def _accepted(self, reply: Reply) -> Reply:
        if reply.status != 200:
            raise _refusal(reply)
        return reply

    def _decode(self, reply: Reply, is_right: Callable[[Any], bool]) -> Info:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            found: Info = json.loads(b"".join(reply.chunks))
            if is_right(found):
                return found
        raise self._not_ours(reply, "ffnserve's JSON")

    def _not_ours(self, reply: Reply, expected: str) -> FfnserveError:
        size = f"{'' if reply.complete else 'over '}{sum(map(len, reply.chunks))} bytes"
        kind = reply.content_type[:80].decode("latin-1")
        return FfnserveError(
            f"{self._connections.where} answered 200 with {size} of type {kind!r}, and not with {expected}; "
            "check the URL, and any proxy in between",
            status=reply.status,
        )


def _split_url(url: str) -> SplitResult:
    """The error repeats none of the URL, nor urllib's own message: a password could be anywhere in a mistyped one."""
    problem = "its host or its port is malformed"
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https"):
            problem = "its scheme is not http, https or unix"
        elif _CUT_PASSWORD.match(url.partition(parts.netloc)[2]):
            problem = "it seems to hold a password, and a key is given as api_key or FFNSERVE_API_KEY"
        elif parts.hostname and parts.port != 0 and parts.netloc.isprintable() and not parts.netloc.endswith(":"):
            return parts
    raise ValueError(f"the address is not a URL such as http://127.0.0.1:8000 or unix:///run/ffnserve.sock: {problem}")


@lru_cache(maxsize=1024)
def _path(model: str, layer: str | None) -> str:
    return f"/v1/models/{quote(model, safe='')}" + ("" if layer is None else f"/layers/{quote(layer, safe='')}")


@lru_cache(maxsize=256)
def _quoted_options(part: str, fingerprint: str) -> str:
    return f"part={quote(part, safe='')}&fingerprint={quote(fingerprint, safe='')}"


def _target(call: CallOptions, route: str, dtype: str) -> str:
    target = f"{_path(call.model, call.layer)}/{route}?{_quoted_options(call.part, call.fingerprint)}&dtype={dtype}"
    if call.edit or call.scale or call.add:
        for name, pairs in call.edits().items():
            target += f"&{name}={quote(','.join(f'{index}:{_shortest(value)}' for index, value in pairs), ':,')}"
    return target


def _shortest(value: float) -> str:
    """The server rounds it to float32, so more digits would only lengthen the URL."""
    return str(np.float32(value) if abs(value) < 1e38 else value).removesuffix(".0")


def _is_description(found: Any) -> bool:
    """Whether it has all that the client works from."""
    texts = [found["name"], found["kind"], found["fingerprint"]]
    sizes = [found["limits"][name] for name in _LIMITS] + [found["layers"][0]["d_in"], found["layers"][-1]["d_out"]]
    sizes += [found["layers"][0]["d_hidden"] or 1, found["layers"][0].get("top_k") or 1]
    return all(isinstance(text, str) for text in texts) and all(isinstance(size, int) and size > 0 for size in sizes)


def _refusal(reply: Reply) -> FfnserveError:
    try:
        fields = json.loads(b"".join(reply.chunks))
        message, code = fields["error"], fields["code"]
    except (ValueError, KeyError, TypeError, RecursionError):  # This is a proxy's page.
        message, code = f"the server answered {reply.status} {reply.reason[:80].decode('latin-1')}", None
        if reply.status == 414:
            return InvalidRequestError(f"{message}, as a proxy does beyond about 8 KB; {_ROWS_INSTEAD}", code, 414)
        if reply.status == 500:  # Ray's proxy says this when the replica behind it dies.
            return UnavailableError(message, code, reply.status)
    return BY_STATUS.get(reply.status, FfnserveError)(message, code, reply.status)
