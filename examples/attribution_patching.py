"""Estimates what patching each FFN neuron would do to an answer, from one backward pass, and then tries the best.

A neuron's estimate is (its activation on the other prompt - its activation on this one) times its gradient.
Needs the extras cpu, export and transformers, and downloads SmolLM2 (270 MB).
"""

from contextlib import ExitStack

import torch
from serving import serving
from transformers import AutoTokenizer

from ffnserve import Client, load_offloaded, remote_of

SOURCE, NAME, PATCHED = "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct", 10
PROMPTS, ANSWERS = ("The capital of France is", "The capital of Italy is"), (" Paris", " Rome")

tokenizer = AutoTokenizer.from_pretrained(SOURCE)
this, other = (tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS)
(right,), (wrong,) = map(tokenizer.encode, ANSWERS)


def margin(inputs):
    logits = model(**inputs).logits[0, -1]
    return logits[right] - logits[wrong]


def recorded(inputs, by):
    """Every neuron's value: [layers, tokens, neurons]."""
    with remote.record(top_k=model.config.intermediate_size, by=by) as seen:
        margin(inputs).backward()
    return torch.cat([torch.zeros_like(values).scatter(-1, indices, values) for indices, values in seen.values()])


with serving(SOURCE) as url:
    model = load_offloaded(SOURCE, Client(url), NAME, dtype=torch.float32).requires_grad_(False)
    model.enable_input_require_grads()
    remote = remote_of(model)
    own, patches = recorded(this, "activation"), recorded(other, "activation")
    gradients = (recorded(this, "attribution") / own).nan_to_num(0, 0, 0)
    estimates = (patches - own) * gradients

    best = estimates.flatten().topk(PATCHED, largest=False)
    places = torch.stack(torch.unravel_index(best.indices, estimates.shape), dim=1).tolist()
    with torch.no_grad(), ExitStack() as edits:
        before = margin(this)
        for (layer, position, index), estimate in zip(places, best.values, strict=True):
            print(f"layer {layer}, token {position}, neuron {index}: estimated at {estimate:+.2f}")
            edits.enter_context(remote.edit(layer, {index: patches[layer, position, index]}, positions=[position]))
        print(f"{ANSWERS[0]!r} leads {ANSWERS[1]!r} by {before:+.2f}, and by {margin(this):+.2f} with these patched")
