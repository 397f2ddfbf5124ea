"""A mixture of experts: many small FFNs, of which each token takes a few."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ffnserve_ir.routing import Routing

from .feed_forward import FeedForward
from .matrices import Matrix, load_state
from .routing import Router


class ClampedFeedForward(FeedForward):
    """gpt-oss's SwiGLU: (up + 1) * gate * sigmoid(alpha * gate), with gate at most `limit` and up within it."""

    def __init__(self, d_model: int, d_ff: int, bias: bool, alpha: float, limit: float) -> None:
        super().__init__(d_model, d_ff, "swiglu", bias=bias)
        self.alpha, self.limit = alpha, limit

    def _up(self, x: Tensor) -> Tensor:
        assert self.gate_proj is not None
        gate = self.gate_proj(x).clamp(max=self.limit)
        hidden: Tensor = (self.up_proj(x).clamp(-self.limit, self.limit) + 1) * gate * torch.sigmoid(self.alpha * gate)
        return hidden


class MixtureOfExperts(nn.Module):
    """The weighted sum of each token's `top_k` experts, plus the shared experts if there are any.

        y = MixtureOfExperts(d_model=512, d_ff=256, experts=32, top_k=4)(torch.randn(7, 512))

    Args:
        d_model: The width of its input and output.
        d_ff: The number of each routed expert's neurons.
        experts: The number of routed experts.
        top_k: How many of them a token takes.
        activation: As for `FeedForward`.
        routing: How they are chosen and weighed. The default is a softmax over the chosen ones.
        bias: Whether the router and the routed experts have biases.
        d_shared: The number of neurons in one more FFN, which every token takes.
        shared_gate: Whether each token scales that FFN's output by the sigmoid of a projection.
        clamp: Alpha and the limit, for gpt-oss's form of "swiglu".
    """

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        experts: int,
        top_k: int,
        activation: str = "swiglu",
        *,
        routing: Routing | None = None,
        bias: bool = False,
        d_shared: int = 0,
        shared_gate: bool = False,
        clamp: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        if clamp and activation != "swiglu":
            raise ValueError(f"clamp is a form of swiglu, and activation is {activation!r}")
        if shared_gate and not d_shared:
            raise ValueError("shared_gate needs shared experts; give d_shared")
        self.d_model = self.d_out = d_model
        self.d_ff, self.activation, self.clamp = d_ff, activation, clamp
        self.router = Router(d_model, experts, top_k, routing or Routing(), bias)
        self.experts = nn.ModuleList(self._new_expert(d_ff, bias) for _ in range(experts))
        self.shared = self._new_expert(d_shared, bias=False) if d_shared else None
        self.shared_gate = nn.Linear(d_model, 1, bias=False) if shared_gate else None
        # Gemma 4 has RMS norms here: router_input, routed_input, routed_output, shared_input and shared_output.
        self.norms = nn.ModuleDict()

    def forward(self, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., d_model]"""
        rows, weigh_inputs = x.reshape(-1, x.shape[-1]), self.router.routing.weigh_inputs
        indices, weights = self.router.choose(self._logits(rows))
        routed, y = self._normed("routed_input", rows), torch.zeros_like(rows)
        for number in indices.unique().tolist():
            tokens, slots = torch.where(indices == number)
            expert, weight = self.experts[number], weights[tokens, slots, None]
            output = expert(routed[tokens] * weight) if weigh_inputs else expert(routed[tokens]) * weight
            y.index_add_(0, tokens, output.to(y.dtype))
        y = self._normed("routed_output", y)
        if self.shared is not None:
            shared = self.shared(self._normed("shared_input", rows)) * self._shared_weight(rows)
            y = y + self._normed("shared_output", shared)
        return y.reshape(x.shape)

    def _logits(self, rows: Tensor) -> Tensor:
        """[tokens, d_model] -> [tokens, experts]"""
        logits: Tensor = self.router(self._normed("router_input", rows))
        return logits

    def _normed(self, place: str, rows: Tensor) -> Tensor:
        return self.norms[place](rows) if place in self.norms else rows

    def _shared_weight(self, rows: Tensor) -> Tensor:
        """[tokens, d_model] -> [tokens, 1]"""
        return torch.ones_like(rows[:, :1]) if self.shared_gate is None else torch.sigmoid(self.shared_gate(rows))

    def _every_expert(self) -> Iterator[FeedForward]:
        """They come in the order of their neurons: the routed ones, and then the shared."""
        for expert in self.experts:
            assert isinstance(expert, FeedForward)
            yield expert
        if self.shared is not None:
            yield self.shared

    def _new_expert(self, d_ff: int, bias: bool) -> FeedForward:
        if self.clamp:
            return ClampedFeedForward(self.d_model, d_ff, bias, *self.clamp)
        return FeedForward(self.d_model, d_ff, self.activation, bias=bias)

    def _expert_with(self, state: Mapping[str, Matrix]) -> FeedForward:
        """An expert of this mixture's kind. Raises RuntimeError if the tensors do not make one."""
        with torch.device("meta"):
            expert = self._new_expert(len(state["up_proj.weight"]), bias="up_proj.bias" in state)
        load_state(expert, state)
        return expert.eval()


class ExpertsOnDisk(nn.ModuleList):
    """Stands for a mixture's experts, and reads one whenever it is asked for. So only that one is in memory."""

    def __init__(self, count: int, read: Callable[[int], FeedForward]) -> None:
        super().__init__()
        self._count, self._read = count, read

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> FeedForward:  # type: ignore[override]
        return self._read(number)

    def __iter__(self) -> Iterator[FeedForward]:
        return map(self._read, range(self._count))

    def __repr__(self) -> str:
        return f"ExpertsOnDisk({self._count})"
