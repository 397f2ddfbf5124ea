"""The model folder's format. Every released version of it must keep opening: see docs/format.md."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, model_validator

from ..errors import LoadError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FILE_PATTERN = r"^[0-9a-f]{32}\.(onnx|safetensors|npy|json)$"
# Graph nodes whose names start so only work out shapes, and may stay on the CPU.
SHAPE_NODE = "shape/"
# An int8 weight is (byte - INT8_ZERO) times a scale, which INT8_BLOCK neighbours in a row share.
INT8_BLOCK, INT8_ZERO = 32, 128

File = Annotated[str, Field(pattern=FILE_PATTERN)]
Kind = Literal["position_wise", "sequence"]
Part = Literal["block", "mlp"]
Precision = Literal["fp32", "fp16", "bf16", "int8"]


class Stage(BaseModel):
    """A graph from `x` to `y`. It may also take `skip`, the layer's own input, and `mask`, true for real tokens."""

    graph: File
    weights: File | None = None


class Reference(BaseModel):
    """An input, and the last rows of what PyTorch made of it in fp32."""

    input: File
    outputs: dict[Part, File]


class Layer(BaseModel):
    name: str = Field(pattern=r"^([a-z]+\.)?[0-9]+$")
    d_in: PositiveInt
    d_out: PositiveInt
    d_hidden: PositiveInt | None
    stages: dict[str, Stage]
    parts: dict[Part, list[str]]
    reference: Reference
    promotes: File | None = None  # [d_hidden, count] pairs of a token's id and its score

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for part, stages in self.parts.items():
            if not stages or not set(stages) <= set(self.stages) or part not in self.reference.outputs:
                raise ValueError(f"part {part} lacks a stage or its reference")
            if self.d_hidden and not ("up" in stages and {"edit", "read"} <= set(self.stages)):
                raise ValueError(f"part {part} lacks a stage of its hidden layer")
        return self

    def files(self) -> set[str]:
        names = [name for stage in self.stages.values() for name in (stage.graph, stage.weights)]
        return set(filter(None, [*names, self.promotes, self.reference.input, *self.reference.outputs.values()]))


class MeasuredError(BaseModel):
    """Relative error of a row against PyTorch in fp32, on random inputs."""

    max: float
    median: float
    verified_on: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    kind: Kind
    precision: Precision
    fingerprint: str = Field(pattern=r"^[0-9a-f]{32}$")
    source: str
    source_digests: dict[str, str] = {}
    source_layers: PositiveInt
    min_length: PositiveInt = 1
    max_length: PositiveInt | None = None
    measured_error: MeasuredError
    vocabulary: File | None = None
    directions: list[str] | None = None
    hook_point: str | None = None
    centred_inputs: bool | None = None
    layers: list[Layer] = Field(min_length=1)

    def files(self, layers: Sequence[Layer] = ()) -> set[str]:
        """Those of the whole model, or those that `layers` need."""
        return set(filter(None, [self.vocabulary])).union(*(layer.files() for layer in layers or self.layers))


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields["format_version"] <= FORMAT_VERSION:
            return Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise LoadError(f"{MANIFEST} is not valid at {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise LoadError(f"{MANIFEST} cannot be read: {type(error).__name__}: {error}") from error
    raise LoadError(
        f"it has format version {fields['format_version']}, and this release reads up to {FORMAT_VERSION}; "
        "upgrade ffnserve"
    )


def content_name(path: Path) -> str:
    """The name that this file has in a model folder."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32] + path.suffix
