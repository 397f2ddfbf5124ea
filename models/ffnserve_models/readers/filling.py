"""Fills a module with the tensors that a reader has found."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from ..blocks.matrices import Matrix, load_state
from .sources.files import CheckpointError

Module = TypeVar("Module", bound=nn.Module)


def filled(module: Module, state: Mapping[str, Matrix], label: str) -> Module:
    try:
        load_state(module, state)
    except RuntimeError as error:
        raise CheckpointError(f"the tensors of {label} do not fit together: {error}") from error
    return module.eval()
