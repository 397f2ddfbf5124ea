"""Keeps a model that has lost its FFN weights from being saved as if it were whole, perhaps over its own checkpoint."""

import inspect
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .mlp import RemoteMLP

_REFUSAL = (
    "this model's FFNs are offloaded, so a checkpoint of it would lack their weights; "
    "save it before offload. A LoRA adapter can still be saved"
)


def guard_saving(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and any(isinstance(inner, RemoteMLP) for inner in module.modules()):
            vars(module)["save_pretrained"] = partial(_save_only_an_adapter, module)
        elif isinstance(module, RemoteMLP) and not module._state_dict_pre_hooks:
            module.register_state_dict_pre_hook(_refuse_within_a_save)  # type: ignore[no-untyped-call]


def _save_only_an_adapter(model: Any, *arguments: Any, **named: Any) -> Any:
    if not _saves_an_adapter(model):
        raise ValueError(_REFUSAL)
    return type(model).save_pretrained(model, *arguments, **named)


def _saves_an_adapter(model: Any) -> bool:
    """After `add_adapter` or `load_adapter`, transformers saves nothing else."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def _refuse_within_a_save(*_: object) -> None:
    """Only a part of a model may have been given to `offload`, and nothing leads from a part to its owner.

    The owner has then written its config, but no weights. peft reads the same state to save an adapter.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "save_pretrained":
            saved = frame.f_locals.get("self")
            if isinstance(saved, PreTrainedModel) and not _saves_an_adapter(saved):
                raise ValueError(_REFUSAL)
