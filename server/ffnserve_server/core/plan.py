"""A request that has passed every check but those on its rows."""

import threading
from typing import Any, NamedTuple

import numpy as np

from ffnserve_ir.errors import quoted
from ffnserve_ir.folder.manifest import Manifest
from ffnserve_ir.rewrites import Variant

from ..engine import LoadedLayer, Program
from ..errors import RequestError
from .edits import EditTable
from .request import FLOAT32, Lengths, Request

# A neuron that is edited or read costs each token this many 32-bit values: its index and activation, and their copies.
_VALUES_PER_NEURON = 16
_FEW_NEURONS = 128


class BatchKey(NamedTuple):
    """Requests may share a batch if their keys are equal. The program stands for a model's version, layer and part."""

    program: Program
    edits: bool
    reads: bool
    neurons: int  # No request edits and reads more than this, which is rounded up so that like requests share a key.
    dtype: np.dtype[Any] = FLOAT32  # This is the type of the rows.


class Plan:
    """Holds one version of the model and no rows, so it can serve any number of requests that ask the same."""

    __slots__ = (
        *("d_in", "edits", "is_sequence", "key", "manifest", "max_tokens", "model_name", "reading", "result_width"),
        *("d_hidden", "is_pooled", "layer_name", "making_output", "router"),
    )

    def __init__(self, request: Request, manifest: Manifest, program: Program, layer: LoadedLayer | None) -> None:
        """`layer` is None for a whole gMLP stack."""
        self.model_name, self.manifest = request.model, manifest
        self.edits, self.reading = EditTable(request.edits) if any(request.edits) else None, request.reading
        reads_neurons = self.reading is not None and not self.reading.experts
        self.is_sequence, self.is_pooled, self.d_in = program.is_sequence, program.is_pooled, program.d_in
        self.layer_name, self.d_hidden = (layer.spec.name, layer.spec.graph.d_hidden) if layer else ("", 0)
        self.result_width = program.d_out
        if self.reading:
            self.result_width = self.reading.width(self.d_hidden) if reads_neurons else program.d_out // 2
        count = (len(self.edits.neurons) if self.edits else 0) + (self.result_width if reads_neurons else 0)
        neurons = _FEW_NEURONS << (count // _FEW_NEURONS).bit_length() if count else 0
        self.key = BatchKey(program, self.edits is not None, reads_neurons, neurons)
        # This says which experts the program runs. It is None unless it runs some.
        routes = Variant(request.part, gives="experts")
        self.router = layer.programs.get(routes) if layer and (reads_neurons or not self.reading) else None
        self.max_tokens = max(1, program.device.batch_values // max(_VALUES_PER_NEURON * neurons, program.widest))
        self.making_output = threading.Lock()  # The pieces of one job may end on several threads at once.
        named: list[int] = self.edits.neurons.tolist() if self.edits else []
        if self.reading:
            named += self.reading.neurons
        if named and max(named) >= self.d_hidden:
            message = f"there is no neuron {max(named)}; this layer has 0 to {self.d_hidden - 1}"
            raise RequestError("bad_option", message)

    def result_rows(self, tokens: int, lengths: Lengths) -> int:
        if not self.is_pooled:
            return tokens
        return min(tokens, 1) if lengths is None else len(lengths)


def check_fingerprint(request: Request, manifest: Manifest) -> None:
    if request.fingerprint is not None and request.fingerprint != manifest.fingerprint:
        raise RequestError(
            "wrong_fingerprint",
            f"model {quoted(request.model)} has fingerprint {manifest.fingerprint}, "
            f"not {quoted(request.fingerprint)}; it has been replaced",
        )
