"""Whole transformers models whose FFNs run on the server. torch is imported only once these are called."""

import os
from typing import TYPE_CHECKING, Any

from ..client.client import Client
from ..extras import require
from . import Layers

if TYPE_CHECKING:
    from .offloaded import Offloaded


def offload(hf_model: Any, client: Client, name: str, layers: Layers = None) -> "Offloaded":
    """Replaces the model's MLPs, in place, with calls to the served model `name`, and frees their weights.

    `layers` is a list or a selection such as "0,3-5". Nothing changes unless every served layer matches the model's.
    A mixture of experts moves whole, with its router, so the model no longer returns router logits.
    """
    require("offloading", "transformers")
    from .swapping import swap_checked

    swap_checked(hf_model, client, name, layers)
    return remote_of(hf_model)


def remote_of(hf_model: Any) -> "Offloaded":
    """What `offload` returns, for a model that is offloaded already, as one from `load_offloaded` is."""
    require("offloading", "transformers")
    from .offloaded import Offloaded

    return Offloaded(hf_model)


def load_offloaded(
    source: str | os.PathLike[str], client: Client, name: str, layers: Layers = None, **options: Any
) -> Any:
    """Loads a checkpoint as `offload` would leave it, without ever holding its FFN weights.

    `source` is a Hub id, ID@REVISION or a folder. `options`, such as `dtype`, go to transformers' `from_pretrained`.
    """
    require("offloading", "transformers")
    from .loading import load

    return load(os.fspath(source), client, name, layers, options)
