"""What is left of an MLP's modules: their names, so that a later change to one is refused and not lost.

PEFT, for one, passes over any target that it does not find, and so would load half an adapter.
"""

from typing import Any, NoReturn

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .hooks import is_bookkeeping, move_hooks


class Placeholder(nn.Module):
    path = "an MLP"
    takes_input = gives_output = False  # Whether its input and its output are still the original's.
    _fixed = frozenset[str]()

    def __init__(self) -> None:
        nn.Module.__init__(self)  # That of nn.Linear would make weights.

    def replace(self, original: nn.Module, path: str, takes_input: bool = False, gives_output: bool = False) -> None:
        """Takes the original's names, and those of its hooks that can still run."""
        self.path, self.takes_input, self.gives_output = path, takes_input, gives_output
        self.train(original.training)
        move_hooks(original, self, takes_input, gives_output)
        weights = [
            name for name, _ in (*original.named_parameters(recurse=False), *original.named_buffers(recurse=False))
        ]
        settings = [name for name in vars(original) if not name.startswith("_") and name not in ("training", "forward")]
        children = {name: _unwrapped(inner) for name, inner in _unwrapped(original).named_children()}
        for name, inner in children.items():
            placeholder = LinearPlaceholder() if isinstance(inner, nn.Linear | Conv1D) else Placeholder()
            placeholder.replace(inner, f"{path}.{name}")
            self.add_module(name, placeholder)
        self._fixed = frozenset([*weights, *settings, *children, *(() if takes_input else ["forward"])])

    def forward(self, *_: Any, **__: Any) -> Any:
        self._refuse("be called")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            self._refuse(f"take a new {name}")
        super().__setattr__(name, value)

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        self._check_hook(hook, self.takes_input)
        return super().register_forward_pre_hook(hook, **options)

    def register_forward_hook(self, hook: Any, **options: Any) -> Any:
        self._check_hook(hook, self.gives_output)
        return super().register_forward_hook(hook, **options)

    def register_full_backward_pre_hook(self, hook: Any, prepend: bool = False) -> Any:
        self._check_hook(hook, self.gives_output)
        return super().register_full_backward_pre_hook(hook, prepend)

    def register_full_backward_hook(self, hook: Any, prepend: bool = False) -> Any:
        self._check_hook(hook, self.takes_input and self.gives_output)
        return super().register_full_backward_hook(hook, prepend)

    def _check_hook(self, hook: object, would_run: bool) -> None:
        if not would_run and not is_bookkeeping(hook):
            self._refuse("take this hook (see remote_of for edits and recordings)")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if name := next((name for name in state if name.startswith(prefix)), None):
            self._refuse(f"load {name}")

    def _refuse(self, action: str) -> NoReturn:
        raise ValueError(
            f"{self.path} is offloaded, so it cannot {action}; export the model or the adapter that has the change, "
            "or leave this layer out of `layers`"
        )


class LinearPlaceholder(Placeholder, nn.Linear):
    """Is found by whatever looks for every linear layer, as PEFT's "all-linear" does."""

    def replace(self, original: Any, path: str, takes_input: bool = False, gives_output: bool = False) -> None:
        sizes = (
            (original.nx, original.nf)
            if isinstance(original, Conv1D)
            else (original.in_features, original.out_features)
        )
        vars(self).update(in_features=sizes[0], out_features=sizes[1], weight=None, bias=None)
        super().replace(original, path, takes_input, gives_output)


class Passthrough(Placeholder):
    """Stands for a later module of an MLP that has several. The first one's place does all the work."""

    def __init__(self, layer: str) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return x


def refuse_targeted_weights(model: nn.Module, weights: list[str], *_: object) -> None:
    """A forward pre-hook. PEFT finds `target_parameters`, such as stacked experts, only among weights that exist."""
    for config in getattr(model, "peft_config", {}).values():
        for target in getattr(config, "target_parameters", None) or ():
            if any(f".{name}".endswith(f".{target}") for name in weights):
                raise ValueError(f"an adapter targets {target}, which is offloaded; leave its layer out of `layers`")


def _unwrapped(module: Any) -> Any:
    """The module inside any layer of PEFT's."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module
