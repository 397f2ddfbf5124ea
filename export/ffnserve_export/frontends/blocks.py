"""Turns our own blocks into graphs, with no tracing.

Only an unaltered module is understood. A projection, a norm or an MLP that has a hook or a subclass of its own is
treated as a user's module, in its place within the block.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from ffnserve_ir import layers
from ffnserve_ir.graph import Hidden
from ffnserve_ir.matrix import Array
from ffnserve_ir.operations import Attention, Linear, Norm, Pool, Route, Slice
from ffnserve_ir.weight_formats import FORMATS, FP32
from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts, SpatialGatingUnit
from ffnserve_models.blocks.feed_forward import GATED, ScaledBlock
from ffnserve_models.blocks.gmlp import GMLPBlock, PooledHead, SpatialMLP, TinyAttention
from ffnserve_models.blocks.matrices import as_array, quantised_form
from ffnserve_models.blocks.mixture import ClampedFeedForward, ExpertsOnDisk
from ffnserve_models.blocks.routing import Router
from ffnserve_models.blocks.sparse import SparseCoder, SparseMLP

from ..errors import ExportError
from ..rounding.codes import lossless, stored
from ..rounding.samples import gain_of, hidden_samples
from .converter import ConvertedLayer, Converter, Judge, Options
from .foreign import add_position_wise
from .probes import in_float32

_METHODS = (
    "__call__",
    "forward",
    "_up",
    "_down",
    "_before",
    "_after",
    "_shared_weight",
    "_matrix",
    "choose",
    "_logits",
    "_normed",
)
_EXACT = ("mlp.router", "mlp.shared_gate", "skip_proj")  # No precision rounds these.
_ALTERED_MIXTURE = "a MixtureOfExperts with a subclass, a hook, an adapter or another kind of expert cannot be exported"


def is_plain(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether it computes just what one of these classes does. A subclass may set itself up differently."""
    # torch has no public way to ask whether a module has hooks.
    if module._forward_hooks or module._forward_pre_hooks or any(name in vars(module) for name in _METHODS):
        return False
    if any(type(weight) is not nn.Parameter for weight in module.parameters(recurse=False)):
        return False
    return any(
        isinstance(module, kind)
        and all(getattr(type(module), key, None) is getattr(kind, key, None) for key in _METHODS)
        for kind in kinds
    )


def is_feed_forward(module: nn.Module) -> bool:
    return is_plain(module, Block, ScaledBlock, SparseCoder, FeedForward, SparseMLP, MixtureOfExperts)


def altered_in(stack: GMLP) -> str | None:
    """The name of a module in it that may mix tokens in a way that we do not know."""
    kinds = GMLP, GMLPBlock, SpatialMLP, SpatialGatingUnit, TinyAttention
    for name, module in stack.named_modules():
        is_structure = (
            name.rpartition(".")[2] in ("", "mlp", "unit", "attention") or name.removeprefix("blocks.").isdigit()
        )
        if is_structure and not is_plain(module, *kinds):
            return name or type(stack).__name__
    return None


def convert_feed_forward(module: nn.Module, options: Options) -> ConvertedLayer:
    source, module = module, in_float32(module)
    mlp = module.mlp if isinstance(module, Block) else module
    if not isinstance(d_model := getattr(mlp, "d_model", None), int):
        raise ExportError(f"the block's MLP is a {type(mlp).__name__}, which has no d_model")
    pieces = _Pieces(Converter(d_model, options))
    x, restore = pieces.norm("input_norm", getattr(module, "input_norm", None), "x"), None
    if isinstance(module, SparseCoder):
        x, restore = layers.coder_normalisation(pieces.converter, x, module.normalisation)
        x = pieces.applied("sub", x, "centre", module.centre)
    inner, hidden = pieces.mlp(mlp, x, gain_of(module))
    y = inner
    if isinstance(module, SparseCoder):
        y = restore(y) if restore and module.undo else y
        y = (
            pieces.converter.apply("add", y, pieces.linear("skip_proj", module.skip_proj, "x"))
            if module.skip_proj
            else y
        )
    elif isinstance(module, Block):
        is_post = module.placement == "post"
        y = pieces.norm("output_norm", None if is_post else module.output_norm, y)
        y = pieces.applied("mul", y, "layer_scale", module.layer_scale)
        y = pieces.converter.apply("add", "x", y) if module.residual else y
        y = pieces.norm("output_norm", module.output_norm if is_post else None, y)
        y = pieces.applied("mul", y, "output_scale", module.output_scale if isinstance(module, ScaledBlock) else None)
    graph = pieces.converter.finish(y, (x, inner), hidden)
    return ConvertedLayer(graph, pieces.converter, judge_of(source, module))


def judge_of(source: nn.Module, module: nn.Module) -> Judge:
    """`module` is the source in float32."""
    judge = Judge({"block": source, "mlp": getattr(source, "mlp", source)})
    mlp = module.mlp if isinstance(module, Block) else module

    def both_inputs(rows: Tensor) -> Tensor:
        return torch.cat([rows, module._before(rows) if isinstance(module, Block) else rows])

    if isinstance(mlp, MixtureOfExperts):
        judge.margin = lambda rows: mlp.router.margin(mlp._logits(both_inputs(rows))).view(2, -1).amin(0)
        judge.experts = lambda rows: set(mlp.router.choose(mlp._logits(both_inputs(rows)))[0].unique().tolist())
    elif isinstance(mlp, SparseMLP) and mlp.jumps:
        judge.margin = lambda rows: mlp.margin(both_inputs(rows)).view(2, -1).amin(0)
    return judge


def convert_gmlp(stack: GMLP, options: Options) -> Iterator[ConvertedLayer]:
    lengths = stack.seq_len if stack.fixed_length else 1, stack.seq_len
    for original in stack.blocks:
        block, pieces = in_float32(original), _Pieces(converter := Converter(stack.d_model, options))
        assert isinstance(block, GMLPBlock)
        mlp, unit, x = block.mlp, block.mlp.unit, pieces.norm("norm", block.norm, "x")
        u = v = converter.apply("gelu", pieces.linear("mlp.up_proj", mlp.up_proj, x))
        if unit.gate == "split":
            u, v = (converter.add(Slice(start, start + unit.d_out), v) for start in (0, unit.d_out))
        v, matrix = pieces.norm("mlp.unit.norm", unit.norm, v), unit._matrix(unit.seq_len)
        converter.note(matrix, unit.bias)
        f = converter.spatial("mlp.unit", v, matrix, unit.bias)
        if head := mlp.attention:
            qkv = pieces.linear("mlp.attention.qkv_proj", head.qkv_proj, x)
            thirds = [converter.add(Slice(n * head.d_head, (n + 1) * head.d_head), qkv) for n in range(3)]
            attended = converter.add(Attention(head.d_head**-0.5, head.causal), *thirds)
            f = converter.apply("add", f, pieces.linear("mlp.attention.out_proj", head.out_proj, attended))
        gated = f if unit.gate == "linear" else converter.apply("add" if unit.gate == "additive" else "mul", u, f)
        y = converter.apply("add", "x", pieces.linear("mlp.down_proj", mlp.down_proj, gated))
        yield ConvertedLayer(converter.finish(y), converter, Judge({"block": original}), lengths)


def convert_head(head: PooledHead, options: Options) -> ConvertedLayer:
    pieces = _Pieces(converter := Converter(head.d_model, options))
    y = converter.add(Pool(head.pooling), pieces.norm("norm", head.norm, "x"))
    y = pieces.linear("head", head.head, y) if head.head else y
    return ConvertedLayer(converter.finish(y), converter, Judge({"block": head}), (head.seq_len, head.seq_len))


class _Pieces:
    """Each method adds a module's nodes and tensors, and gives its result."""

    def __init__(self, converter: Converter) -> None:
        self.converter, self._precision = converter, converter.options.precision

    def linear(self, name: str, module: nn.Module, x: str, samples: Tensor | None = None) -> str:
        if not (isinstance(module, nn.Linear) and is_plain(module, nn.Linear, Router)):
            return add_position_wise(self.converter, module, x)[0]
        converter, rounds = self.converter, name not in _EXACT
        converter.note(*(each for each in (module.weight, module.bias) if each is not None))
        matrix = quantised_form(module) or converter.matrix(module.weight, rounds, samples)
        return converter.linear(name, x, matrix, module.bias, rounds)

    def norm(self, name: str, module: nn.Module | None, x: str) -> str:
        if module is None:
            return x
        kinds = nn.LayerNorm, nn.RMSNorm
        if not (isinstance(module, kinds) and is_plain(module, *kinds) and len(module.normalized_shape) == 1):
            return add_position_wise(self.converter, module, x)[0]
        gain, bias = module.weight, getattr(module, "bias", None)
        self.converter.note(*(each for each in (gain, bias) if each is not None))
        self.converter.store(name, gain, bias)
        eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
        op = Norm("layer" if isinstance(module, nn.LayerNorm) else "rms", eps, None if gain is None else name)
        return self.converter.add(op, x)

    def vector(self, name: str, values: Tensor) -> str:
        self.converter.note(values)
        return self.converter.vector(name, values)

    def applied(self, function: str, x: str, name: str, values: Tensor | None) -> str:
        return x if values is None else self.converter.apply(function, x, self.vector(name, values))

    def mlp(self, mlp: nn.Module, x: str, gain: Tensor | float) -> tuple[str, list[Hidden]]:
        """Its result, and its hidden layer."""
        if isinstance(mlp, MixtureOfExperts):
            return self._mixture(mlp, x, gain)
        if not (isinstance(mlp, FeedForward) and is_plain(mlp, FeedForward, SparseMLP)):
            return add_position_wise(self.converter, mlp, x)
        hidden = layers.neurons(
            self.converter, _activation(mlp), lambda name, x: self.linear(name, getattr(mlp, name), x), x
        )
        if isinstance(mlp, SparseMLP) and mlp.jumps:
            if self._precision is not FP32:
                raise ExportError(
                    f"{self._precision.name} would change which features fire; export top-k and JumpReLU in fp32"
                )
            threshold = None if mlp.threshold is None else self.vector("threshold", mlp.threshold)
            hidden = replace(hidden, value=layers.sparse(self.converter, hidden.value, threshold, mlp.keep, mlp.groups))
        return self.linear("down_proj", mlp.down_proj, hidden.value, self._samples("down_proj", mlp, gain)), [hidden]

    def _samples(self, name: str, mlp: nn.Module, gain: Tensor | float) -> Tensor | None:
        """Inputs for one of an MLP's projections, if its rounding takes any."""
        if name != "down_proj" or not (self._precision.offset and isinstance(mlp, FeedForward)):
            return None
        is_understood = all(isinstance(child, nn.Linear) for child in mlp.children())
        return hidden_samples(mlp, gain) if is_understood and not quantised_form(mlp.down_proj) else None

    def _mixture(self, mlp: MixtureOfExperts, x: str, gain: Tensor | float) -> tuple[str, list[Hidden]]:
        if not _is_plain_mixture(mlp):
            raise ExportError(_ALTERED_MIXTURE)
        converter, router = self.converter, mlp.router

        def project(name: str, *inputs: str) -> str:
            if len(inputs) == 1:
                owner, own_name = mlp if name in _EXACT else mlp.shared, name.removeprefix("mlp.")
                assert owner is not None
                return self.linear(name, getattr(owner, own_name), *inputs, self._samples(own_name, owner, gain))
            is_down = name == "down_proj"
            weigh = router.routing.weigh_inputs and not is_down
            return converter.add(
                Linear(name, mlp.d_model if is_down else mlp.d_ff, converter.precision(), weigh), *inputs
            )

        def norm(place: str, x: str) -> str:
            return self.norm(f"mlp.norms.{place}", getattr(mlp.norms, place, None), x)

        route = Route(router.top_k, router.routing)
        if router.choice_bias is not None:
            route = replace(route, choice_bias="mlp.router.choice_bias")
            self.vector("mlp.router.choice_bias", router.choice_bias)
        converter.experts = self._experts(mlp, gain)
        return layers.mixture(
            converter, x, route, _activation(mlp), project, bool(mlp.shared), bool(mlp.shared_gate), norm
        )

    def _experts(self, mlp: MixtureOfExperts, gain: Tensor | float) -> Iterator[dict[str, Array]]:
        """One kernel runs them all. So they keep a checkpoint's codes only if all have them in the same form."""
        holding, forms = [FORMATS["bf16"], FORMATS["fp16"], FP32], set()
        for expert in mlp.experts:
            tensors, form = dict[str, Array](), []
            for name, linear in expert.named_children():
                assert isinstance(linear, nn.Linear)
                self.converter.note(*linear.parameters())
                if codes := quantised_form(linear):
                    matrix = codes
                elif self._precision is not FP32:
                    matrix = stored(linear.weight, self._precision, self._samples(name, expert, gain))
                else:
                    holding = [row for row in lossless(linear.weight) if row in holding]
                    matrix = stored(linear.weight, holding[0])
                tensors |= matrix.tensors(name) | (
                    {} if linear.bias is None else {f"{name}.bias": as_array(linear.bias)}
                )
                form.append(matrix.format)
            forms.add(tuple(form))
            yield tensors
        kinds = [row for form in forms for row in form if row.is_quantised]
        if self._precision is FP32 or kinds:
            self.converter.formats = holding[:1] if not kinds else kinds if len(forms) == 1 else [FP32]


def _activation(mlp: FeedForward | MixtureOfExperts) -> layers.Activation:
    is_gated = mlp.activation in GATED if isinstance(mlp, MixtureOfExperts) else mlp.gate_proj is not None
    name = GATED[mlp.activation] if is_gated else "relu" if isinstance(mlp, SparseMLP) else mlp.activation
    return layers.Activation(name, is_gated, mlp.clamp if isinstance(mlp, MixtureOfExperts) else None)


def _is_plain_mixture(mlp: MixtureOfExperts) -> bool:
    """Its experts must also still be of the kind that it made, since one graph speaks for them all."""

    def form(expert: nn.Module) -> object:
        shapes = {name: tensor.shape for name, tensor in expert.state_dict().items()}
        return type(expert), shapes, [getattr(expert, name, None) for name in ("activation", "alpha", "limit")]

    def fits(expert: nn.Module, d_ff: int, bias: bool) -> bool:
        with torch.device("meta"):
            return form(expert) == form(mlp._new_expert(d_ff, bias))

    kinds = (
        MixtureOfExperts,
        Router,
        nn.ModuleList,
        FeedForward,
        ClampedFeedForward,
        nn.Linear,
        nn.ModuleDict,
        nn.RMSNorm,
    )
    routed = [] if isinstance(mlp.experts, ExpertsOnDisk) else list(mlp.experts)
    has_bias = bool(routed) and "up_proj.bias" in routed[0].state_dict()
    return (
        all(is_plain(module, *kinds) for module in mlp.modules())
        and len(mlp.experts) == mlp.router.out_features
        and all(fits(expert, mlp.d_ff, has_bias) for expert in routed)
        and (mlp.shared is None or fits(mlp.shared, mlp.shared.d_ff, mlp.shared.up_proj.bias is not None))
    )
