"""Checks that a served layer is the one that a model has."""

import copy
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ffnserve_models.readers.digests import TYPES, rounded_digests

from ..client.transports import Info
from ..errors import ModelChangedError
from .function import RemoteFunction, Target
from .hooks import no_hooks

# One row would try only some of the neurons, and only a few of a mixture's experts.
_ROWS, _MIXTURE_ROWS = 64, 256
# Two programs in fp32 that are each within 1e-5 of the truth differ by no more than this.
_EXACT = 2e-5


def check_same(own: list[nn.Module], target: Target, info: Info, is_mixture: bool) -> None:
    """`own` are the MLP's modules, one after the other, and `info` describes this layer."""
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        local = nn.Sequential(*map(_copy_on_cpu, own)).eval()
        problem = _difference(local, target, info, is_mixture)
    if problem:
        raise ModelChangedError(
            f'layer {target.layer} of "{target.model}" is not shown to be this model\'s: {problem}. '
            f"It was exported from {info['source']}"
        )


def adapter_layers(own: list[nn.Module]) -> list[Any]:
    """PEFT's layers among these modules, known without importing it."""
    return [inner for module in own for inner in module.modules() if hasattr(inner, "disable_adapters")]


def _difference(local: nn.Sequential, target: Target, info: Info, is_mixture: bool) -> str | None:
    coarsest = max((parameter.dtype for parameter in local.parameters()), key=lambda dtype: torch.finfo(dtype).eps)
    rounding, (layer,) = torch.finfo(coarsest).eps, info["layers"]
    rows = _MIXTURE_ROWS if is_mixture else _ROWS
    x = torch.randn(1, rows, layer["d_in"], generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    try:
        expected = _run(local.float(), x).reshape(rows, -1)
        # A row that happens to be near zero is judged by the size of a typical one.
        sizes = expected.norm(dim=1)
        errors = (RemoteFunction(target)(x)[0] - expected).norm(dim=1) / sizes.maximum(sizes.mean()).clamp_min(1e-30)
    except RuntimeError as failure:
        return str(failure)
    # Near a tie, two right programs choose different experts. A router that has been rounded meets many more ties.
    errors, ties = errors.sort(descending=True).values, int(is_mixture)
    is_rounded = info["tf32"] or rounding > torch.finfo(torch.float32).eps
    error = float(errors[rows // 2 if is_mixture and is_rounded else ties])
    own_error = 4 * info["measured_error"]["max"]
    if not error <= max(1e-2 if info["tf32"] else _EXACT, 4 * rounding, own_error):
        return f"a probe row differs by {error:.1e}"

    # Where either side rounds, an edit to the weights can hide in that rounding, so the weights are compared too.
    if not is_rounded and info["precision"] == "fp32":
        return None
    if (served := layer.get("weight_digests") or {}).keys() >= TYPES.keys() and not adapter_layers([local]):
        found = rounded_digests(local.state_dict().values())
        # A model in fp32 may have been widened from either type, and matches in both if it was not.
        names = [name for name in found if coarsest == getattr(torch, name)] or _types_that_hold(local) or list(found)
        is_same = all(found[name] == served[name] for name in names)
        return None if is_same else "its weights differ by more than their rounding"
    if errors[ties] <= max(_EXACT, own_error if info["precision"] == "fp32" and not info["tf32"] else 0):
        return None  # The weights were the same before they were widened, so nothing was rounded.
    return (
        f"a probe row differs by {errors[ties]:.1e}, and with no digests of its weights, rounding cannot be told from "
        "a change; use load_offloaded, which compares the files, or have both sides in fp32"
    )


def _copy_on_cpu(module: nn.Module) -> nn.Module:
    """A copy that runs no hooks, with any weights that accelerate keeps on disk or on another device."""
    twin, state = copy.copy(module), vars(module)
    for name in state.keys() & {"forward", "_old_forward", "_hf_hook"}:
        delattr(twin, name)
    vars(twin).update(no_hooks())
    with _weights_present(module):
        vars(twin).update({name: copy.deepcopy(state[name]) for name in ("_parameters", "_buffers")})
    vars(twin)["_modules"] = {
        name: None if inner is None else _copy_on_cpu(inner) for name, inner in state["_modules"].items()
    }
    return twin.cpu()


def _weights_present(module: nn.Module) -> AbstractContextManager[object]:
    if not hasattr(module, "_hf_hook"):
        return nullcontext()
    from accelerate.utils import align_module_device  # type: ignore[import-untyped]

    context: AbstractContextManager[object] = align_module_device(module)
    return context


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
