"""Puts a PyTorch block straight on the kernels, with no export, in memory that faults if they step outside it."""

import copy
import ctypes
import math
import mmap
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from ffnserve_export.frontends.blocks import convert_feed_forward
from ffnserve_export.frontends.converter import Options
from ffnserve_export.rounding.codes import stored
from ffnserve_ir.gradients import gradient
from ffnserve_ir.rewrites import Variant, variants
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import FeedForward
from ffnserve_server.engine.cpu import Cpu
from ffnserve_server.engine.kernels import program
from ffnserve_server.engine.kernels.codegen import memory
from ffnserve_server.engine.kernels.codegen.target import Target

HOST = Target.host()
NEON = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
TARGETS = {"host": HOST, "plain": Target(HOST.triple, "x86-64" if HOST.is_x86 else "generic", frozenset())}
if {"avx2", "fma", "f16c"} <= HOST.features:
    TARGETS["avx2"] = Target(HOST.triple, "x86-64", frozenset({"avx2", "fma", "f16c"}))
_NO_ACCESS = 0


def guarded(shape, dtype, side):
    """Zeros whose first or last byte, as `side` says, touches a page that may be neither read nor written."""
    count, page = math.prod(shape), mmap.PAGESIZE
    size = count * np.dtype(dtype).itemsize
    room = -(-size // page) * page
    pages = mmap.mmap(-1, room + 2 * page)
    array = np.frombuffer(pages, dtype, count, page + (room - size if side == "last" else 0))
    start = np.frombuffer(pages, np.uint8).ctypes.data
    for guard in (start, start + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), _NO_ACCESS) == 0
    return array.reshape(shape)


@contextmanager
def rigged(target=HOST, side="last"):
    """Every array that kernels touch is guarded, and even the smallest batch is shared among all the threads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "host", lambda: target)
        patch.setattr(memory, "allocate", lambda shape, dtype: guarded(shape, dtype, side))
        patch.setattr(memory, "output", lambda shape: guarded(shape, np.float32, side))
        patch.setattr(program, "_PRODUCTS_PER_THREAD", 1)
        yield


class Compiled(NamedTuple):
    programs: dict
    matrices: dict
    backward: object  # It compiles the whole layer's gradient.


def compiled(graph, tensors, threads=1, engine="auto", is_sequence=False):
    graphs = variants(graph)
    backend = Cpu(threads, engine).backend_for(graph, is_only_layer=False)
    assert (backend.name == "kernels") == (engine == "auto")
    programs, matrices, extend = backend.compile(list(graphs.values()), tensors, is_sequence)
    extend = extend or (lambda later: backend.compile([later], tensors, False).programs[0])
    by_variant = dict(zip(graphs, programs, strict=True))
    unbiased = tensors.unbiased_in_experts() if graph.mixture else ()
    return Compiled(by_variant, matrices, lambda: extend(gradient(graph, unbiased)))


@torch.no_grad()
def on_kernels(block, storage="fp32", threads=1, engine="auto"):
    """The block's programs, and a float64 copy of it whose matrices have the values that were stored."""
    layer, exact = convert_feed_forward(block, Options(identifies=False)), copy.deepcopy(block).double()

    def in_storage(tensors):
        for key, array in dict(tensors).items():
            if array.ndim == 2 and not key.startswith("mlp."):
                matrix = stored(torch.tensor(tensors.pop(key).astype("f4")), FORMATS[storage])
                tensors |= matrix.tensors(key.removesuffix(".weight"))
        return tensors

    for name, parameter in exact.named_parameters():
        if parameter.ndim == 2 and "router" not in name and "shared_gate" not in name:
            parameter.data = torch.tensor(stored(parameter.float(), FORMATS[storage]).values()).double()
    experts = list(map(in_storage, layer.converter.experts))
    return compiled(
        layer.graph, Tensors(in_storage(layer.converter.tensors), experts.__getitem__, storage), threads, engine
    ), exact


def setting(places, values):
    """The edits that set these neurons."""
    return {"places": np.array(places), "changes": np.stack([np.zeros(len(values)), values], 1).astype("f4")}


def run(layer, x, part="block", **extras):
    rows = memory.allocate(x.shape, np.float32)
    rows[:] = x
    return layer.programs[Variant(part, "places" in extras, "neurons" if "chosen" in extras else "output")].run(
        rows, **extras
    )


def run_backward(layer, x, grad_y):
    rows = memory.allocate((len(x), x.shape[1] + grad_y.shape[1]), np.float32)
    return layer.backward().run(np.concatenate([x, grad_y], axis=1, out=rows))


def hidden_layer(layer, x, d_hidden, part="block", **extras):
    return run(layer, x, part, chosen=np.tile(np.arange(d_hidden), (len(x), 1)), **extras)[..., 1]


@torch.no_grad()
def in_float64(function, x):
    return function(torch.tensor(x).double()).numpy()


def passing_through(activation):
    """A block whose one neuron is the activation of its one input."""
    mlp = FeedForward(1, 1, activation, bias=False)
    for parameter in mlp.parameters():
        nn.init.ones_(parameter)
    return mlp
