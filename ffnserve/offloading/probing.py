"""Checks that a served layer is the one that a model has."""

import copy
import inspect
import warnings

import torch
from torch import Tensor, nn

from ffnserve_models.readers.digests import rounded_digests

from ..client.transports import Info
from ..errors import ModelChangedError
from .mlp import RemoteMLP

# One row would try only some of the neurons, and only a few of a mixture's experts.
_ROWS, _MIXTURE_ROWS = 64, 256
# Two programs in fp32 that are each within 1e-5 of the truth differ by no more than this.
_EXACT = 2e-5


@torch.no_grad()
def check_same(local: nn.Sequential, remote: RemoteMLP, info: Info, is_mixture: bool) -> None:
    """`info` describes this layer."""
    coarsest = max((parameter.dtype for parameter in local.parameters()), key=lambda dtype: torch.finfo(dtype).eps)
    rounding = torch.finfo(coarsest).eps
    tolerance = max(1e-2 if info["tf32"] else _EXACT, 4 * rounding, 4 * info["measured_error"]["max"])
    problem = f'layer {remote.layer} of "{remote.model}" is not this model\'s'
    origin = f"It was exported from {info['source']}"
    rows = _MIXTURE_ROWS if is_mixture else _ROWS
    x = torch.randn(1, rows, info["layers"][0]["d_in"], generator=torch.Generator().manual_seed(0))
    try:
        expected = _run(copy.deepcopy(local).to("cpu", torch.float32).eval(), x).reshape(rows, -1)
        # A row that happens to be near zero is judged by the size of a typical one.
        sizes = expected.norm(dim=1)
        errors = (remote(x)[0] - expected).norm(dim=1) / sizes.maximum(sizes.mean()).clamp_min(1e-30)
    except RuntimeError as failure:
        raise ModelChangedError(f"{problem}: {failure}") from None
    # Near a tie, two right programs choose different experts. A router that has been rounded meets many more ties.
    is_rounded = info["tf32"] or rounding > torch.finfo(torch.float32).eps
    excused = 0 if not is_mixture else rows // 2 if is_rounded else 1
    error = float(errors.sort(descending=True).values[excused])
    if not error <= tolerance:
        raise ModelChangedError(f"{problem}: a probe row differs by {error:.1e}. {origin}")

    # Where either side rounds, an edit to the weights can hide in that rounding, so the weights are compared too.
    if not is_rounded and info["precision"] == "fp32":
        return
    if not (served := info["layers"][0].get("weight_digests")):
        warnings.warn(
            f'"{remote.model}" has no digests of its weights, so a change to this model that moves an answer by under '
            f"{tolerance:.0e} would be lost unseen; an export of a plain checkpoint has them",
            stacklevel=1,
        )
        return
    own = rounded_digests(local.state_dict().values())
    # A model in fp32 may have been widened from either type, and matches in both if it was not.
    names = [name for name in own if coarsest == getattr(torch, name)] or _types_that_hold(local) or list(own)
    if any(own[name] != served[name] for name in names):
        raise ModelChangedError(f"{problem}: its weights differ by more than their rounding. {origin}")


def _run(modules: nn.Sequential, x: Tensor) -> Tensor:
    if "residual" in inspect.signature(modules[0].forward).parameters:
        output = modules[0](x, torch.zeros_like(x))
    else:
        output = modules(x)
    result: Tensor = output[0] if isinstance(output, tuple) else output
    return result


def _types_that_hold(modules: nn.Module) -> list[str]:
    def holds(name: str) -> bool:
        return all(torch.equal(each, each.to(getattr(torch, name)).to(each.dtype)) for each in modules.parameters())

    return [name for name in ("bfloat16", "float16") if holds(name)][:1]
