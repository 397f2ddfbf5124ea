"""Which of a module's hooks can still run once it is replaced. PyTorch has no public way to list them."""

from collections import OrderedDict
from typing import Any

from torch import nn

_ON_INPUT = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
_ON_OUTPUT = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_backward_pre_hooks")
_ON_BOTH = ("_backward_hooks",)
_ALL = (*_ON_INPUT, *_ON_OUTPUT, *_ON_BOTH)


def no_hooks() -> dict[str, Any]:
    return {name: OrderedDict() for name in _ALL}


def has_input_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def is_bookkeeping(hook: object) -> bool:
    """transformers hooks each router to collect its logits, and asking for those is refused elsewhere."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def check_hooks(module: nn.Module, path: str, takes_input: bool, gives_output: bool) -> None:
    """Refuses what would never run again. The flags say whether the module's input and output are the MLP's."""
    for inner_path, inner in module.named_modules(prefix=path):
        kept = _kept(takes_input, gives_output) if inner is module else ()
        hooks = [hook for name in _ALL if name not in kept for hook in vars(inner)[name].values() if callable(hook)]
        # accelerate replaces `forward` to fetch the weights.
        is_patched = "forward" in vars(inner) and not hasattr(inner, "_hf_hook")
        if is_patched or not all(map(is_bookkeeping, hooks)):
            raise ValueError(
                f"{inner_path} has a hook or a patched forward, which cannot run on the server; "
                "remove it, or leave its layer out of `layers`"
            )


def move_hooks(original: nn.Module, placeholder: nn.Module, takes_input: bool, gives_output: bool) -> None:
    """The very dictionaries move, so the hooks' handles still remove them."""
    names = (*_kept(takes_input, gives_output), "_is_full_backward_hook")
    vars(placeholder).update({name: vars(original)[name] for name in names})


def _kept(takes_input: bool, gives_output: bool) -> tuple[str, ...]:
    if takes_input and gives_output:
        return _ALL
    return _ON_INPUT if takes_input else _ON_OUTPUT if gives_output else ()
