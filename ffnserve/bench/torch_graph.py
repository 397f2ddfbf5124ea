"""A stored layer as eager PyTorch, node by node. It stands in for a source that is not here."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ffnserve_ir import operations as ops
from ffnserve_ir.folder.manifest import Layer
from ffnserve_ir.graph import Node
from ffnserve_ir.tensors import Tensors
from ffnserve_models.blocks.routing import Router

Step = Callable[..., Any]
_FUNCTIONS: dict[str, Step] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "abs", "sqrt", "sigmoid", "tanh", "erf")},
    **{name: getattr(functional, name) for name in ("relu", "gelu", "silu", "elu", "softplus")},
    "max": torch.maximum,
    "min": torch.minimum,
    "where_above": lambda x, limit, above, otherwise: torch.where(x > limit, above, otherwise),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class _Choices(NamedTuple):
    """A mixture's pairs of a token and an expert, sorted by expert. Its values have a row for each, in this order."""

    tokens: Tensor
    weights: Tensor
    counts: list[int]
    batch: int

    def rows(self, x: Tensor, weigh: bool) -> Tensor:
        return x[self.tokens] * self.weights if weigh else x[self.tokens]

    def combine(self, pairs: Tensor, weigh: bool) -> Tensor:
        y = pairs.new_zeros(self.batch, pairs.shape[1])
        return y.index_add_(0, self.tokens, pairs * self.weights if weigh else pairs)


class TorchGraph:
    """Making one raises ValueError if the graph has an operation with no form here."""

    def __init__(self, folder: Path, layer: Layer, device: str, dtype: torch.dtype) -> None:
        self._graph, self._tensors, self._device, self._dtype = layer.graph, layer.tensors(folder), device, dtype
        self.weight_bytes = 0
        self._steps = [(node.name, self._step(node), node.inputs or (self._graph.input,)) for node in layer.graph.nodes]
        del self._tensors

    def __call__(self, x: Tensor) -> Tensor:
        values = {self._graph.input: x}
        for name, step, inputs in self._steps:
            values[name] = step(*[values[each] for each in inputs])
        return values[self._graph.output]

    def _step(self, node: Node) -> Step:
        width = self._graph.types[node.inputs[0]].width if node.inputs else 1
        match node.op:
            case ops.Constant(value, name, size):
                constant = self._tensor(self._tensors.vector(name, size) if name else value)
                return lambda _: constant
            case ops.Elementwise(function) if function in _FUNCTIONS:
                return _FUNCTIONS[function]
            case ops.Linear() if len(node.inputs) == 1:
                return self._linear(self._tensors, node.op, width)
            case ops.Linear():
                return self._experts(node, node.op, width)
            case ops.Norm(kind, eps, name):
                gain, bias = self._tensor(self._tensors.own.get(f"{name}.weight")), self._bias(name, width)
                if kind == "layer":
                    return lambda x: functional.layer_norm(x, [width], gain, bias, eps)
                norm = partial(functional.rms_norm, normalized_shape=[width], weight=gain, eps=eps)
                return norm if bias is None else lambda x: norm(x) + bias
            case ops.Sum():
                return lambda x: x.sum(-1, keepdim=True)
            case ops.Softmax(log):
                return partial(torch.log_softmax if log else torch.softmax, dim=-1)
            case ops.Slice(start, stop):
                return lambda x: x[..., start:stop]
            case ops.Concat():
                return lambda *inputs: torch.cat(inputs, -1)
            case ops.TopK(keep, groups):
                return partial(_keep_largest, keep, groups)
            case ops.Route(top_k, routing, name):
                router = Router(1, width, top_k, routing, bias=False)
                if name:
                    router.choice_bias = nn.Buffer(self._tensor(self._tensors.vector(name, width)))
                return partial(_route, router)
            case ops.Dispatch(weigh):
                return lambda x, choices: choices.rows(x, weigh)
            case ops.Combine(weigh):
                return lambda pairs, choices: choices.combine(pairs, weigh)
            case ops.Spatial(name, length):
                return partial(_spatial, self._tensor(self._tensors.own[f"{name}.weight"]), self._bias(name, length))
            case ops.Attention(scale, causal):
                return partial(functional.scaled_dot_product_attention, scale=scale, is_causal=causal)
            case ops.Positions(name):
                table = self._tensor(self._tensors.own[name])
                return lambda x: table[: x.shape[1]].expand(len(x), -1, -1)
            case ops.Pool("first" | "last" as kind):
                return lambda x: x[:, :1] if kind == "first" else x[:, -1:]
            case ops.Pool(kind):
                return partial(getattr(torch, "amax" if kind == "max" else kind), dim=1, keepdim=True)
        raise ValueError(f"its {type(node.op).__name__.lower()} operation has no form in PyTorch")

    def _linear(self, tensors: Tensors, op: ops.Linear, inputs: int) -> Step:
        weight, bias = tensors.matrix(op.weight, op.outputs, inputs).values(), tensors.bias(op.weight, op.outputs)
        return partial(functional.linear, weight=self._tensor(weight), bias=self._tensor(bias))

    def _experts(self, node: Node, op: ops.Linear, inputs: int) -> Step:
        stored = map(self._tensors.of_expert, range(self._graph.types[node.name].experts))
        experts = [self._linear(tensors, op, inputs) for tensors in stored if tensors]
        takes_pairs = self._graph.types[node.inputs[0]].pairs

        def step(x: Tensor, choices: _Choices) -> Tensor:
            shares = (x if takes_pairs else choices.rows(x, op.weigh)).split(choices.counts)
            return torch.cat([experts[number](shares[number]) for number, size in enumerate(choices.counts) if size])

        return step

    def _bias(self, name: str | None, width: int) -> Any:
        return self._tensor(self._tensors.bias(name, width))

    def _tensor(self, values: Any) -> Any:
        if values is None:
            return None
        tensor = torch.tensor(np.asarray(values, np.float32), dtype=self._dtype, device=self._device)
        self.weight_bytes += tensor.nbytes
        return tensor


def _route(router: Router, logits: Tensor) -> _Choices:
    experts, weights = router.choose(logits)
    order, counts = experts.flatten().argsort(), experts.flatten().bincount(minlength=logits.shape[1]).tolist()
    return _Choices(order // router.top_k, weights.reshape(-1, 1)[order], counts, len(logits))


def _keep_largest(keep: int, groups: int, x: Tensor) -> Tensor:
    grouped = x.unflatten(-1, (groups, -1))
    kept = grouped.abs().topk(keep).indices
    return torch.zeros_like(grouped).scatter_(-1, kept, grouped.gather(-1, kept)).flatten(-2)


def _spatial(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """[sequences, length, width] -> the same"""
    length = x.shape[1]
    y = weight[:length, :length] @ x
    return y if bias is None else y + bias[:length, None]
