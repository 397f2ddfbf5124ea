"""Checks that a served layer is the one that a model has."""

import copy

import torch
from torch import nn

from ..errors import ModelChangedError
from ..transports import Info
from .mlp import RemoteMLP

# One row would try only a few of a mixture's experts.
_MIXTURE_ROWS = 256


@torch.no_grad()
def check_same(local: nn.Module, remote: RemoteMLP, info: Info, is_mixture: bool) -> None:
    rounding = max(torch.finfo(parameter.dtype).eps for parameter in local.parameters())
    tolerance = max(1e-2 if info["tf32"] else 1e-4, 4 * rounding, 4 * info["measured_error"]["max"])
    rows = _MIXTURE_ROWS if is_mixture else 1
    x = torch.randn(1, rows, info["layers"][0]["d_in"], generator=torch.Generator().manual_seed(0))
    problem = f'layer {remote.layer} of "{remote.model}" is not this model\'s'
    try:
        output = copy.deepcopy(local).to("cpu", torch.float32).eval()(x)
        expected = (output[0] if isinstance(output, tuple) else output).reshape(rows, -1)
        errors = (remote(x)[0] - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    except RuntimeError as failure:
        raise ModelChangedError(f"{problem}: {failure}") from None
    # Near a tie, two right programs choose different experts. A router that has been rounded meets many more ties.
    is_rounded = info["tf32"] or rounding > torch.finfo(torch.float32).eps
    excused = 0 if not is_mixture else rows // 2 if is_rounded else 1
    error = float(errors.sort(descending=True).values[excused])
    if not error <= tolerance:
        raise ModelChangedError(f"{problem}: a probe row differs by {error:.1e}. It was exported from {info['source']}")
