"""Finds the GPT-2 neurons that most push a prompt toward " basketball", and silences them through the server.

Needs the extras cpu, export and transformers, and downloads GPT-2 (550 MB).
"""

from contextlib import ExitStack

import torch
from serving import serving
from transformers import AutoModelForCausalLM, AutoTokenizer

from ffnserve import Client, offload

SOURCE, PROMPT, ANSWER, SILENCED = "openai-community/gpt2", "Michael Jordan plays the sport of", " basketball", 10

tokenizer, model = AutoTokenizer.from_pretrained(SOURCE), AutoModelForCausalLM.from_pretrained(SOURCE)
inputs, (answer,) = tokenizer(PROMPT, return_tensors="pt"), tokenizer.encode(ANSWER)


def probability():
    return model(**inputs).logits[0, -1].softmax(-1)[answer].item()


with serving(SOURCE) as url, torch.no_grad():
    client, received = Client(url), {}
    remote = offload(model, client, "gpt2")
    for layer, block in enumerate(model.transformer.h):
        block.mlp.register_forward_pre_hook(lambda _, given, layer=layer: received.update({layer: given[0][0, -1]}))
    before = probability()

    # A neuron's push is its activation, times how far what it writes points at the answer and not at any other token.
    direction = (model.lm_head.weight[answer] - model.lm_head.weight.mean(0)) * model.transformer.ln_f.weight
    pushes = []
    for layer, x in received.items():
        indices, values = client.neurons("gpt2", x, layer, "mlp", top_k=100)
        for index, value in zip(indices.tolist(), values.tolist(), strict=True):
            writes = torch.tensor(client.neuron("gpt2", index, layer)["writes"])
            pushes.append((value * ((writes - writes.mean()) @ direction).item(), layer, index))

    with ExitStack() as edits:
        for push, layer, index in sorted(pushes, reverse=True)[:SILENCED]:
            print(f"layer {layer}, neuron {index}: pushes by {push:.1f}")
            edits.enter_context(remote.edit(layer, {index: 0.0}))
        print(f"P({ANSWER!r}) is {before:.1%}, and {probability():.1%} with these {SILENCED} neurons silenced")
