"""Turns text into what one FFN layer really receives."""

from typing import Any

import torch
import transformers

from ffnserve_ir.selection import select_layers
from ffnserve_models.readers.families.places import locate
from ffnserve_models.readers.families.table import family_of
from ffnserve_models.readers.sources.files import Files

from ..client.packing import Array


class _CapturedError(Exception):
    """Ends the forward pass early."""


def capture(source: str, text: str, layer: str, part: str) -> tuple[list[str], Array]:
    """The tokens, and their rows [tokens, d_in]. A decoder reads the text too, after its start token."""
    files = Files(source)
    family, location = family_of(files.read_json("config.json"), files.label), files.for_transformers()
    transformers.logging.set_verbosity_error()
    model: Any = transformers.AutoModel.from_pretrained(**location, dtype=torch.float32)
    if model.main_input_name != "input_ids" or layer.startswith("vision."):
        raise ValueError(f"layer {layer} of a {model.config.model_type} model does not read text")
    places = locate(family, [f"{path}.weight" for path, _ in model.named_modules()], files.label)
    chosen = select_layers(list(places), layer)
    if len(chosen) > 1:
        raise ValueError(f"--layer is {layer}; name one layer")
    prefix, stack, projections, is_mixture = places[chosen[0]]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(**location)
    ids = tokenizer(text)["input_ids"]
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", len(ids))
    if not 0 < len(ids) <= min(longest, tokenizer.model_max_length):
        raise ValueError(
            f"the text has {len(ids)} tokens; the model takes 1 to {min(longest, tokenizer.model_max_length)}"
        )
    inputs = {"input_ids": torch.tensor([ids])}
    if stack.name == "decoder":
        ids = [model.config.decoder_start_token_id, *ids[:-1]]
        inputs["decoder_input_ids"] = torch.tensor([ids])

    def stop(_: object, arguments: tuple[torch.Tensor, ...]) -> None:
        raise _CapturedError(arguments[0].reshape(len(ids), -1).numpy())

    first = projections.up.partition(".")[0] if is_mixture else projections.up  # A router may have a norm of its own.
    entrance = family.input_norm if part == "block" and family.input_norm else first
    model.get_submodule(prefix + entrance).register_forward_pre_hook(stop)
    try:
        with torch.no_grad():
            (model.text_model if stack.name == "text" else model)(**inputs)
    except _CapturedError as captured:
        return [tokenizer.decode([token]) for token in ids], captured.args[0]
    raise ValueError(f"the text never reached layer {layer}")
