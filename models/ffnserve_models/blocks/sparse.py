"""Sparse autoencoders and transcoders: FFNs whose wide hidden layer is mostly zero."""

import torch
from torch import Tensor, nn

from .feed_forward import Block, FeedForward

NORMALISATIONS = ("none", "constant_norm_rescale", "layer_norm")


class SparseMLP(FeedForward):
    """After ReLU, a feature stays if it is above its `threshold`, or among the `keep` largest of its group."""

    def __init__(self, d_in: int, d_sae: int, d_out: int, jump: bool = False, keep: int = 0, groups: int = 1) -> None:
        super().__init__(d_in, d_sae, "relu", d_out)
        self.threshold = nn.Parameter(torch.zeros(d_sae)) if jump else None
        self.keep, self.groups = keep, groups
        self.jumps = jump or 0 < keep * groups < d_sae

    def _up(self, x: Tensor) -> Tensor:
        features: Tensor = self.up_proj(x).relu()
        if self.threshold is not None:
            return features.where(features > self.threshold, 0)
        if not self.jumps:
            return features
        grouped = features.unflatten(-1, (self.groups, -1))
        values, indices = grouped.topk(self.keep)
        return torch.zeros_like(grouped).scatter(-1, indices, values).flatten(-2)

    def margin(self, x: Tensor) -> Tensor:
        """[tokens, d_in] -> [tokens]: how near a row is to a jump, which rounding could then take either way."""
        before: Tensor = self.up_proj(x)
        if self.threshold is not None:
            gaps: Tensor = (before - self.threshold).abs()
            return gaps.amin(-1) / before.std(-1)
        largest: Tensor = before.unflatten(-1, (self.groups, -1)).topk(self.keep + 1).values
        return (largest[..., -2] - largest[..., -1]).amin(-1) / before.std(-1)

    def extra_repr(self) -> str:
        return f"keep={self.keep}, groups={self.groups}"


class SparseCoder(Block):
    """undo(mlp(normalise(x) - centre)) + skip(x), of which any but the MLP may be absent."""

    def __init__(self, mlp: SparseMLP, normalisation: str, undo: bool, centre: bool, skip: bool) -> None:
        super().__init__(mlp, norm=None, residual=False)
        self.normalisation, self.undo = normalisation, undo and normalisation != "none"
        self.centre = nn.Parameter(torch.zeros(mlp.d_model)) if centre else None
        self.skip_proj = nn.Linear(mlp.d_model, mlp.d_out, bias=False) if skip else None

    def _before(self, x: Tensor) -> Tensor:
        if self.normalisation == "layer_norm":
            mean, deviation = _moments(x)
            x = (x - mean) / (deviation + 1e-5)
        elif self.normalisation == "constant_norm_rescale":
            x = x / _size(x)
        return x if self.centre is None else x - self.centre

    def _after(self, y: Tensor, x: Tensor) -> Tensor:
        if self.undo and self.normalisation == "layer_norm":
            mean, deviation = _moments(x)
            y = y * deviation + mean
        elif self.undo:
            y = y * _size(x)
        return y if self.skip_proj is None else y + self.skip_proj(x)

    def extra_repr(self) -> str:
        return f"normalisation={self.normalisation}, undo={self.undo}"


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.mean(-1, keepdim=True)
    return mean, ((x - mean).square().sum(-1, keepdim=True) / (x.shape[-1] - 1)).sqrt()


def _size(x: Tensor) -> Tensor:
    size = x.square().mean(-1, keepdim=True).sqrt()
    return size.where(size > 0, 1)
