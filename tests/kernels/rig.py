"""Puts a PyTorch block straight on the kernels, with no export, in memory that faults if they step outside it."""

import copy
import ctypes
import math
import mmap
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ffnserve_export.frontends.blocks import formula_of
from ffnserve_export.mixtures import described
from ffnserve_export.rounding.codes import packed, rounded
from ffnserve_export.storing import TORCH_TYPES
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import FeedForward, MixtureOfExperts
from ffnserve_server.engine.cpu import Cpu
from ffnserve_server.engine.kernels import program
from ffnserve_server.engine.kernels.codegen import memory
from ffnserve_server.engine.kernels.codegen.target import Target
from ffnserve_server.engine.kernels.feed_forward import FeedForwardKernels
from ffnserve_server.engine.kernels.mixture import MixtureKernels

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


def on_kernels(block, storage="fp32", threads=1):
    """The block's kernels, and a float64 copy of it whose matrices have the values that were stored."""
    exact, mlp, kernels = copy.deepcopy(block).double(), getattr(block, "mlp", block), Cpu(threads).kernels
    spec = SimpleNamespace(d_in=mlp.d_model, d_out=mlp.d_out, d_hidden=mlp.d_ff, formula=formula_of(block))
    if not isinstance(mlp, MixtureOfExperts):
        tensors = {name.removeprefix("mlp."): tensor for name, tensor in _stored(exact, FORMATS[storage]).items()}
        return FeedForwardKernels(kernels, spec, spec.formula, tensors), exact
    experts = [_stored(expert, FORMATS[storage]) for expert in getattr(exact, "mlp", exact)._every_expert()]
    spec.storage, spec.mixture = storage, described(mlp, ["0" * 32 + ".safetensors"] * len(experts))
    state = block.state_dict(prefix="mlp." if block is mlp else "")
    return MixtureKernels(kernels, spec, {name: state[name].numpy() for name in state}, experts.__getitem__), exact


def _stored(exact, weight_format):
    """The module's tensors as a folder holds them. Its matrices are changed to the values that were stored."""
    tensors = {}
    for name, parameter in exact.named_parameters():
        values = parameter.detach().float()
        if values.ndim == 1:
            tensors[name] = values.numpy()
        elif weight_format.is_integer:
            codes, scales, zeros = rounded(values, weight_format)
            stem = name.removesuffix("weight")
            tensors |= {name: packed(codes, weight_format.bits).numpy(), f"{stem}scales": scales.numpy()}
            if zeros is not None:
                tensors[f"{stem}zeros"] = packed(zeros, weight_format.bits).numpy()
            centred = codes.double() - (weight_format.zero if zeros is None else zeros[..., None].double())
            parameter.data = (centred * scales[..., None]).flatten(1)[:, : values.shape[1]]
        else:
            parameter.data = values.to(TORCH_TYPES[weight_format.name]).double()
            tensors[name] = parameter.data.float().numpy().astype(weight_format.dtype)
    return tensors


def run(layer, x, part="block", **extras):
    rows = memory.allocate(x.shape, np.float32)
    rows[:] = x
    return layer.program(part, edits="places" in extras, reads="chosen" in extras).run(rows, **extras)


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
