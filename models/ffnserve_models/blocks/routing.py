"""The router of a mixture of experts."""

import torch
from torch import Tensor, nn

from ffnserve_ir.routing import Routing


class Router(nn.Linear):
    """Calling it gives the logits, [..., d_model] -> [..., experts]."""

    def __init__(self, d_model: int, experts: int, top_k: int, routing: Routing, bias: bool) -> None:
        routing.check(experts, top_k)
        super().__init__(d_model, experts, bias)
        self.top_k, self.routing = top_k, routing
        self.choice_bias = nn.Buffer(torch.zeros(experts)) if routing.choice_bias else None

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, experts] -> the chosen experts and their weights, each [tokens, top_k], heaviest first"""
        rule = self.routing
        indices = self._within_top_groups(self._merits(logits)).topk(self.top_k).indices
        if rule.scoring == "sparse_mixer":
            weights = self._mixer_weights(logits, indices)
        else:
            weights = self._scores(logits).gather(-1, indices)
        if rule.renormalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights, order = (weights * rule.scale).topk(self.top_k)
        return indices.gather(-1, order), weights

    def margin(self, logits: Tensor) -> Tensor:
        """[tokens, experts] -> [tokens]: how near a row is to a tie, as a share of the largest number compared."""
        rule, merits = self.routing, self._merits(logits)
        gaps = [_gap_after(self._within_top_groups(merits), self.top_k)]
        if rule.top_groups < rule.groups:
            gaps.append(_gap_after(self._group_merits(merits), rule.top_groups))
        if rule.scoring == "sparse_mixer":
            excess = self._mixer_excess(logits, logits.topk(self.top_k).values)
            gaps.append(excess.abs().amin((-2, -1)) if rule.jitter else gaps[0])
        return torch.stack(gaps).amin(0) / merits.abs().amax(-1).clamp_min(torch.finfo(logits.dtype).tiny)

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.routing.scoring == "softmax" else logits.sigmoid()

    def _merits(self, logits: Tensor) -> Tensor:
        """What experts are chosen by. Where only their order counts, logits serve: they do not saturate into ties."""
        if self.choice_bias is not None:
            return self._scores(logits) + self.choice_bias
        return self._scores(logits) if self.routing.group_best > 1 else logits

    def _group_merits(self, merits: Tensor) -> Tensor:
        best: Tensor = merits.unflatten(-1, (self.routing.groups, -1)).topk(self.routing.group_best).values
        return best.sum(-1)

    def _within_top_groups(self, merits: Tensor) -> Tensor:
        rule = self.routing
        if rule.top_groups == rule.groups:
            return merits
        groups = self._group_merits(merits)
        penalties = torch.full_like(groups, -torch.inf).scatter(-1, groups.topk(rule.top_groups).indices, 0.0)
        within: Tensor = merits.unflatten(-1, (rule.groups, -1)) + penalties[..., None]
        return within.flatten(-2)

    def _mixer_excess(self, logits: Tensor, winners: Tensor) -> Tensor:
        """-> [tokens, top_k, experts], which is above zero where a logit is too far below that winner's to count."""
        rivals, winners = logits[:, None, :], winners[:, :, None]
        return winners - rivals - 2 * self.routing.jitter * torch.maximum(rivals.abs(), winners)

    def _mixer_weights(self, logits: Tensor, indices: Tensor) -> Tensor:
        is_near = self._mixer_excess(logits, logits.gather(-1, indices)) <= 0
        remaining, weights = logits, []
        for slot, winner in enumerate(indices.split(1, -1)):
            weights.append(remaining.where(is_near[:, slot], -torch.inf).softmax(-1).gather(-1, winner))
            remaining = remaining.scatter(-1, winner, -torch.inf)
        return torch.cat(weights, -1)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, top_k={self.top_k}, {self.routing}"


def _gap_after(merits: Tensor, count: int) -> Tensor:
    """How far the last that is kept is above the first that is not."""
    best = nn.functional.pad(merits, (0, 1), value=-torch.inf).topk(count + 1).values
    return best[..., -2] - best[..., -1]
