"""Writes the Python that repeats what the page shows."""

from typing import Any, NamedTuple

from .attribution import TOP_K

# For each layer and position, what each edited neuron is multiplied by. The position None is every token.
Scales = dict[tuple[str, int | None], dict[int, float]]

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
{attribution}
with (
    torch.no_grad(),
{edits}):
    print(model(**inputs).logits[0, -1].softmax(-1)[{target}].item())  # the probability of {token!r}
    ids = model.generate(**inputs, {greedy})
    print(tokenizer.decode(ids[0], clean_up_tokenization_spaces=False))
"""

_ATTRIBUTION = """
with remote.record(top_k={top_k}, by="attribution") as seen:
    logits = model.requires_grad_(False)(**inputs).logits[0, -1]
    (logits[{target}] - logits.mean()).backward()
for layer, (neurons, attributions) in seen.items():  # each [1, tokens, {top_k}]
    print(layer, attributions[0].sum(-1).tolist())  # one row of the picture
"""


class Origin(NamedTuple):
    source: str  # This is a folder's whole path, a Hub id or ID@REVISION.
    is_folder: bool
    name: str  # The LocalClient serves it under this name.


def script(origin: Origin, text: str, target: int, token: str, scales: Scales, attributes: bool = False) -> str:
    repository, _, revision = origin.source.partition("@")
    return _SCRIPT.format(
        source=origin.source,
        tokenizer=f"{repository!r}, revision={revision!r}" if revision and not origin.is_folder else "source",
        name=origin.name,
        text=text,
        attribution=_ATTRIBUTION.format(top_k=TOP_K, target=target) if attributes else "",
        edits="".join(_edit(layer, position, factors) for (layer, position), factors in scales.items()),
        target=target,
        token=token,
        greedy=", ".join(f"{name}={value!r}" for name, value in GREEDY.items()),
    )


def _edit(layer: str, position: int | None, factors: dict[int, float]) -> str:
    where = "" if position is None else f", positions=[{position}]"
    return f"    remote.edit({layer}, scale={factors!r}{where}),\n"
