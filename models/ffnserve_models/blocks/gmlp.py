"""gMLP, and aMLP, which adds one tiny attention head to it.

Liu et al., "Pay Attention to MLPs": https://arxiv.org/abs/2105.08050
A `mask` is [..., tokens], and true for real tokens. Padding never reaches them.
"""

from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from .feed_forward import check_choice

GATES = ("split", "linear", "additive", "multiplicative")

_VISION = {"seq_len": 196, "depth": 30, "fixed_length": True}
_LANGUAGE = {"d_model": 512, "d_ff": 3072, "seq_len": 512, "toeplitz": True}
PRESETS: dict[str, dict[str, Any]] = {
    "gmlp-ti": {"d_model": 128, "d_ff": 768, **_VISION},
    "gmlp-s": {"d_model": 256, "d_ff": 1536, **_VISION},
    "gmlp-b": {"d_model": 512, "d_ff": 3072, **_VISION},
    "gmlp-base": {"depth": 48, **_LANGUAGE},
    "amlp-base": {"depth": 36, "attention_dim": 64, **_LANGUAGE},
}


class SpatialGatingUnit(nn.Module):
    """gMLP's gate, built on f(Z) = W LN(Z) + b, where W mixes tokens.

        y = SpatialGatingUnit(d_ff=64, seq_len=16)(torch.randn(2, 16, 64))  # [2, 16, 32]

    Args:
        d_ff: The width of Z.
        seq_len: The most tokens that it takes. Fewer use the top-left corner of W.
        gate: "split" is Z1 * f(Z2), for the halves of Z. "linear" is f(Z), "additive" is Z + f(Z), and
            "multiplicative" is Z * f(Z).
        causal: Whether a token sees only itself and those before it.
        toeplitz: Whether a weight depends only on the distance between two tokens.
    """

    def __init__(
        self, d_ff: int, seq_len: int, gate: str = "split", causal: bool = False, toeplitz: bool = False
    ) -> None:
        super().__init__()
        check_choice("gate", gate, GATES)
        if gate == "split" and d_ff % 2:
            raise ValueError(f"d_ff is {d_ff}; the split gate needs an even width")
        self.seq_len, self.gate, self.causal, self.toeplitz = seq_len, gate, causal, toeplitz
        self.d_out = d_ff // 2 if gate == "split" else d_ff
        self.norm = nn.LayerNorm(self.d_out)
        # From W near 0 and b = 1, a block starts as a plain FFN, which keeps early training stable.
        shape = (2 * seq_len - 1,) if toeplitz else (seq_len, seq_len)
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-1e-3 / seq_len, 1e-3 / seq_len))
        self.bias = nn.Parameter(torch.ones(seq_len))

    def forward(self, z: Tensor, mask: Tensor | None = None, attended: Tensor | None = None) -> Tensor:
        """[..., tokens, d_ff] -> [..., tokens, d_out]. `attended` is added to f."""
        u, v = (z[..., : self.d_out], z[..., self.d_out :]) if self.gate == "split" else (z, z)
        v, tokens = self.norm(v), z.shape[-2]
        if mask is not None:
            v = v.where(mask[..., None], 0)
        f: Tensor = self._matrix(tokens) @ v + self.bias[:tokens, None]
        if attended is not None:
            f = f + attended
        return f if self.gate == "linear" else u + f if self.gate == "additive" else u * f

    def _matrix(self, tokens: int) -> Tensor:
        """The top-left corner of W, [tokens out, tokens in]"""
        if self.toeplitz:
            positions = torch.arange(tokens, device=self.weight.device)
            matrix = self.weight[positions - positions[:, None] + self.seq_len - 1]
        else:
            matrix = self.weight[:tokens, :tokens]
        return matrix.tril() if self.causal else matrix

    def extra_repr(self) -> str:
        return f"seq_len={self.seq_len}, gate={self.gate}, causal={self.causal}, toeplitz={self.toeplitz}"


class TinyAttention(nn.Module):
    def __init__(self, d_model: int, d_head: int, d_out: int, causal: bool) -> None:
        super().__init__()
        self.d_head, self.causal = d_head, causal
        self.qkv_proj = nn.Linear(d_model, 3 * d_head, bias=False)
        self.out_proj = nn.Linear(d_head, d_out)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """[..., tokens, d_model] -> [..., tokens, d_out]"""
        query, key, value = self.qkv_proj(x).split(self.d_head, dim=-1)
        scores = (query * self.d_head**-0.5) @ key.transpose(-1, -2)
        unseen = torch.finfo(scores.dtype).min
        if self.causal:
            positions = torch.arange(x.shape[-2], device=x.device)
            scores = scores.where(positions <= positions[:, None], unseen)
        if mask is not None:
            scores = scores.where(mask[..., None, :], unseen)
        y: Tensor = self.out_proj(scores.softmax(-1) @ value)
        return y

    def extra_repr(self) -> str:
        return f"causal={self.causal}"


class SpatialMLP(nn.Module):
    def __init__(self, d_model: int, d_ff: int, unit: SpatialGatingUnit, attention_dim: int | None) -> None:
        super().__init__()
        self.up_proj = nn.Linear(d_model, d_ff)
        self.unit = unit
        self.attention = TinyAttention(d_model, attention_dim, unit.d_out, unit.causal) if attention_dim else None
        self.down_proj = nn.Linear(unit.d_out, d_model)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """[..., tokens, d_model] -> [..., tokens, d_model]"""
        attended = None if self.attention is None else self.attention(x, mask)
        y: Tensor = self.down_proj(self.unit(functional.gelu(self.up_proj(x)), mask, attended))
        return y


class GMLPBlock(nn.Module):
    def __init__(self, d_model: int, mlp: SpatialMLP) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(d_model), mlp

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., tokens, d_model] -> [..., tokens, d_model]"""
        y: Tensor = x + self.mlp(self.norm(x), mask)
        return y


class PooledHead(nn.Module):
    """The end of a vision gMLP: a norm, pooling and, if it has `classes`, a classifier."""

    def __init__(self, d_model: int, seq_len: int, pooling: Literal["mean", "max"], classes: int, eps: float) -> None:
        super().__init__()
        self.d_model, self.seq_len, self.pooling = d_model, seq_len, pooling
        self.norm, self.head = nn.LayerNorm(d_model, eps), nn.Linear(d_model, classes) if classes else None

    def forward(self, x: Tensor) -> Tensor:
        """[..., tokens, d_model] -> [..., classes or d_model]"""
        pooled: Tensor = self.norm(x).mean(-2) if self.pooling == "mean" else self.norm(x).amax(-2)
        return pooled if self.head is None else self.head(pooled)


class GMLP(nn.Module):
    """A stack of gMLP blocks.

        y = GMLP(d_model=32, d_ff=64, seq_len=16, depth=2)(torch.randn(2, 9, 32))

    Args:
        d_model: The width of its input and output.
        d_ff: The width of each block's hidden layer.
        seq_len: The most tokens that it takes.
        depth: The number of blocks.
        gate, causal, toeplitz: As for `SpatialGatingUnit`.
        attention_dim: The width of aMLP's one attention head, if it has one.
        fixed_length: Whether it takes only exactly `seq_len` tokens, as vision weights do.
    """

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        seq_len: int,
        depth: int = 1,
        gate: str = "split",
        causal: bool = False,
        toeplitz: bool = False,
        attention_dim: int | None = None,
        fixed_length: bool = False,
    ) -> None:
        super().__init__()
        if min(d_model, d_ff, seq_len, depth) < 1:
            raise ValueError("d_model, d_ff, seq_len and depth must each be at least 1")
        self.d_model, self.seq_len, self.fixed_length = d_model, seq_len, fixed_length
        units = (SpatialGatingUnit(d_ff, seq_len, gate, causal, toeplitz) for _ in range(depth))
        self.blocks = nn.ModuleList(
            GMLPBlock(d_model, SpatialMLP(d_model, d_ff, unit, attention_dim)) for unit in units
        )

    @classmethod
    def preset(cls, name: str) -> Self:
        """The paper's sizes, untrained, and without embeddings or a head."""
        check_choice("preset", name.lower(), PRESETS)
        return cls(**PRESETS[name.lower()])

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., tokens, d_model] -> [..., tokens, d_model]"""
        tokens = x.shape[-2]
        if tokens > self.seq_len or (self.fixed_length and tokens != self.seq_len):
            limit = "exactly" if self.fixed_length else "at most"
            raise ValueError(f"the sequence has {tokens} tokens; this gMLP takes {limit} {self.seq_len}")
        if mask is not None:
            mask = mask.bool()
            x = x.where(mask[..., None], 0)  # Padding may hold anything, and 0 times NaN is NaN.
        for block in self.blocks:
            x = block(x, mask)
        return x
