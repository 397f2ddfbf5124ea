"""What the tests of mixtures share: PyTorch's view of the inside of one, and the rule for ties."""

import numpy as np
import torch

from ffnserve_models import Block, MixtureOfExperts

# Routing jumps at a tie. A row may be left out of a comparison only if its measured margin is below this.
TIE_MARGIN = 1e-5


def split(module, x):
    """The mixture, and what it receives when the module is given x."""
    x = torch.as_tensor(x).to(next(module.parameters()).dtype)
    return (module.mlp, module._before(x)) if isinstance(module, Block) else (module, x)


@torch.no_grad()
def clear_of_ties(module, x):
    """Which rows of x are to be compared."""
    mixture, rows = split(module, x)
    if not isinstance(mixture, MixtureOfExperts):
        return np.ones(len(rows), bool)
    return (mixture.router.margin(mixture._logits(rows)) > TIE_MARGIN).numpy()


@torch.no_grad()
def choices(module, x):
    mixture, rows = split(module, x)
    return [tensor.numpy() for tensor in mixture.router.choose(mixture.router(rows))]


@torch.no_grad()
def inside(module, x, edits=()):
    """The whole hidden layer and the output, with each (token, neuron, value) set. Every expert runs on every row."""
    mixture, rows = split(module, x)
    indices, chosen = mixture.router.choose(mixture.router(rows))
    weights = rows.new_zeros(len(rows), len(mixture.experts)).scatter(1, indices, chosen)
    taken = torch.zeros_like(weights).scatter(1, indices, 1.0)
    before, after = (weights, taken) if mixture.router.routing.weigh_inputs else (taken, weights)
    if mixture.shared is not None:
        ones = torch.ones_like(rows[:, :1])
        before, taken = torch.cat([before, ones], 1), torch.cat([taken, ones], 1)
        after = torch.cat([after, mixture._shared_weight(rows)], 1)
    experts = list(mixture._every_expert())
    hidden = torch.cat([expert._up(rows * before[:, [number]]) for number, expert in enumerate(experts)], 1)
    for token, neuron, value in edits:
        hidden[token, neuron] = value
    parts = [part * taken[:, [number]] for number, part in enumerate(hidden.split([e.d_ff for e in experts], 1))]
    y = sum(expert._down(parts[number]) * after[:, [number]] for number, expert in enumerate(experts))
    if isinstance(module, Block):
        y = module._after(y, torch.as_tensor(x).to(y.dtype))
    return torch.cat(parts, 1).numpy(), y.numpy()
