"""Whole transformers models whose FFNs run on the server. torch is imported only once these are called."""

import os
from typing import TYPE_CHECKING, Any

from ..client.client import Client
from ..extras import require
from . import Layers

if TYPE_CHECKING:
    from .offloaded import Offloaded


def offload(hf_model: Any, client: Client, name: str, layers: Layers = None) -> "Offloaded":
    """Replaces a model's MLPs, in place, with calls to a served model, and frees their weights.

    Nothing changes unless every served layer matches the model's. A mixture of experts moves whole, with its router,
    so the model no longer returns router logits. Gradients pass through the served layers, whose weights stay frozen.

    Args:
        hf_model: A transformers model.
        client: A Client or a LocalClient.
        name: The served model's name.
        layers: A list, or a selection such as "0,3-5". Defaults to all.

    Example:
        remote = offload(hf_model, Client(), "gpt2")
        hf_model.generate(**inputs)
    """
    require("offloading", "transformers")
    from .swapping import swap_checked

    swap_checked(hf_model, client, name, layers)
    return remote_of(hf_model)


def remote_of(hf_model: Any) -> "Offloaded":
    """What `offload` returns, for a model that is offloaded already.

    Args:
        hf_model: A model from `load_offloaded`, or one that was given to `offload`.

    Example:
        with remote_of(hf_model).edit(3, {17: 0.0}):
            hf_model(**inputs)
    """
    require("offloading", "transformers")
    from .offloaded import Offloaded

    return Offloaded(hf_model)


def load_offloaded(
    source: str | os.PathLike[str], client: Client, name: str, layers: Layers = None, **options: Any
) -> Any:
    """Loads a checkpoint as `offload` would leave it, without ever holding its FFN weights.

    Args:
        source: A Hub id, ID@REVISION or a folder, of a model or of the LoRA adapter that is served. For a .gguf
            file or ID:VARIANT, the model that is returned has the file's tokenizer as `tokenizer`.
        client, name, layers: As for `offload`.
        options: Keywords for transformers' `from_pretrained`, such as `dtype`.

    Example:
        hf_model = load_offloaded("openai-community/gpt2", Client(), "gpt2")
    """
    require("offloading", "transformers")
    from .loading import load

    return load(os.fspath(source), client, name, layers, options)
