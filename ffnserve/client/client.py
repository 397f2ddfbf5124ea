"""The client. It does the same over any transport, and AsyncClient runs this same code."""

import copy
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import numpy as np

from ..errors import InvalidRequestError, ModelChangedError, NotFoundError, UnavailableError
from . import cancellation
from .columns import pack_any
from .packing import FLOAT32, WIRE_TYPES, Array, Packed
from .transports import CallOptions, Choice, Info, Transport
from .transports.same_host import transport_for

P = ParamSpec("P")
T = TypeVar("T")
Layer = int | str | None
Edit = Mapping[int, float] | None

# Larger requests are no faster, and cost more to hold and to send again.
_REQUEST_BYTES = 1 << 24
# Their lengths go in the URL, of which proxies take about 8 KB.
_REQUEST_SEQUENCES = 1000
_JSON_PAIR_BYTES = 36  # This is how the server counts an index and its value.
_LONGEST_PAUSE_SECONDS = 8


class Neurons(NamedTuple):
    """Indices and activations. Each is [..., tokens, count], and the kind of thing that was given."""

    indices: Any
    values: Any


class Experts(NamedTuple):
    """Indices and weights. Each is [..., tokens, top_k], heaviest first, and the kind of thing that was given."""

    indices: Any
    weights: Any


class Client:
    """A client of a running server. Safe across threads, and can be pickled.

    Args:
        url: http://HOST:PORT, https://HOST:PORT or, for a server's --uds socket, unix://PATH.
            Defaults to FFNSERVE_URL, or else http://127.0.0.1:8000.
        api_key: Defaults to FFNSERVE_API_KEY. A pickle holds a key only if it was given here.
        timeout: Seconds for each request.
        retries: How many more times a full, loading or unreachable server is tried.

    Example:
        with Client("http://127.0.0.1:8000") as client:
            y = client.transform("gpt2", x, layer=3)
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, timeout: float = 60, retries: int = 3
    ) -> None:
        url = url or os.environ.get("FFNSERVE_URL") or "http://127.0.0.1:8000"
        self._use(transport_for(url, api_key, timeout), retries, timeout)

    def _use(self, transport: Transport, retries: int, timeout: float | None) -> None:
        """Sends all later calls through `transport`. Nothing else in this class depends on which kind it is."""
        self._transport, self._retries, self._timeout = transport, retries, timeout
        self._known: dict[tuple[str, str | None], Info] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. Leaving a `with` statement does the same."""
        self._transport.close()

    def models(self) -> list[Info]:
        """The description of every served model.

        Example:
            names = [model["name"] for model in client.models()]
        """
        return self._with_retries(self._transport.models)

    def describe(self, model: str, layer: Layer = None) -> Info:
        """The server's current description of a model.

        Args:
            model: The model's name.
            layer: If given, the description's `layers` has only this one.

        Example:
            d_in = client.describe("gpt2", layer=3)["layers"][0]["d_in"]
        """
        return copy.deepcopy(self._describe(model, _name(layer)))

    def transform(
        self,
        model: str,
        x: Any,
        layer: Layer = None,
        part: str = "block",
        *,
        lengths: Any = None,
        edit: Edit = None,
        scale: Edit = None,
        add: Edit = None,
        fingerprint: str | None = None,
    ) -> Any:
        """Runs a layer: [..., tokens, d_in] -> [..., tokens, d_out], or [..., d_out] if the model pools.

        The whole result comes from one version of the model.

        Args:
            model: The model's name.
            x: An array, a tensor, a list or a data frame's column. The result is of the same kind.
            layer: A layer's number or name. A model with one layer needs none.
            part: "block" has the norms and the residual, and "mlp" does not. "up" and "down" are the halves of "mlp":
                to the hidden layer, and from it.
            lengths: How many tokens of each padded sequence are real. The rest come back as zeros.
            edit: Sets hidden neurons, as in {17: 0.0}.
            scale: Multiplies neurons, after `edit`.
            add: Adds to neurons, after `scale`.
            fingerprint: Takes the result from this version of the model, or raises ModelChangedError.

        Example:
            y = client.transform("gpt2", x, layer=3, part="mlp", scale={17: 2.0})
        """
        call = CallOptions(model, _name(layer), part, _pairs(edit), "", _pairs(scale), _pairs(add))
        return self._rows_for(call, pack_any(x, lengths), fingerprint)

    def gradient(
        self,
        model: str,
        x: Any,
        grad_y: Any,
        layer: Layer = None,
        part: str = "block",
        *,
        edit: Edit = None,
        scale: Edit = None,
        add: Edit = None,
        fingerprint: str | None = None,
    ) -> Any:
        """What autograd would give x: [..., tokens, d_in] and [..., tokens, d_out] -> [..., tokens, d_in].

        Args:
            model, x, layer, part, edit, scale, add, fingerprint: As for `transform`.
            grad_y: The gradient of what `transform` gives for these.

        Example:
            grad_x = client.gradient("gpt2", x, grad_y, layer=3, part="mlp")
        """
        call = CallOptions(model, _name(layer), part, _pairs(edit), "", _pairs(scale), _pairs(add), backward=True)
        return self._rows_for(call, pack_any(x), fingerprint, pack_any(grad_y))

    def _rows_for(self, call: CallOptions, x: Packed, fingerprint: str | None, grad_y: Packed | None = None) -> Any:
        def run(info: Info) -> Any:
            pinned, pooled = call._replace(fingerprint=info["fingerprint"]), bool(info.get("pooled"))
            packed, info = _as_sent(x, grad_y, call.part, info)
            if pooled and 0 in packed.lengths:
                message = f'sequence {packed.lengths.index(0)} is empty, and model "{info["name"]}" pools'
                raise InvalidRequestError(message, "wrong_length", 422)
            width, done = info["layers"][-1]["d_out"], 0
            y = np.empty((len(packed.lengths if pooled else packed.rows), width), _wire_type(packed))
            for span, rows, lengths in _split_rows(packed, info, width * y.itemsize):
                out = y[done : (done := done + len(lengths))] if pooled and lengths else y[span]
                self._with_retries(self._transport.transform, pinned, rows, lengths, out)
            return x.restore(y, pooled)

        return self._with_one_version(call.model, call.layer, fingerprint, run)

    def neurons(
        self,
        model: str,
        x: Any,
        layer: Layer = None,
        part: str = "block",
        *,
        top_k: int | None = None,
        neurons: Sequence[int] | None = None,
        grad_y: Any = None,
        edit: Edit = None,
        scale: Edit = None,
        add: Edit = None,
        fingerprint: str | None = None,
    ) -> Neurons:
        """Reads hidden activations: [..., tokens, d_in] -> `indices` and `values`, each [..., tokens, count].

        Args:
            model, x, layer, part, edit, scale, add, fingerprint: As for `transform`.
            top_k: How many of each token's activations to give, by absolute value. Defaults to 10.
            neurons: The neurons to give, in place of `top_k`.
            grad_y: As for `gradient`. With it, each value is an attribution: the activation times its gradient.

        Example:
            indices, values = client.neurons("gpt2", x, layer=3, top_k=5)
        """
        given, gradients, name = pack_any(x), None if grad_y is None else pack_any(grad_y), _name(layer)
        choice = Choice(None if top_k is None else int(top_k), None if neurons is None else list(map(int, neurons)))

        def run(info: Info) -> Neurons:
            call = CallOptions(model, name, part, _pairs(edit), info["fingerprint"], _pairs(scale), _pairs(add))
            packed, info = (given, info) if gradients is None else _as_sent(given, gradients, part, info)
            count = len(neurons) if neurons is not None else min(top_k or 10, info["layers"][0]["d_hidden"] or 1)
            shape = len(packed.rows), max(count, 1)
            indices, values = np.empty(shape, np.int64), np.empty(shape, FLOAT32)
            for span, rows, _ in _split_rows(packed, info, shape[1] * _JSON_PAIR_BYTES):
                self._with_retries(
                    self._transport.neurons,
                    call._replace(backward=bool(gradients)),
                    choice,
                    rows,
                    indices[span],
                    values[span],
                )
            return Neurons(packed.restore(indices), packed.restore(values))

        return self._with_one_version(model, name, fingerprint, run)

    def experts(
        self, model: str, x: Any, layer: Layer = None, part: str = "block", *, fingerprint: str | None = None
    ) -> Experts:
        """Reads a mixture's routing: [..., tokens, d_in] -> `indices` and `weights`, each [..., tokens, top_k].

        Shared experts are not listed.

        Args:
            model, x, layer, part, fingerprint: As for `transform`.

        Example:
            indices, weights = client.experts("granite", x, layer=3)
        """
        packed, name = pack_any(x), _name(layer)

        def run(info: Info) -> Experts:
            call = CallOptions(model, name, part, (), info["fingerprint"])
            shape = len(packed.rows), info["layers"][0].get("top_k") or 1  # The server refuses a dense layer.
            indices, weights = np.empty(shape, np.int64), np.empty(shape, FLOAT32)
            for span, rows, _ in _split_rows(packed, info, shape[1] * _JSON_PAIR_BYTES):
                self._with_retries(self._transport.experts, call, rows, indices[span], weights[span])
            return Experts(packed.restore(indices), packed.restore(weights))

        return self._with_one_version(model, name, fingerprint, run)

    def neuron(self, model: str, index: int, layer: Layer = None) -> Info:
        """What one neuron `reads` and `writes` and, in a model exported with --vocab, the `tokens` that it promotes.

        Args:
            model, layer: As for `transform`.
            index: The neuron's position in the hidden layer.

        Example:
            direction = client.neuron("gpt2", 17, layer=3)["writes"]
        """
        return self._with_retries(self._transport.neuron, model, _name(layer), int(index))

    def _describe(self, model: str, layer: str | None) -> Info:
        self._known[model, layer] = info = self._with_retries(self._transport.describe, model, layer)
        return info

    def _with_retries(self, request: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """No request changes the server's state, so any may be sent again."""
        for attempt in range(self._retries):
            try:
                return request(*arguments, **named)
            except UnavailableError:
                _pause(attempt)
        return request(*arguments, **named)

    def _retry_until_timeout(self, call: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Waits for a server that is restarting, up to the timeout. Failing would lose all of a generation so far."""
        started = monotonic()
        while True:
            try:
                return call(*arguments, **named)
            except UnavailableError:
                if self._timeout is not None and monotonic() - started >= self._timeout:
                    raise
                _pause(0)

    def _with_one_version(self, model: str, layer: str | None, fingerprint: str | None, run: Callable[[Info], T]) -> T:
        """Calls `run` with the model's description, and again with a new one if the model is replaced midway."""
        known = self._known.get((model, layer))
        if known and fingerprint in (None, known["fingerprint"]):
            try:
                return run(known)
            except ModelChangedError:
                pass
            except (InvalidRequestError, NotFoundError):
                if self._describe(model, layer) == known:  # Otherwise the widths or limits that we knew were old.
                    raise
        for attempt in range(0 if fingerprint else self._retries):
            try:
                return run(self._describe(model, layer))
            except ModelChangedError:
                _pause(attempt)  # Workers take up a new version at slightly different times.
        info = self._describe(model, layer)
        if fingerprint not in (None, info["fingerprint"]):
            raise ModelChangedError(f'model "{info["name"]}" has been replaced', "wrong_fingerprint", 409)
        return run(info)


def as_seen_by(part: str, info: Info) -> Info:
    """The description, with the widths that this part takes and gives."""
    if part not in ("up", "down"):
        return info
    side = "d_out" if part == "up" else "d_in"
    return info | {"layers": [layer | {side: layer["d_hidden"] or layer[side]} for layer in info["layers"]]}


def _as_sent(x: Packed, grad_y: Packed | None, part: str, info: Info) -> tuple[Packed, Info]:
    """The rows, each followed by any gradient, and the description with the widths that travel."""
    info = as_seen_by(part, info)
    if grad_y is None:
        return x, info
    d_in, d_out = info["layers"][0]["d_in"], info["layers"][-1]["d_out"]
    if x.lengths != grad_y.lengths or (len(x.rows) and (x.rows.shape[1], grad_y.rows.shape[1]) != (d_in, d_out)):
        raise InvalidRequestError(
            f"x has rows of {list(x.rows.shape)} and grad_y of {list(grad_y.rows.shape)}; "
            f'they must have the same tokens, and model "{info["name"]}" takes width {d_in} and gives {d_out}',
            "wrong_width",
            422,
        )
    dtype = x.rows.dtype if x.rows.dtype == grad_y.rows.dtype else FLOAT32
    rows = np.concatenate([x.rows, grad_y.rows], axis=1, dtype=dtype, casting="unsafe")
    return x._replace(rows=rows), info | {"layers": [info["layers"][0] | {"d_in": d_in + d_out, "d_out": d_in}]}


def _pause(attempt: int) -> None:
    cancellation.sleep(min(0.5 * 2 ** min(attempt, 10), _LONGEST_PAUSE_SECONDS) * random.uniform(1, 1.5))


def _name(layer: Layer) -> str | None:
    return None if layer is None else str(layer)


def _pairs(edit: Edit) -> tuple[tuple[int, float], ...]:
    return tuple((int(index), float(value)) for index, value in edit.items()) if edit else ()


def _wire_type(packed: Packed) -> np.dtype[Any]:
    return packed.rows.dtype if packed.rows.dtype in WIRE_TYPES else FLOAT32


def _split_rows(packed: Packed, info: Info, reply_row_bytes: int) -> Iterator[tuple[slice, Array, list[int] | None]]:
    """Cuts the rows to fit the server's limits. Gives each piece's place, its rows for the wire, and its lengths."""
    dtype, (tokens, width), limits = _wire_type(packed), packed.rows.shape, info["limits"]
    d_in = info["layers"][0]["d_in"]
    if tokens and width != d_in:  # Bytes have no shape, so the server could take them for other rows.
        message = f'embeddings have width {width}; model "{info["name"]}" takes {d_in}'
        raise InvalidRequestError(message, "wrong_width", 422)
    most = min(
        min(_REQUEST_BYTES, limits["max_body_bytes"]) // (d_in * dtype.itemsize),
        min(_REQUEST_BYTES, limits["max_reply_bytes"]) // reply_row_bytes,
        limits["max_pending_bytes"] // 8 // (4 * d_in + reply_row_bytes),
    )
    cut = _cut_between_sequences if info["kind"] == "sequence" else _cut_anywhere
    for span, lengths in cut(packed, most or 1):
        rows = packed.rows[span]
        if rows.dtype != dtype:
            with np.errstate(over="ignore"):  # The server names the value.
                rows = rows.astype(dtype)
        yield span, rows, lengths


def _cut_anywhere(packed: Packed, most: int) -> Iterator[tuple[slice, list[int] | None]]:
    for start in range(0, len(packed.rows), most):
        yield slice(start, start + most), None


def _cut_between_sequences(packed: Packed, most: int) -> Iterator[tuple[slice, list[int] | None]]:
    """A piece has at most `most` rows, unless it is one sequence that is longer."""
    start, stop, group = 0, 0, list[int]()
    for length in filter(None, packed.lengths):
        if group and (stop + length - start > most or len(group) == _REQUEST_SEQUENCES):
            yield slice(start, stop), group
            start, group = stop, []
        stop += length
        group.append(length)
    if group:
        yield slice(start, stop), group
