"""The ways in which a client's calls reach a service.

`Client` packs inputs, cuts them to the server's limits, retries, and keeps to one version of a model. A transport
makes one request, once, and raises an FfnserveError unless it has the whole answer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..packing import Array

Info = dict[str, Any]
Pairs = tuple[tuple[int, float], ...]


class CallOptions(NamedTuple):
    """What every piece of one call asks."""

    model: str
    layer: str | None
    part: str
    edit: Pairs
    fingerprint: str
    scale: Pairs = ()
    add: Pairs = ()
    backward: bool = False  # Each row is then an input followed by the gradient of its output.

    def edits(self) -> dict[str, Pairs]:
        """The edits that are given, by the names of their options."""
        return {name: pairs for name in ("edit", "scale", "add") if (pairs := getattr(self, name))}


class Choice(NamedTuple):
    """Which activations to read. The server has a default, and refuses both at once."""

    top_k: int | None
    neurons: Sequence[int] | None


class Transport(Protocol):
    """Carries a client's requests. Safe across threads and forks, and can be pickled.

    `rows` is [tokens, d_in] in one of WIRE_TYPES. `lengths` are its sequences, or None for a position-wise model.
    """

    def models(self) -> list[Info]: ...

    def describe(self, model: str, layer: str | None) -> Info: ...

    def neuron(self, model: str, layer: str | None, index: int) -> Info: ...

    def transform(self, call: CallOptions, rows: Array, lengths: Sequence[int] | None, out: Array) -> None:
        """Fills `out`, which is [tokens or pooled sequences, d_out], contiguous, and of the rows' type."""

    def neurons(self, call: CallOptions, choice: Choice, rows: Array, indices: Array, values: Array) -> None:
        """Fills `indices` and `values`, which are each [tokens, count]."""

    def experts(self, call: CallOptions, rows: Array, indices: Array, weights: Array) -> None:
        """Fills `indices` and `weights`, which are each [tokens, top_k]."""

    def close(self) -> None:
        """Frees what it holds while idle. It may still be used afterwards."""
