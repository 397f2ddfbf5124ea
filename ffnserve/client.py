"""The client. Everything that it knows of the routes is here, and AsyncClient runs this same code."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote

import numpy as np

from .errors import InvalidRequestError, ModelChangedError, NotFoundError
from .packing import FLOAT32, WIRE_TYPES, Array, Packed, pack
from .transport import Transport, pause

T = TypeVar("T")
Info = dict[str, Any]
Layer = int | str | None
Edit = Mapping[int, float] | None

# Larger requests are no faster, and cost more to hold and to send again.
_REQUEST_BYTES = 1 << 24
# Their lengths go in the URL, of which proxies take about 8 KB.
_REQUEST_SEQUENCES = 1000
_JSON_PAIR_BYTES = 36  # as the server counts an index and its value


class Neurons(NamedTuple):
    """Each is [..., tokens, count], and the kind of thing that was given."""

    indices: Any
    values: Any


class Client:
    """Safe across threads, and can be pickled. `url` and `api_key` default to FFNSERVE_URL and FFNSERVE_API_KEY.

    `timeout` is for each request, in seconds. A full, loading or unreachable server is tried `retries` more times.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, timeout: float = 60, retries: int = 3
    ) -> None:
        url = url or os.environ.get("FFNSERVE_URL") or "http://127.0.0.1:8000"
        self._transport = Transport(url, api_key or os.environ.get("FFNSERVE_API_KEY"), timeout, retries)
        self._known: dict[str, Info] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def models(self) -> list[Info]:
        models: list[Info] = json.loads(self._transport.request("/v1/models"))["models"]
        return models

    def describe(self, model: str, layer: Layer = None) -> Info:
        """What the server says of a model now. With `layer`, its `layers` has only that one."""
        reply = self._transport.request(path := _path(model, layer))
        self._known[path] = json.loads(reply)
        info: Info = json.loads(reply)
        return info

    def transform(
        self,
        model: str,
        x: Any,
        layer: Layer = None,
        part: str = "block",
        *,
        edit: Edit = None,
        fingerprint: str | None = None,
    ) -> Any:
        """[..., tokens, d_in] -> [..., tokens, d_out]: an array, a tensor or a list of sequences, and the same back.

        `edit` sets hidden neurons, as in {17: 0.0}.
        The whole result comes from one version of the model. With `fingerprint`, it comes from that one or not at all.
        """
        packed = pack(x)

        def run(info: Info) -> Array:
            width = info["layers"][-1]["d_out"]
            y = np.empty((len(packed.rows), width), _wire_type(packed))
            target = f"{_path(model, layer)}/transform?{_options(part, edit)}"
            for rows, reply in self._send(target, packed, info, fingerprint, width * y.itemsize):
                y[rows] = np.ndarray((rows.stop - rows.start, width), y.dtype, reply)
            return y

        return packed.restore(self._with_one_version(model, layer, fingerprint, run))

    def neurons(
        self,
        model: str,
        x: Any,
        layer: Layer = 0,
        part: str = "block",
        *,
        top_k: int | None = None,
        neurons: Sequence[int] | None = None,
        edit: Edit = None,
        fingerprint: str | None = None,
    ) -> Neurons:
        """Each token's `top_k` hidden activations by absolute value (10 unless given), or those of `neurons`."""
        packed, options = pack(x), _options(part, edit)
        if top_k is not None:
            options += f"&top_k={int(top_k)}"
        if neurons is not None:
            options += f"&neurons={','.join(str(int(index)) for index in neurons)}"

        def run(info: Info) -> Neurons:
            count = len(neurons) if neurons is not None else min(top_k or 10, info["layers"][0]["d_hidden"] or 1)
            shape, target = (len(packed.rows), max(count, 1)), f"{_path(model, layer)}/neurons?{options}"
            indices, values = np.empty(shape, np.int64), np.empty(shape, FLOAT32)
            for rows, reply in self._send(target, packed, info, fingerprint, shape[1] * _JSON_PAIR_BYTES):
                fields = json.loads(reply)
                indices[rows], values[rows] = fields["indices"], fields["values"]
            return Neurons(packed.restore(indices), packed.restore(values))

        return self._with_one_version(model, layer, fingerprint, run)

    def neuron(self, model: str, index: int, layer: Layer = 0) -> Info:
        """What one neuron `reads` and `writes` and, in a model exported with --vocab, the `tokens` that it promotes."""
        fields: Info = json.loads(self._transport.request(f"{_path(model, layer)}/neurons/{int(index)}"))
        return fields

    def _with_one_version(self, model: str, layer: Layer, fingerprint: str | None, run: Callable[[Info], T]) -> T:
        if info := self._known.get(_path(model, layer)):
            try:
                return run(info)
            except ModelChangedError:
                pass
            except (InvalidRequestError, NotFoundError):
                if self.describe(model, layer) == info:  # Otherwise the widths or limits that we knew were old.
                    raise
        for attempt in range(0 if fingerprint else self._transport.retries):
            try:
                return run(self.describe(model, layer))
            except ModelChangedError:
                pause(attempt)  # Workers take up a new version at slightly different times.
        return run(self.describe(model, layer))

    def _send(
        self, target: str, packed: Packed, info: Info, fingerprint: str | None, reply_row_bytes: int
    ) -> Iterator[tuple[slice, bytes]]:
        """The reply to each piece of the rows."""
        dtype, (tokens, width), limits = _wire_type(packed), packed.rows.shape, info["limits"]
        if fingerprint not in (None, info["fingerprint"]):
            raise ModelChangedError(f'model "{info["name"]}" has been replaced', "wrong_fingerprint", 409)
        # Bytes have no shape, so the server could take them for other rows.
        if tokens and width != (d_in := info["layers"][0]["d_in"]):
            message = f'embeddings have width {width}; model "{info["name"]}" takes {d_in}'
            raise InvalidRequestError(message, "wrong_width", 422)
        most = min(
            min(_REQUEST_BYTES, limits["max_body_bytes"]) // max(1, width * dtype.itemsize),
            min(_REQUEST_BYTES, limits["max_reply_bytes"]) // reply_row_bytes,
            limits["max_pending_bytes"] // 8 // (4 * width + reply_row_bytes),
        )
        target += f"&dtype={WIRE_TYPES[dtype]}&fingerprint={info['fingerprint']}"
        for rows, option in _cut(packed, max(1, most), whole=info["kind"] == "sequence"):
            piece = packed.rows[rows]
            if piece.dtype != dtype:
                with np.errstate(over="ignore"):  # The server names the value.
                    piece = piece.astype(dtype)
            yield rows, self._transport.request(target + option, piece.tobytes())


def _path(model: str, layer: Layer) -> str:
    return f"/v1/models/{quote(model, safe='')}" + ("" if layer is None else f"/layers/{quote(str(layer), safe='')}")


def _options(part: str, edit: Edit) -> str:
    pairs = ",".join(f"{int(index)}:{float(value)}" for index, value in (edit or {}).items())
    return f"part={quote(part)}" + (f"&edit={quote(pairs, ':,')}" if pairs else "")


def _wire_type(packed: Packed) -> np.dtype[Any]:
    return packed.rows.dtype if packed.rows.dtype in WIRE_TYPES else FLOAT32


def _cut(packed: Packed, most: int, whole: bool) -> Iterator[tuple[slice, str]]:
    """Pieces of at most `most` rows or, if sequences must stay `whole`, of one that is longer."""
    tokens = len(packed.rows)
    if not whole:
        yield from ((slice(start, min(start + most, tokens)), "") for start in range(0, tokens, most))
        return
    start, stop, group = 0, 0, list[str]()
    for length in filter(None, packed.lengths):
        if group and (stop + length - start > most or len(group) == _REQUEST_SEQUENCES):
            yield slice(start, stop), f"&lengths={','.join(group)}"
            start, group = stop, []
        stop += length
        group.append(str(length))
    if group:
        yield slice(start, stop), f"&lengths={','.join(group)}"
