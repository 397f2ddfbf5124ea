"""What a graph computes, in plain NumPy and float64, for one sequence. It shares no code with either backend."""

import numpy as np
import torch
from torch.nn import functional

from ffnserve_ir import operations as ops


def _of_torch(function, **options):
    return lambda x: function(torch.tensor(x), **options).numpy()


FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "erf": _of_torch(torch.erf),
    "sigmoid": _of_torch(torch.sigmoid),
    **{name: _of_torch(getattr(functional, name)) for name in ("relu", "gelu", "silu", "elu")},
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu_tanh": _of_torch(functional.gelu, approximate="tanh"),
    "where_above": lambda x, limit, above, other: np.where(x > limit, above, other),
}


def evaluate(graph, tensors, x):
    tensors, values = {name: array.astype("f8") for name, array in tensors.items()}, {graph.input: x.astype("f8")}
    for name, op, inputs in graph.nodes:
        values[name] = _apply(op, tensors, *(values[each] for each in inputs))
    return values[graph.output]


def _apply(op, tensors, x=None, *others):
    weight, bias = (tensors.get(f"{getattr(op, 'weight', '')}.{kind}") for kind in ("weight", "bias"))
    match op:
        case ops.Constant():
            return tensors[op.tensor] if op.tensor else np.float64(np.float32(op.value))
        case ops.Elementwise():
            return FUNCTIONS[op.function](x, *others)
        case ops.Linear():
            return x @ weight.T + (0 if bias is None else bias)
        case ops.Spatial():
            return weight[: len(x), : len(x)] @ x + (0 if bias is None else bias[: len(x), None])
        case ops.Norm():
            x = x - x.mean(1, keepdims=True) if op.kind == "layer" else x
            x = x / np.sqrt((x * x).mean(1, keepdims=True) + op.eps)
            return x if weight is None else x * weight + (0 if bias is None else bias)
        case ops.Sum():
            return x.sum(1, keepdims=True)
        case ops.Softmax():
            return _of_torch(functional.log_softmax if op.log else functional.softmax, dim=1)(x)
        case ops.Slice():
            return x[:, op.start : op.stop]
        case ops.Concat():
            return np.concatenate([x, *others], 1)
        case ops.TopK():
            groups = x.reshape(len(x), op.groups, -1)
            ranks = np.argsort(np.argsort(-np.abs(groups), kind="stable"))
            return np.where(ranks < op.keep, groups, 0).reshape(x.shape)
        case ops.Attention():
            scores = x @ others[0].T * op.scale
            scores = np.where(np.tri(len(x), dtype=bool) | (not op.causal), scores, -np.inf)
            return _of_torch(functional.softmax, dim=1)(scores) @ others[1]
