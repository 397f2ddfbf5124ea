"""Writes the Python that repeats what the page shows."""

from typing import Any, NamedTuple

# For each layer, what each edited neuron is multiplied by.
Scales = dict[str, dict[int, float]]

NEW_TOKENS = 12
# A checkpoint's own settings may sample, or penalise repeats.
GREEDY: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}

_SCRIPT = """\
import torch
from transformers import AutoTokenizer

from ffnserve import LocalClient, load_offloaded, remote_of

source = {source!r}
tokenizer = AutoTokenizer.from_pretrained({tokenizer}, trust_remote_code=False)
model = load_offloaded(source, LocalClient(source), {name!r}, dtype=torch.float32)
remote = remote_of(model)
inputs = tokenizer({text!r}, return_tensors="pt", return_token_type_ids=False)

with (
    torch.no_grad(),
{edits}):
    print(model(**inputs).logits[0, -1].softmax(-1)[{target}].item())  # the probability of {token!r}
    ids = model.generate(**inputs, {greedy})
    print(tokenizer.decode(ids[0], clean_up_tokenization_spaces=False))
"""


class Origin(NamedTuple):
    source: str  # This is a folder's whole path, a Hub id or ID@REVISION.
    is_folder: bool
    name: str  # The LocalClient serves it under this name.


def script(origin: Origin, text: str, target: int, token: str, scales: Scales) -> str:
    repository, _, revision = origin.source.partition("@")
    return _SCRIPT.format(
        source=origin.source,
        tokenizer=f"{repository!r}, revision={revision!r}" if revision and not origin.is_folder else "source",
        name=origin.name,
        text=text,
        edits="".join(f"    remote.edit({layer}, scale={factors!r}),\n" for layer, factors in scales.items()),
        target=target,
        token=token,
        greedy=", ".join(f"{name}={value!r}" for name, value in GREEDY.items()),
    )
