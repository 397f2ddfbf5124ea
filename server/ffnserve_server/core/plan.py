"""A request that has passed every check but those on its rows."""

from typing import Any, NamedTuple

import numpy as np

from ..engine import LoadedLayer, NeuronUse, Program
from ..errors import RequestError, quoted
from ..format.manifest import Manifest, Part
from .edits import EditTable
from .request import FLOAT32, Request

# A batch's tokens times its program's widest tensor stay within this, which is 512 MiB of fp32.
MAX_BATCH_VALUES = 1 << 27


class BatchKey(NamedTuple):
    """Requests may share a batch if their keys are equal. The program stands for a model's version, layer and part."""

    program: Program
    edits: bool
    reads: bool
    dtype: np.dtype[Any] = FLOAT32  # This is the type of the rows.


class Plan:
    """It holds one version of the model and no rows, so it can serve any number of requests that ask the same."""

    __slots__ = (
        *("d_in", "edits", "is_sequence", "key", "manifest", "max_tokens", "model_name", "reading", "result_width"),
        *("layer_name", "reader", "router"),
    )

    def __init__(self, request: Request, manifest: Manifest, program: Program, layer: LoadedLayer | None) -> None:
        """`layer` is None for a whole gMLP stack."""
        self.model_name, self.manifest = request.model, manifest
        self.edits, self.reading = EditTable(request.edits) if any(request.edits) else None, request.reading
        reads_neurons = self.reading is not None and not self.reading.experts
        self.key = BatchKey(program, self.edits is not None, reads_neurons)
        self.is_sequence, self.d_in = program.kind == "sequence", program.d_in
        self.result_width = program.d_out
        if self.reading:
            self.result_width = self.reading.width(program.d_hidden) if reads_neurons else program.d_out // 2
        self.layer_name = layer.spec.name if layer else ""
        part: Part = "block" if request.part == "block" else "mlp"
        # This gives the activations that the edits start from.
        self.reader = layer.neuron_programs[NeuronUse(part, edits=False, reads=True)] if layer and self.edits else None
        # This says which experts the program runs. It is None unless it runs some.
        self.router = layer.routers.get(part) if layer and (reads_neurons or not self.reading) else None
        self.max_tokens = max(1, MAX_BATCH_VALUES // program.widest)
        named: list[int] = self.edits.neurons.tolist() if self.edits else []
        if self.reading:
            named += self.reading.neurons
        if named and max(named) >= program.d_hidden:
            message = f"there is no neuron {max(named)}; this layer has 0 to {program.d_hidden - 1}"
            raise RequestError("bad_option", message)


def check_fingerprint(request: Request, manifest: Manifest) -> None:
    if request.fingerprint is not None and request.fingerprint != manifest.fingerprint:
        raise RequestError(
            "wrong_fingerprint",
            f"model {quoted(request.model)} has fingerprint {manifest.fingerprint}, "
            f"not {quoted(request.fingerprint)}; it has been replaced",
        )
