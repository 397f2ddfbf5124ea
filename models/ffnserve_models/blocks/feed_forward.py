"""The position-wise feed-forward network, and the norms and residual around it.

Vaswani et al., "Attention Is All You Need": https://arxiv.org/abs/1706.03762
Shazeer, "GLU Variants Improve Transformer": https://arxiv.org/abs/2002.05202
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
}
# Each gated form, and the activation on its gate.
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}
NORMS = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}
PLACEMENTS = ("pre", "post", "sandwich", "out")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose from {', '.join(map(str, choices))}")


class FeedForward(nn.Module):
    """down(act(up(x))) or, with a gated activation, down(act(gate(x)) * up(x)).

        y = FeedForward(512, 2048, "swiglu")(torch.randn(7, 512))

    Args:
        d_model: The width of its input.
        d_ff: The number of its neurons.
        activation: relu, relu2, gelu, gelu_tanh, quick_gelu or silu; or, gated, swiglu, geglu, geglu_tanh or reglu.
        d_out: The width of its output, which is `d_model` by default.
        bias: Whether the projections have biases.
    """

    def __init__(
        self, d_model: int, d_ff: int, activation: str = "relu", d_out: int | None = None, bias: bool = True
    ) -> None:
        super().__init__()
        check_choice("activation", activation, [*ACTIVATIONS, *GATED])
        self.d_model, self.d_ff, self.activation = d_model, d_ff, activation
        self.d_out = d_model if d_out is None else d_out
        self.up_proj = nn.Linear(d_model, d_ff, bias)
        self.gate_proj = nn.Linear(d_model, d_ff, bias) if activation in GATED else None
        self.down_proj = nn.Linear(d_ff, self.d_out, bias)

    def forward(self, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., d_out]"""
        return self._down(self._up(x))

    def _up(self, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., d_ff]"""
        if self.gate_proj is None:
            return ACTIVATIONS[self.activation](self.up_proj(x))
        hidden: Tensor = ACTIVATIONS[GATED[self.activation]](self.gate_proj(x)) * self.up_proj(x)
        return hidden

    def _down(self, hidden: Tensor) -> Tensor:
        """[..., d_ff] -> [..., d_out]"""
        y: Tensor = self.down_proj(hidden)
        return y

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


class Block(nn.Module):
    """An MLP, F, with its norms and residual.

        y = Block(FeedForward(512, 2048, "swiglu"), norm="rms")(torch.randn(7, 512))

    Args:
        mlp: A FeedForward or a MixtureOfExperts.
        norm: "layer", "rms" or None.
        placement: "pre" is x + F(norm(x)), "post" is norm(x + F(x)), "sandwich" is x + norm(F(norm(x))), and "out" is
            x + norm(F(x)).
        eps: The norms' epsilon.
        residual: Whether x is added.
        layer_scale: The first value of a learned factor for each channel, applied just before x is added.
    """

    def __init__(
        self,
        mlp: Any,
        norm: str | None = "layer",
        placement: str = "pre",
        *,
        eps: float = 1e-5,
        residual: bool = True,
        layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        check_choice("norm", norm, [*NORMS, None])
        check_choice("placement", placement, PLACEMENTS)
        if residual and mlp.d_out != mlp.d_model:
            raise ValueError(f"a residual cannot add width {mlp.d_model} to width {mlp.d_out}; pass residual=False")
        self.mlp, self.placement, self.residual = mlp, placement, residual
        self.input_norm = NORMS[norm](mlp.d_model, eps) if norm and placement in ("pre", "sandwich") else None
        self.output_norm = NORMS[norm](mlp.d_out, eps) if norm and placement != "pre" else None
        self.layer_scale = None if layer_scale is None else nn.Parameter(torch.full((mlp.d_out,), float(layer_scale)))

    def forward(self, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., d_out]"""
        return self._after(self.mlp(self._before(x)), x)

    def _before(self, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., d_model]"""
        return x if self.input_norm is None else self.input_norm(x)

    def _after(self, y: Tensor, x: Tensor) -> Tensor:
        """The MLP's output [..., d_out] and the block's input [..., d_model] -> [..., d_out]"""
        if self.output_norm is not None and self.placement != "post":
            y = self.output_norm(y)
        if self.layer_scale is not None:
            y = y * self.layer_scale
        if self.residual:
            y = x + y
        if self.output_norm is not None and self.placement == "post":
            y = self.output_norm(y)
        return y

    def extra_repr(self) -> str:
        return f"placement={self.placement}, residual={self.residual}, scaled={self.layer_scale is not None}"


class ScaledBlock(Block):
    """A block whose whole output is multiplied by `output_scale`, as in Gemma 4."""

    def __init__(self, mlp: Any, *arguments: Any, **named: Any) -> None:
        super().__init__(mlp, *arguments, **named)
        self.output_scale = nn.Parameter(torch.ones(mlp.d_out))

    def _after(self, y: Tensor, x: Tensor) -> Tensor:
        return super()._after(y, x) * self.output_scale
