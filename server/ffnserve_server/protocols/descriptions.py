"""What the server says of its models, whichever transport is asked."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field

from ffnserve_ir.errors import quoted
from ffnserve_ir.folder.manifest import Kind, Manifest, MeasuredError
from ffnserve_ir.rewrites import Part
from ffnserve_ir.weight_formats import Precision, Storage

from ..core.model import Model
from ..core.service import Service
from ..engine import LoadedLayer
from ..errors import RequestError


class Error(BaseModel):
    error: str = Field(description="What is wrong, and what would be right")
    code: str = Field(description="For programs: a code keeps its meaning in every release")


class Limits(BaseModel):
    max_batch_tokens: int
    max_body_bytes: int
    max_json_bytes: int
    max_reply_bytes: int
    max_pending_bytes: int
    timeout: float


class LayerInfo(BaseModel):
    name: str
    d_in: int
    d_out: int
    d_hidden: int | None
    parts: list[Part]
    storage: Storage = Field(description="The format of its matrices on disk, and in memory on the CPU kernels")
    experts: int | None = Field(description="In a mixture, how many routed experts it has")
    top_k: int | None = Field(description="In a mixture, how many of them each token takes")
    d_ff: int | None = Field(description="In a mixture, how many neurons each of them has")
    weight_digests: dict[str, str] | None = Field(description="By these, `offload` tells that a model has its weights")

    @classmethod
    def of(cls, layer: LoadedLayer, manifest: Manifest) -> Self:
        mixture = layer.spec.mixture
        return cls(
            **{name: getattr(layer.spec, name) for name in ("name", "d_in", "d_out", "d_hidden", "parts", "storage")},
            weight_digests=manifest.weight_digests.get(layer.spec.name),
            experts=mixture.experts if mixture else None,
            top_k=mixture.top_k if mixture else None,
            d_ff=mixture.d_ff if mixture else None,
        )


class ModelInfo(BaseModel):
    name: str
    kind: Kind
    pooled: bool = Field(description="Whether it gives one row for each sequence, and not for each token")
    precision: Precision
    device: str = Field(description="The one really in use")
    engine: str = Field(description="What computes it: `kernels`, which are our own for the CPU, or `onnxruntime`")
    tf32: bool
    fingerprint: str
    manifest_digest: str = Field(description="Identifies the very export, where several have one fingerprint")
    source: str
    source_digests: dict[str, str] = Field(description="The SHA-256 of each of the checkpoint's weight files")
    measured_error: MeasuredError
    min_length: int
    max_length: int | None
    directions: list[str] | None = Field(description="A name for each channel, in a hand-wired model")
    hook_point: str | None = Field(description="Where a sparse autoencoder's inputs come from")
    centred_inputs: bool | None = Field(description="Whether its inputs must have each row's mean taken out")
    transcoder: bool | None = Field(description="Whether a sparse coder writes to another place than it reads")
    limits: Limits
    layers: list[LayerInfo]

    @classmethod
    def of(cls, name: str, model: Model, service: Service, layers: Sequence[LoadedLayer] = ()) -> Self:
        limits = {"max_batch_tokens": service.batch_tokens, "max_pending_bytes": service.ledger.limit}
        layers = layers or list(model.layers.values())
        return cls(
            **model.manifest.model_dump(include=set(cls.model_fields) - {"layers"}),
            name=name,
            pooled=layers[-1].spec.graph.is_pooled,
            manifest_digest=model.manifest.digest,
            device=model.device.name,
            engine=model.engine,
            tf32=model.device.tf32,
            limits=Limits(**service.settings.model_dump() | limits),
            layers=[LayerInfo.of(layer, model.manifest) for layer in layers],
        )


class Failure(BaseModel):
    name: str
    error: str


class ModelList(BaseModel):
    models: list[ModelInfo]
    failed: list[Failure] = Field(description="Models, or updates of them, that did not load")
    watching: bool = Field(description="Whether the server follows changes to its repository, as --watch makes it")

    @classmethod
    def of(cls, service: Service) -> Self:
        service.check_ready()
        return cls(
            models=[ModelInfo.of(name, model, service) for name, model in service.repository.models.items()],
            failed=[Failure(name=name, error=reason) for name, reason in service.repository.failures.items()],
            watching=service.settings.watch,
        )


class Token(BaseModel):
    token: str
    id: int
    score: float = Field(
        description="The change in its logit for each unit of activation, before the last norm divides"
    )


class Neuron(BaseModel):
    index: int
    reads: list[float] = Field(description="Its row of the up projection")
    bias: float
    gate_reads: list[float] | None = Field(None, description="In a gated MLP, its row of the gate")
    gate_bias: float | None = None
    writes: list[float] = Field(description="Its column of the down projection")
    tokens: list[Token] | None = Field(None, description="Those that it promotes most, if exported with --vocab")

    @classmethod
    def of(cls, name: str, model: Model, layer: str | None, index: int) -> Self:
        """May read files, so it must not be called on the event loop."""
        loaded = model.hidden_layer(name, layer)
        count = loaded.spec.d_hidden or 0
        if not 0 <= index < count:
            raise RequestError("unknown_neuron", f"there is no neuron {quoted(index)}; this layer has 0 to {count - 1}")
        return cls(**model.inspector.neuron(loaded, index))


class Spatial(BaseModel):
    weights: list[list[float]] = Field(description="[tokens out, tokens in]")
    bias: list[float]
