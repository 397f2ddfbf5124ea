"""A model as the Open Inference Protocol names, describes and runs it, over HTTP and gRPC alike."""

import math
from importlib.metadata import version
from typing import Any, NamedTuple, Self

import numpy as np

from ffnserve_ir.errors import quoted

from ..core.model import Model
from ..core.request import FLOAT32, Result
from ..core.service import Service
from ..core.ticket import Steps, Ticket
from ..engine import Array
from ..errors import RequestError
from .codecs import RAW_TYPES
from .embeddings import Embeddings, Expected
from .open_inference_envelope import Envelope

Fields = dict[str, Any]
TYPES = {"FP32": FLOAT32, "FP16": RAW_TYPES["float16"], "BF16": RAW_TYPES["bfloat16"], "FP64": np.dtype("float64")}
VERSION = "1"
_PLATFORM = "onnxruntime_onnx"
# A name such as smol/layers/3 gives a URL the same shape as on /v1, so one rule in a proxy routes both.
_LAYERS = "/layers/"


class Output(NamedTuple):
    shape: list[int]
    rows: Array  # It is [tokens, d_out], in the type that was sent, with any padding.
    result: Result


class ReplySize(NamedTuple):
    """What an encoding needs beside the output's own bytes."""

    number_bytes: int = 0  # Each number takes this much as text, or 0 if the output is sent as it is.
    other_bytes: int = 0


class NamedModel(NamedTuple):
    """One version of a model, and the layer that its name carries, if any."""

    model_name: str
    layer: str | None
    model: Model

    @classmethod
    def of(cls, model: Model, model_name: str, layer: str | None, model_version: str) -> Self:
        if model_version != VERSION:
            message = f'there is no version {quoted(model_version)}; every model has only version "{VERSION}"'
            raise RequestError("unknown_model", message)
        if layer is not None:
            model.layer(model_name, layer)
        return cls(model_name, layer, model)

    @property
    def name(self) -> str:
        return self.model_name if self.layer is None else f"{self.model_name}{_LAYERS}{self.layer}"

    def metadata(self) -> Fields:
        shape_in, shape_out = self._shapes()
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": _PLATFORM,
            "inputs": [{"name": "embeddings", "datatype": "FP32", "shape": shape_in}],
            "outputs": [{"name": "output", "datatype": "FP32", "shape": shape_out}],
        }

    def config(self) -> Fields:
        """The model's configuration, an extension of Triton's."""
        shape_in, shape_out = self._shapes()
        return {
            "name": self.name,
            "platform": _PLATFORM,
            "max_batch_size": 0,
            "input": [{"name": "embeddings", "data_type": "TYPE_FP32", "dims": shape_in}],
            "output": [{"name": "output", "data_type": "TYPE_FP32", "dims": shape_out}],
        }

    def infer(
        self, service: Service, ticket: Ticket, envelope: Envelope, values: Array, reply: ReplySize
    ) -> Steps[Output]:
        """`values` are the input's numbers, flat."""
        tensor = envelope.inputs[0]
        if math.prod(filter(None, tensor.shape)) >= 1 << 48:
            raise RequestError("wrong_shape", f"shape {tensor.shape} is impossible")
        request = envelope.options().request(self.model_name, self._chosen_layer(envelope))
        plan = self.model.plan(request)
        embeddings = Embeddings.of(values.reshape(tensor.shape), Expected(self.model_name, plan.d_in))
        embeddings.dtype = TYPES[tensor.datatype]

        layout = embeddings.reply(plan, request.lengths)
        numbers = layout.tokens * plan.result_width
        service.check_reply_size(numbers * (reply.number_bytes or embeddings.dtype.itemsize) + reply.other_bytes)
        request.rows, request.lengths = yield from embeddings.unpack(request.lengths, ticket)
        copied_bytes = layout.copied_bytes(plan.result_width)
        ticket.hold(numbers * reply.number_bytes + copied_bytes + 2 * reply.other_bytes)
        if request.timeout:
            ticket.shorten(request.timeout)
        result = yield from service.run(ticket, plan, request.rows, request.lengths)
        rows = yield from ticket.compute(copied_bytes, layout.pack, result.rows)
        return Output([*layout.axes, plan.result_width], rows, result)

    def _chosen_layer(self, envelope: Envelope) -> str | None:
        parameter = envelope.layer()
        if self.layer is not None and parameter not in (None, self.layer):
            message = f"the model's name says layer {self.layer}, and parameter layer says {quoted(parameter)}"
            raise RequestError("bad_option", f"{message}; leave the parameter out")
        return parameter if self.layer is None else self.layer

    def _shapes(self) -> tuple[list[int], list[int]]:
        """Of the input and the output. An axis is -1 if it is free, or differs between layers."""
        manifest = self.model.manifest
        specs = [layer.spec for name, layer in self.model.layers.items() if self.layer in (None, name)]
        tokens = manifest.min_length if manifest.min_length == manifest.max_length else -1
        lead = [-1] if manifest.kind == "position_wise" else [-1, tokens]
        if specs[-1].graph.is_pooled:
            return [*lead, specs[0].d_in], [-1, specs[-1].d_out]
        return [*lead, _common({spec.d_in for spec in specs})], [*lead, _common({spec.d_out for spec in specs})]


def _common(widths: set[int]) -> int:
    return widths.pop() if len(widths) == 1 else -1


def split_name(name: str) -> tuple[str, str | None]:
    """The model's own name, and the layer."""
    model_name, separator, layer = name.partition(_LAYERS)
    return model_name, layer if separator else None


def server_metadata() -> Fields:
    return {
        "name": "ffnserve",
        "version": version("ffnserve"),
        "extensions": ["binary_tensor_data", "model_configuration"],
    }


def repository_index(service: Service, only_ready: bool) -> list[Fields]:
    """The list of models, an extension of Triton's."""
    service.check_ready()
    failures = {} if only_ready else service.repository.failures
    states = {name: {"state": "UNAVAILABLE", "reason": reason} for name, reason in failures.items()}
    states |= {name: {"state": "READY"} for name in service.repository.models}
    return [{"name": name, "version": VERSION, **state} for name, state in states.items()]
