"""Small GGUF files, written with the gguf package."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

WIDTH, TOKENS = 256, ["Ġa", "b", "Ġ", "a", "1", "2", "12"]
DENSE = {"ffn_gate": "Q5_0", "ffn_up": "Q4_K", "ffn_down": "Q6_K"}
EXPERTS = {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q4_K", "ffn_down_exps": "Q6_K"}
SETTINGS = {
    "block_count": 2,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "attention.head_count": 4,
    "attention.head_count_kv": 4,
    "attention.layer_norm_rms_epsilon": 0.01,
}
MIXTURE = {"expert_count": 3, "expert_used_count": 2}


def random_tensor(kind, *shape, seed=0):
    """(bytes, type). A block's bytes are random, but for blocks whose weights would be huge, tiny or not finite."""
    random, kind = np.random.default_rng(seed), Type[kind]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if weights == 1:
        values = random.standard_normal(shape, np.float32) / (shape[-1] ** 0.5 if shape[1:] else 1)
        return gguf.quantize(values, kind), kind
    pool = random.integers(0, 256, (2000, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(pool, kind)).max(1)
    chosen = random.choice(pool[(peaks > 0.01) & (peaks < 0.2)], np.prod(shape) // weights)
    return chosen.reshape(*shape[:-1], -1), kind


def values(tensor):
    return torch.tensor(gguf.dequantize(*tensor))


def model_tensors(ffn=DENSE):
    kinds = {"token_embd": ("Q8_0", len(TOKENS), WIDTH), "output_norm": ("F32", WIDTH)}
    for layer in ("blk.0", "blk.1"):
        kinds |= {f"{layer}.{name}": ("F32", WIDTH) for name in ("attn_norm", "ffn_norm")}
        kinds |= {f"{layer}.attn_{name}": ("F16", WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
        kinds |= {
            f"{layer}.{name}": (kind, *([3] if "exps" in name else []), WIDTH, WIDTH) for name, kind in ffn.items()
        }
        if "ffn_down_exps" in ffn:
            kinds[f"{layer}.ffn_gate_inp"] = "F32", 3, WIDTH
    return {f"{name}.weight": random_tensor(*kind, seed=seed) for seed, (name, kind) in enumerate(kinds.items())}


def write(path, tensors, architecture="llama", settings=None, **options):
    """Gives the first file. A setting of None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (SETTINGS | (settings or {})).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(TOKENS)
    writer.add_token_merges(["Ġ a", "1 2"])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-00001-*"), default=path)


@torch.no_grad()
def with_dequantised_weights(model, path):
    """The judge of a Llama or a Granite: transformers' own model, holding what gguf.dequantize gives."""
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)

    def take(name):
        tensor = stored.pop(f"{name}.weight")
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    for name, weight in model.named_parameters():
        layer = f"blk.{name.split('.')[2]}"
        if name.endswith("experts.gate_up_proj"):
            found = torch.cat([take(f"{layer}.ffn_gate_exps"), take(f"{layer}.ffn_up_exps")], 1)
        elif ".block_sparse_moe." in name:
            found = take(f"{layer}.ffn_gate_inp" if ".router." in name else f"{layer}.ffn_down_exps")
        else:
            found = take(names.get_name(name.removesuffix(".weight")))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not a head's halves.
            half = model.config.hidden_size // model.config.num_attention_heads // 2
            found = found.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        weight.copy_(found)
    assert not stored
    return model
