"""Turns a block with a LoRA adapter into its base's graph and tensors, with low-rank operations beside them."""

from torch import Tensor, nn

from ffnserve_ir.low_rank import UpdateNames, with_updates
from ffnserve_ir.matrix import Array
from ffnserve_models import Block, MixtureOfExperts
from ffnserve_models.blocks.matrices import as_array, low_rank_of, take_weight

from ..rounding.codes import lossless, stored
from .blocks import convert_feed_forward, judge_of
from .converter import ConvertedLayer, Options


def convert_adapted(merged: nn.Module, base: nn.Module, options: Options) -> ConvertedLayer:
    """`merged` has the adapter merged in, and is the judge. `base` takes from it whatever has no low-rank form.

    The base is converted as it would be alone, so that its file is the base model's own at every precision.
    """
    assert isinstance(merged, Block)
    assert isinstance(base, Block)
    dense, dense_base = merged.mlp, base.mlp
    if isinstance(merged.mlp, MixtureOfExperts):
        for name in ("router", "experts", "shared_gate"):
            setattr(base.mlp, name, getattr(merged.mlp, name))
        dense, dense_base = merged.mlp.shared, base.mlp.shared
    tensors: dict[str, Array] = {}
    for name, linear in dense.named_children() if dense else ():
        tensors |= _update(UpdateNames.of(name), linear, getattr(dense_base, name))
    originals = base.state_dict()
    for name, vector in merged.state_dict().items():
        if not (name.startswith("mlp.") or vector.equal(originals[name])):
            tensors[name] = as_array(vector.contiguous())
    layer = convert_feed_forward(base, options)
    layer.converter.adapter_tensors = tensors
    return ConvertedLayer(with_updates(layer.graph, tensors), layer.converter, judge_of(merged, merged))


def _update(names: UpdateNames, merged: nn.Linear, base: nn.Linear) -> dict[str, Array]:
    """The tensors that make `base` compute what `merged` does. No precision rounds them."""
    tensors: dict[str, Array] = {}
    bias: Tensor | float = 0.0 if base.bias is None else base.bias
    if low_rank := low_rank_of(merged):
        for name, factor in ((names.a, low_rank.a), (names.b, low_rank.b)):
            tensors |= stored(factor, lossless(factor)[0]).tensors(name)
        if low_rank.scale is not None:
            tensors[names.scale], bias = as_array(low_rank.scale.contiguous()), bias * low_rank.scale
    elif not merged.weight.equal(base.weight):
        take_weight(base, merged)
    if merged.bias is not None and (shift := merged.bias - bias).any():
        tensors[names.shift] = as_array(shift)
    return tensors
