"""The model folder's format. Every released version of it must keep opening: see docs/format.md."""

import hashlib
import json
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, PositiveInt, PrivateAttr, ValidationError, model_validator

from ..errors import LoadError
from ..formula import Formula
from ..matrix import Array
from ..mixture import Mixture, in_storage
from ..weight_formats import FORMATS, Precision, Storage
from .files import File, read_tensors

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 64 << 20
# Graph nodes whose names start so only work out shapes, and may stay on the CPU.
SHAPE_NODE = "shape/"

Kind = Literal["position_wise", "sequence"]
Part = Literal["block", "mlp"]


class Stage(BaseModel):
    """A graph from `x` to `y`. It may also take `skip`, the layer's own input, and `mask`, true for real tokens."""

    graph: File
    weights: File | None = None
    cpu_graph: File | None = None  # The CPU provider cannot compute in bf16, so it runs this in place of such a graph.

    def graph_for(self, device: str) -> str:
        return (self.cpu_graph if device == "cpu" else None) or self.graph


class Reference(BaseModel):
    """An input, and the last rows of what PyTorch made of it in fp32."""

    input: File
    outputs: dict[Part, File]


class Readout(BaseModel):
    """The norms between a layer's MLP and the model's output matrix."""

    gains: File  # [norms, d_out]
    centred: bool


class Layer(BaseModel):
    name: str = Field(pattern=r"^([a-z]+\.)?[0-9]+$")
    d_in: PositiveInt
    d_out: PositiveInt
    d_hidden: PositiveInt | None
    stages: dict[str, Stage]
    parts: dict[Part, list[str]]
    reference: Reference
    promotes: File | None = None  # In format 1, this has [d_hidden, count] pairs of a token's id and its score.
    readout: Readout | None = None
    formula: Formula | None = None  # Only our own layers have one.
    storage: Storage | None = None  # This is the widest format of its matrices. In format 1 it is the precision.
    mixture: Mixture | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if "block" not in self.parts:
            raise ValueError("it has no part block")
        if self.d_hidden and "mlp" not in self.parts:
            raise ValueError("it has a hidden layer, but no part mlp")
        if self.formula and not self.d_hidden:
            raise ValueError("it has a formula, but no hidden layer")
        if self.mixture:
            if not (self.formula and self.storage and {"route", "spread", "choices"} <= set(self.stages)):
                raise ValueError("a mixture needs a formula, a storage, and the stages route, spread and choices")
            if not (self.mixture.quantised or self.storage in FORMATS):
                raise ValueError(f"only a quantised mixture is stored in {self.storage}")
            if (self.d_out, self.d_hidden) != (self.d_in, self.mixture.d_hidden):
                raise ValueError("its widths are not those of its mixture")
        for part, stages in self.parts.items():
            if not stages or not set(stages) <= set(self.stages) or part not in self.reference.outputs:
                raise ValueError(f"part {part} lacks a stage or its reference")
            if self.d_hidden and not ("up" in stages and {"edit", "read"} <= set(self.stages)):
                raise ValueError(f"part {part} lacks a stage of its hidden layer")
        return self

    def files(self) -> set[str]:
        names = [name for stage in self.stages.values() for name in (stage.graph, stage.cpu_graph, stage.weights)]
        names += self.mixture.files() if self.mixture else []
        names += [self.readout.gains] if self.readout else []
        return set(filter(None, [*names, self.promotes, self.reference.input, *self.reference.outputs.values()]))


class MeasuredError(BaseModel):
    """Relative error of a row against the source in fp32, on random inputs."""

    max: float
    median: float
    verified_on: str
    against: str = "PyTorch"  # This is what gave the stored answers.


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    kind: Kind
    precision: Precision
    fingerprint: str = Field(pattern=r"^[0-9a-f]{32}$")
    source: str
    source_digests: dict[str, str] = {}
    weight_digests: dict[str, dict[str, str]] = {}  # By layer, and then by the 16-bit type that they were rounded to.
    source_layers: PositiveInt
    min_length: PositiveInt = 1
    max_length: PositiveInt | None = None
    measured_error: MeasuredError
    vocabulary: File | None = None
    unembedding: File | None = None  # Its tensor `weight` has a row for each token.
    directions: list[str] | None = None
    hook_point: str | None = None
    centred_inputs: bool | None = None
    transcoder: bool | None = None
    layers: list[Layer] = Field(min_length=1)
    _digest: str = PrivateAttr("")

    @property
    def digest(self) -> str:
        """Identifies the folder that this was read from. Exports of different layers share a fingerprint, not this."""
        return self._digest

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({layer.name for layer in self.layers}) < len(self.layers):
            raise ValueError("two layers have the same name")
        if self.directions is not None and any(layer.d_in != len(self.directions) for layer in self.layers):
            raise ValueError("it does not have one direction for each channel")
        if self.kind == "sequence":
            if self.max_length is None or self.min_length > self.max_length:
                raise ValueError("a sequence model needs a max_length of at least its min_length")
            if any(layer.d_hidden for layer in self.layers):
                raise ValueError("the layers of a sequence model have no single hidden layer")
        return self

    def files(self, layers: Sequence[Layer] = ()) -> set[str]:
        """Those of the whole model, or those that `layers` need."""
        return set(filter(None, [self.vocabulary, self.unembedding])).union(
            *(layer.files() for layer in layers or self.layers)
        )


def read_expert(folder: Path, layer: Layer, expert: int) -> dict[str, Array]:
    """One expert's tensors. The shared experts count as one more."""
    assert layer.mixture is not None
    tensors = read_tensors(folder, layer.mixture.files()[expert])
    return tensors if layer.mixture.quantised else in_storage(tensors, FORMATS[layer.storage or "fp32"])


def read_manifest(folder: Path) -> Manifest:
    try:
        status = (folder / MANIFEST).stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_MANIFEST_BYTES:  # A pipe would never end.
            raise ValueError(f"it is not a regular file of at most {_MAX_MANIFEST_BYTES} bytes")
        content = (folder / MANIFEST).read_bytes()
        fields = json.loads(content)
        # Python reads NaN and half of a surrogate pair, but no listing could hold them.
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
        if fields["format_version"] <= FORMAT_VERSION:
            manifest = Manifest.model_validate(fields)
            manifest._digest = hashlib.sha256(content).hexdigest()[:32]
            return manifest
    except ValidationError as error:
        first = error.errors()[0]
        place = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
        raise LoadError(f"{MANIFEST} is not valid{place}: {first['msg']}") from error
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise LoadError(f"{MANIFEST} cannot be read: {type(error).__name__}: {error}") from error
    raise LoadError(
        f"it has format version {fields['format_version']}, and this release reads up to {FORMAT_VERSION}; "
        "upgrade ffnserve"
    )
