"""The half of a LoRA adapter that the server applies. Only a model that has an adapter imports this, and so PEFT."""

from collections.abc import Iterable
from typing import Any, NoReturn, Self

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from .hooks import has_input_hooks
from .placeholders import LinearPlaceholder, Placeholder


class _Merged(LinearPlaceholder):
    """What `merge_and_unload` leaves, which PEFT can no longer change."""

    def check(self) -> None:
        pass


class ServedAdapter(Placeholder, LoraLayer):
    """A LoRA layer with no weights. PEFT switches and scales it with all the others, so `check` sees any change."""

    def __init__(self, held: Iterable[str], active: list[str], is_disabled: bool = False) -> None:
        Placeholder.__init__(self)
        base = _Merged()
        base.replace(nn.Linear(1, 1, device="meta"), self.path)
        vars(base)["weight"] = torch.empty(0)  # PEFT asks for its device as it unloads.
        LoraLayer.__init__(self, base)
        self.takes_input = True  # PEFT passes `adapter_names` by a hook, and a refusal there would leave others behind.
        for name in held:
            self.lora_A[name] = nn.Identity()
            self.r[name] = self.lora_alpha[name] = self.scaling[name] = 1
        self.set_adapter(active)
        self.enable_adapters(not is_disabled)
        self._served = self._applied()

    @classmethod
    def of(cls, layers: list[Any]) -> Self:
        """Stands for these layers of PEFT's, as they are set now."""
        held = {
            name for layer in layers for inner in layer.children() if isinstance(inner, nn.ModuleDict) for name in inner
        }
        return cls(held, list(layers[0].active_adapters), bool(layers[0].disable_adapters))

    def check(self) -> None:
        if self._applied() != self._served or has_input_hooks(self):
            raise ValueError(
                f"the served FFNs apply the adapters {list(self._served)} at their full scale, and this model's have "
                "since been disabled, switched, scaled or removed; for that, offload another copy of the model"
            )

    def _applied(self) -> dict[str, float]:
        names = [] if self.disable_adapters else self.merged_adapters or self.active_adapters
        return {name: round(self.scaling[name], 9) for name in names if name in self.scaling}

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        self.merged_adapters += self.active_adapters if adapter_names is None else adapter_names

    def unmerge(self) -> None:
        self.merged_adapters.clear()

    def unload_and_optionally_merge_module(self, merge: bool, **options: Any) -> Any:
        if merge:
            self.merge(**options)
        elif not self.merged:
            self.scaling.clear()
        return self.base_layer if self._applied() == self._served else self

    def _save_to_state_dict(self, *_: Any) -> NoReturn:
        raise ValueError(
            "this adapter's FFN half is on the server, so what is saved of it would not be whole; "
            "save it before offload, or train an adapter for attention alone"
        )
