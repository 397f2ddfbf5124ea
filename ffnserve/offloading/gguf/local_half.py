"""Has transformers load a GGUF model without its remote MLPs.

transformers dequantises every tensor of the file that it is given, and takes no split files. So it gets a copy of
only those tensors that stay.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from ffnserve_models.readers.gguf.checkpoint import GgufCheckpoint
from ffnserve_models.readers.gguf.header import Strings

from .config import READ_AS, ROPE_TENSORS, config_of


def load_local_half(
    checkpoint: GgufCheckpoint, remote: list[str], hollow: Callable[[Any], Any], options: dict[str, Any]
) -> Any:
    """`hollow` makes a subclass of a model's class that lacks the MLPs of the `remote` layers."""
    tensors, architecture = checkpoint.tensors, checkpoint.architecture
    if architecture not in READ_AS:
        raise ValueError(
            f"transformers cannot load the attention of {architecture} from GGUF; supported are {', '.join(READ_AS)}"
        )
    left_out = {*ROPE_TENSORS, *(name for layer in remote for name in checkpoint.mlp_tensors(layer))}
    left_out |= {name for name in tensors.infos if checkpoint.is_beyond_layers(name)}
    if sharing := checkpoint.settings.get("attention.shared_kv_layers"):  # They use an earlier layer's keys and values.
        left_out |= {
            f"blk.{n}.attn_{part}.weight" for n in checkpoint.layers[-sharing:] for part in ("k", "k_norm", "v")
        }
    kept = [name for name in tensors.infos if name not in left_out]
    with TemporaryDirectory() as folder:
        _write(checkpoint, kept, path := Path(folder, "local.gguf"))
        config = config_of(checkpoint, path)
        classes = (
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            if config.is_encoder_decoder
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        model, report = hollow(classes[type(config)]).from_pretrained(
            folder,
            gguf_file=path.name,
            config=config,
            quantization_config=transformers.GgufConfig(dequantize=True),
            output_loading_info=True,
            **options,
        )
    # transformers passes over a tensor that it does not know without a word, so the weights are counted too.
    stored = sum(math.prod(tensors.infos[name].shape) for name in kept)
    loaded = sum(
        each.numel() for each in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values()
    )
    if report["missing_keys"] or stored != loaded:
        cause = (
            f"it finds no {min(report['missing_keys'])}"
            if report["missing_keys"]
            else f"it takes {loaded:,} of their {stored:,} weights"
        )
        advice = "; leave out `layers`, so that no FFN stays here" if remote != checkpoint.layers else ""
        raise ValueError(f"transformers cannot load the tensors of {tensors.label} that stay here: {cause}{advice}")
    if "rope_freqs.weight" in tensors and architecture != "gemma4":  # Gemma 4's config has these already.
        _divide_frequencies(model, tensors["rope_freqs.weight"])
    model.name_or_path = model.config.name_or_path = tensors.label
    model.tokenizer = _tokenizer(checkpoint)
    return model


def _write(checkpoint: GgufCheckpoint, names: list[str], path: Path) -> None:
    tensors, architecture = checkpoint.tensors, READ_AS[checkpoint.architecture]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("model")  # transformers guesses at some families from their names.
    writer.add_token_list([" "])  # It is slow to read the tokens, and only counts them.
    settings = {
        f"{architecture}.{key}": value for key, value in checkpoint.settings.items() if "rope.scaling" not in key
    }
    settings |= {key: value for key, value in tensors.metadata.items() if key.endswith("_token_id")}
    for key, value in settings.items():
        if isinstance(plain := value.tolist() if isinstance(value, np.ndarray) else value, int | float | str | list):
            writer.add_key_value(key, plain, gguf.GGUFValueType.get_type(plain))
    for name in names:
        if not (info := tensors.infos[name]).size:
            tensors.check_type(name)
        shape = (*info.shape[:-1], info.size // math.prod(info.shape[:-1]))
        theirs = re.sub(r"(attn_sinks|layer_output_scale)\.weight", r"\1", name)  # It knows bare parameters so.
        writer.add_tensor_info(theirs, shape, np.dtype(np.uint8), info.size, gguf.GGMLQuantizationType[info.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in names:
        writer.write_tensor_data(tensors.as_bytes(name))
    writer.close()


def _divide_frequencies(model: Any, factors: torch.Tensor) -> None:
    """Llama 3's scaling for long contexts is stored as a factor for each frequency."""
    rotary = model.base_model.rotary_emb
    rotary.inv_freq = rotary.inv_freq / factors.to(rotary.inv_freq)
    rotary.original_inv_freq = rotary.inv_freq.clone()


def _tokenizer(checkpoint: GgufCheckpoint) -> Any:
    metadata, path = checkpoint.tensors.metadata, checkpoint.tensors.first_path
    if not isinstance(metadata.get("tokenizer.ggml.tokens"), Strings):
        return None
    tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(path.parent, gguf_file=path.name)
    if str(metadata.get("tokenizer.ggml.pre")) == "smollm":  # transformers does not know that it takes digits apart.
        backend, digits = tokenizer.backend_tokenizer, pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    return tokenizer
