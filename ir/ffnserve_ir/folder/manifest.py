"""The model folder's format. Every released version of it must keep opening: see docs/format.md."""

import hashlib
import json
import stat
from collections.abc import Callable, Container, Sequence
from dataclasses import asdict
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from ..errors import LoadError
from ..graph import Graph, Hidden, Mixture, Node
from ..operations import OPERATIONS, Edit, Opaque, Operation, Positions, Read, Spatial
from ..rewrites import Part
from ..tensors import Tensors
from ..weight_formats import Precision, Storage
from .files import File, read_checked, read_tensors
from .migration import migrated

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 64 << 20

Kind = Literal["position_wise", "sequence"]
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class _StoredGraph(BaseModel, extra="forbid"):
    d_in: PositiveInt
    nodes: list[dict[str, Any]]  # Each has `name`, `op` and `inputs`, and then its operation's settings.
    output: str
    mlp: tuple[str, str] | None
    hidden: tuple[Hidden, ...]


def _read_graph(fields: Any) -> Graph:
    if isinstance(fields, Graph):
        return fields
    stored, nodes = _StoredGraph.model_validate(fields), []
    for node in map(dict, stored.nodes):
        head = [node.pop(key, None) for key in ("name", "op", "inputs")]
        name, kind, inputs = _adapter(tuple[str, str, tuple[str, ...]]).validate_python(head)
        if OPERATIONS.get(kind) in (None, Edit, Read):  # Only a request brings those two.
            raise ValueError(f"it has the unknown operation {kind}")
        nodes.append(Node(name, _adapter(OPERATIONS[kind]).validate_python(node), inputs))
    return Graph(stored.d_in, tuple(nodes), stored.output, stored.mlp, stored.hidden)


def _write_graph(graph: Graph) -> _StoredGraph:
    nodes = [{"name": name, **settings_of(op), "inputs": inputs} for name, op, inputs in graph.nodes]
    return _StoredGraph(d_in=graph.d_in, nodes=nodes, output=graph.output, mlp=graph.mlp, hidden=graph.hidden)


def settings_of(op: Operation) -> dict[str, Any]:
    """Those at their defaults are left out, so that a new setting changes no old model's fingerprint."""
    changed = {key: value for key, value in asdict(op).items() if value != getattr(type(op), key, ...)}
    return {"op": type(op).__name__.lower(), **changed}


class Reference(BaseModel):
    """An input, and the last rows of the source's answers to it."""

    input: File
    outputs: dict[Part, File]
    # In an ill-conditioned layer, the answers are float64's, and this is how far from them PyTorch's own fp32 is.
    fp32_error: float = Field(0, ge=0, lt=1)


class Readout(BaseModel):
    """The norms between a layer's MLP and the model's output matrix."""

    gains: File  # [norms, d_out]
    centred: bool


class Layer(BaseModel):
    name: str = Field(pattern=r"^([a-z]+\.)?[0-9]+$")
    graph: Annotated[Graph, PlainValidator(_read_graph), PlainSerializer(_write_graph)]
    weights: list[File]  # A tensor in a later file replaces one of the same name.
    experts: list[File] = []  # Each routed expert's tensors are in a file of their own.
    storage: Storage  # This is the widest format of its matrices or, in a mixture, of its experts'.
    onnx: File | None = None  # This is the whole layer as a standard ONNX model, for other programs.
    reference: Reference
    readout: Readout | None = None
    promotes: File | None = None  # In format 1, this has [d_hidden, count] pairs of a token's id and its score.

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if set(self.reference.outputs) != set(self.parts):
            raise ValueError("its stored answers are not those of its parts")
        if self.graph.hidden and not self.graph.mlp:
            raise ValueError("it has a hidden layer, but no part mlp")
        if len(self.experts) != max(each.experts for each in self.graph.types.values()):
            raise ValueError("it does not have a file for each of its experts")
        _adapter(list[File]).validate_python(self._models())
        return self

    @property
    def d_in(self) -> int:
        return self.graph.d_in

    @property
    def d_out(self) -> int:
        return self.graph.d_out

    @property
    def d_hidden(self) -> int | None:
        return self.graph.d_hidden or None

    @property
    def mixture(self) -> Mixture | None:
        return self.graph.mixture

    @property
    def parts(self) -> list[Part]:
        return ["block", "mlp"] if self.graph.mlp else ["block"]

    def tensors(self, folder: Path, experts: Container[int] | None = None) -> Tensors:
        """With `experts`, the others are left out."""
        files = {name: read_tensors(folder, name) for name in self.weights}
        own_files = {key: name for name in self.weights for key in files[name]}
        own = {key: files[name][key] for key, name in own_files.items()}

        def expert(number: int) -> dict[str, Any] | None:
            return read_tensors(folder, self.experts[number]) if experts is None or number in experts else None

        expert_files = tuple(self.experts) if experts is None else ()
        return Tensors(own, expert, self.storage, partial(read_checked, folder), own_files, expert_files)

    def files(self) -> set[str]:
        names = [*self.weights, *self.experts, *self._models(), self.reference.input, *self.reference.outputs.values()]
        return set(filter(None, [*names, self.onnx, self.promotes, self.readout.gains if self.readout else None]))

    def _models(self) -> list[str]:
        opaque = [node.op for node in self.graph.nodes if isinstance(node.op, Opaque)]
        return [name for op in opaque for name in (op.file, op.cpu_file) if name is not None]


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

    @property
    def pooled(self) -> bool:
        return self.layers[-1].graph.is_pooled

    @cached_property
    def takes_padding(self) -> bool:
        """Whether sequences of different lengths may share a batch."""
        nodes = [node for layer in self.layers for node in layer.graph.nodes]
        return not any(isinstance(node.op, Opaque) and node.op.equal_lengths for node in nodes)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({layer.name for layer in self.layers}) < len(self.layers):
            raise ValueError("two layers have the same name")
        if self.directions is not None and any(layer.d_in != len(self.directions) for layer in self.layers):
            raise ValueError("it does not have one direction for each channel")
        ops = [node.op for layer in self.layers for node in layer.graph.nodes]
        if self.kind == "position_wise" and any(op.mixes_tokens for op in ops):
            raise ValueError("a position-wise model has an operation that mixes tokens")
        if any(isinstance(op, Spatial | Positions) and op.length < (self.max_length or 0) for op in ops):
            raise ValueError("its spatial weights are for fewer tokens than its max_length")
        if any(layer.graph.is_pooled for layer in self.layers[:-1]):
            raise ValueError("a layer follows one that pools")
        if self.kind == "sequence":
            if self.max_length is None or self.min_length > self.max_length:
                raise ValueError("a sequence model needs a max_length of at least its min_length")
            if any(layer.graph.mlp for layer in self.layers):
                raise ValueError("the layers of a sequence model have no part mlp")
        return self

    def files(self, layers: Sequence[Layer] = ()) -> set[str]:
        """Those of the whole model, or those that `layers` need."""
        return set(filter(None, [self.vocabulary, self.unembedding])).union(
            *(layer.files() for layer in layers or self.layers)
        )

    def to_json(self) -> str:
        fields = self.model_dump(mode="json")
        return json.dumps(fields | {"checksum": checksum(fields)}, indent=1, ensure_ascii=False)


def checksum(fields: dict[str, Any]) -> str:
    """Covers every other field. Stored answers cannot show all damage: a few rows take only a few of the experts."""
    content = {key: value for key, value in fields.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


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
            if fields["format_version"] < FORMAT_VERSION:
                fields = migrated(folder, fields)
            elif fields.get("checksum") != checksum(fields):
                raise ValueError("it does not match its checksum; copy or export the model again")
            manifest = Manifest.model_validate(fields)
            manifest._digest = hashlib.sha256(content).hexdigest()[:32]
            return manifest
    except ValidationError as error:
        first = error.errors()[0]
        place = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
        raise LoadError(f"{MANIFEST} is not valid{place}: {first['msg']}") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LoadError(f"{MANIFEST} cannot be read: {type(error).__name__}: {error}") from error
    raise LoadError(
        f"it has format version {fields['format_version']}, and this release reads up to {FORMAT_VERSION}; "
        "upgrade ffnserve"
    )
