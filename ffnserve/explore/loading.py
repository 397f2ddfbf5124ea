"""Opens a checkpoint for exploring. What can be refused from its small files is refused before any export."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from ffnserve_models.readers.adapters.lora import ADAPTER_CONFIG
from ffnserve_models.readers.families.family import Family
from ffnserve_models.readers.families.table import family_of
from ffnserve_models.readers.sources.files import Files

from ..client.local_client import LocalClient
from ..offloading.api import load_offloaded
from ..offloading.swapping import SUPPORTED
from .explorer import Explorer
from .script import NEW_TOKENS, Origin
from .words import Words

_MAX_TOKENS = 256
_EXAMPLE = "such as openai-community/gpt2"


@contextmanager
def open_explorer(source: str) -> Iterator[Explorer]:
    """`source` is a Hub id, ID@REVISION or a checkpoint's folder."""
    is_folder = Path(source).expanduser().is_dir()
    if is_folder:  # The page's Python must run from any folder.
        source = os.path.abspath(Path(source).expanduser())  # noqa: PTH100  # Resolving a link would rename the model.
    files = Files(source)
    family, config = _checked(source, files)
    words = _words(source, files, config)
    with LocalClient(source) as client:
        name = client.models()[0]["name"]
        model = load_offloaded(source, client, name, dtype=torch.float32)
        model.requires_grad_(False)  # Attribution needs no gradient of a weight.
        fingerprint = _fingerprint(client.describe(name)["fingerprint"], model)
        yield Explorer(Origin(source, is_folder, name), fingerprint, client, model, family, words)


def _fingerprint(of_ffns: str, model: Any) -> str:
    """Covers the local weights too: a fine-tuned model may differ from its base only in attention."""
    digest = hashlib.sha256(of_ffns.encode())
    for weight in model.parameters():
        digest.update(weight.detach().contiguous().numpy())
    return digest.hexdigest()[:12]


def _checked(source: str, files: Files) -> tuple[Family, Any]:
    if files.config_name() == ADAPTER_CONFIG or files.has(ADAPTER_CONFIG):
        raise ValueError(f"{source} has a LoRA adapter; merge it into its base model, and explore the result")
    stored = files.read_json("config.json")
    if (model_type := stored.get("model_type")) not in SUPPORTED:
        raise ValueError(
            f"{source} has model_type {model_type!r}, which ffnserve does not read; give a model {_EXAMPLE}"
        )
    family = family_of(stored, source)
    config = transformers.AutoConfig.from_pretrained(**files.for_transformers())
    saved_as = (config.architectures or ["model that names no architecture"])[0]
    kind = getattr(transformers, saved_as, None)
    if not (kind and kind.can_generate()) or len(family.stacks) > 1:
        raise ValueError(f"{source} is a {saved_as}; give a causal language model, {_EXAMPLE}")
    # Some OPT models are like this. Their FFNs have no direct way to the logits.
    is_projected = "word_embed_proj_dim" in stored and config.word_embed_proj_dim != config.hidden_size
    if family.placement == "post" or is_projected or stored.get("_remove_final_layer_norm"):
        raise ValueError(
            f"{source} does not read its logits from one residual stream through a final norm; give a model that "
            f"does, {_EXAMPLE}"
        )
    return family, config.get_text_config()


def _words(source: str, files: Files, config: Any) -> Words:
    problem = f"{source} has no tokenizer that transformers can read without running the checkpoint's code"
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(**files.for_transformers())
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        raise ValueError(problem) from error
    # Where the files are missing, transformers may make up a tokenizer that has only its special tokens.
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError(problem)
    positions = getattr(config, "max_position_embeddings", None) or _MAX_TOKENS + NEW_TOKENS
    return Words(tokenizer, min(_MAX_TOKENS, positions - NEW_TOKENS))
