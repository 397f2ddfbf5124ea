"""What transformers itself feeds to, and gets from, each FFN. The names here are those of its modules in memory."""

from collections import defaultdict

import torch

# model_type: (stacks, where the block starts, where the MLP starts, where the MLP ends); "" is the layer itself.
LLAMA = ({"": "layers"}, "post_attention_layernorm", "mlp", "mlp")
BERT = ({"": "encoder.layer"}, "intermediate", "intermediate", "output.dense")
JUDGES = {
    "gpt2": ({"": "h"}, "ln_2", "mlp", "mlp"),
    "bert": BERT,
    "llama": LLAMA,
}


def observe(model, **inputs):
    """{(layer, part): (input, output)}, from one ordinary forward pass."""
    stacks, block_start, mlp_start, mlp_end = JUDGES[model.config.model_type]
    seen, hooks = defaultdict(lambda: [None, None]), []

    def watch(module, key, side):
        def record(_, arguments, output):
            value = (arguments, output)[side]
            value = value[0] if isinstance(value, tuple) else value
            seen[key][side] = value.detach().reshape(-1, value.shape[-1]).numpy().copy()

        hooks.append(module.register_forward_hook(record))

    for stack, path in stacks.items():
        for number, layer in enumerate(model.base_model.get_submodule(path)):
            name = f"{stack}.{number}".lstrip(".")
            watch(layer.get_submodule(block_start), (name, "block"), 0)
            watch(layer, (name, "block"), 1)
            watch(layer.get_submodule(mlp_start), (name, "mlp"), 0)
            watch(layer.get_submodule(mlp_end), (name, "mlp"), 1)
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return dict(seen)
