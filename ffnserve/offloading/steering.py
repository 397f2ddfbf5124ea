"""Changes a sparse coder's features where the coder reads them, and keeps what the coder fails to reconstruct."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..client.client import Client
from ..client.transports import Info
from .checkpointing import TemporaryHook
from .edits import Edit, combined
from .function import EditedRows, RemoteFunction, Target
from .passes import current_pass
from .scope import Scope
from .swapping import family_to_offload, find_mlps

_TRANSFORMER_LENS = re.compile(r"blocks\.(\d+)\.hook_(resid_pre|resid_post|mlp_out)")


class _Point(NamedTuple):
    module: nn.Module
    is_input: bool = False


@contextmanager
def steering(
    model: nn.Module, client: Client, info: Info, edit: Edit, centred: bool, all_threads: bool
) -> Iterator[None]:
    point, scope = _find(model, info["hook_point"]), Scope[TemporaryHook]()
    target = Target(client, info["name"], None, "block", info["fingerprint"])

    def steered(x: Tensor) -> Tensor:
        if not scope.active():
            return x
        with scope.reporting():
            chosen = edit.covers(current_pass(x)).reshape(x.shape[:-1]).to(x.device)
        rows, change = x[chosen].float(), torch.zeros_like(x, dtype=torch.float32)
        if not len(rows):
            return x
        if centred:
            rows = rows - rows.mean(-1, keepdim=True)
        edited = RemoteFunction(target, [EditedRows(list(range(len(rows))), combined([edit]))])
        change[chosen] = edited(rows) - RemoteFunction(target)(rows)
        return (x + change).to(x.dtype)

    def before(_: object, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if given:
            return (steered(given[0]), *given[1:]), named
        return given, named | {"hidden_states": steered(named["hidden_states"])}

    def after(_: object, given: object, output: Any) -> Any:
        return (steered(output[0]), *output[1:]) if isinstance(output, tuple) else steered(output)

    def attach() -> RemovableHandle:
        if point.is_input:
            return point.module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
        return point.module.register_forward_hook(after, prepend=True)

    hook = TemporaryHook(attach)
    with hook.attached(), scope.holding(hook, all_threads, f'the steering by "{info["name"]}"'):
        yield


def _find(model: Any, hook_point: str) -> _Point:
    """Finds a hook point by TransformerLens's name, or by a module's path, which may end in .input or .output."""
    if match := _TRANSFORMER_LENS.fullmatch(hook_point):
        (mlp,) = find_mlps(model, match[1]).values()
        family = family_to_offload(model.config)
        if match[2] != "mlp_out":
            return _Point(model.get_submodule(mlp.layer_path), is_input=match[2] == "resid_pre")
        if model.config.model_type != "bloom" and not family.residual_scale:
            # Where a norm follows the MLP before the residual is added, the MLP's output is taken after it.
            has_norm = family.output_norm and family.placement != "post"
            return _Point(model.get_submodule(f"{mlp.layer_path}.{family.output_norm}" if has_norm else mlp.paths[-1]))
    path = re.sub(r"\.(input|output)$", "", hook_point)
    found = [module for name, module in model.named_modules() if name == path or name.endswith(f".{path}")]
    if len(found) != 1:
        raise ValueError(
            f"hook point {hook_point!r} does not name one place in this model; "
            "give hook_point as a module's path, or as blocks.N.hook_resid_pre, hook_resid_post or hook_mlp_out"
        )
    return _Point(found[0], is_input=hook_point.endswith(".input"))
