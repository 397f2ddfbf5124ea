"""Builds one block at a time from a GGUF model, as from a transformers checkpoint."""

import re
from typing import Any

from tokenizers import decoders
from torch import nn

from ..checkpoint import Checkpoint
from ..digests import rounded_digests
from ..families.family import Family
from ..families.places import in_layers
from ..sources.files import CheckpointError
from .architectures import describe
from .files import GgufFiles
from .header import Strings
from .tensors import FLOATS, GgufTensors

# A layer's tensors that are part of its MLP, and those that are no part of its FFN. Any other must be read.
_MLP = re.compile(r"ffn_(?!norm\.).*|exp_probs_b\.bias")
_ELSEWHERE = re.compile(r"(cross_)?attn_.*|(ssm_|shortconv\.|indexer\.|rope_).*|post_attention_norm\.weight")
# Gemma 4's branch for each layer's own input, before which the block ends.
_PER_LAYER_INPUT = re.compile(r"(inp_gate|proj|post_norm|layer_output_scale)\.weight")


class GgufCheckpoint(Checkpoint):
    tensors: GgufTensors

    def __init__(self, files: GgufFiles) -> None:
        self.tensors = GgufTensors(files)
        metadata = self.tensors.metadata
        if (kind := str(metadata.get("general.type", "model"))) != "model":
            raise CheckpointError(f"{files.label} is a GGUF file of type {kind[:100]!r}; give the model's own file")
        self.architecture = str(metadata.get("general.architecture"))[:100]
        start = f"{self.architecture}."
        self.settings = {key.removeprefix(start): value for key, value in metadata.items() if key.startswith(start)}
        super().__init__(files)
        self._names = {layer: dict[str, str]() for layer in self.layers}
        for within in in_layers(self.family, self.tensors.locations):
            self._names.get(within.layer, {})[within.prefix + within.rest] = within.rest
        experts = self.config.get("num_local_experts")
        for name in (name for layer in self.layers for name in self.mlp_tensors(layer)):
            self.tensors.check_type(name)
            if "_exps." in name and (count := self.tensors.infos[name].shape[0]) != experts:
                raise CheckpointError(f"{name} of {files.label} has {count} experts, and its expert_count is {experts}")

    def read(self, layer: str) -> nn.Module:
        block = super().read(layer)
        known = [_ELSEWHERE, _PER_LAYER_INPUT] if self.config.get("hidden_size_per_layer_input") else [_ELSEWHERE]
        names = self._names[layer].items()
        self.tensors.refuse_unused(name for name, rest in names if not any(each.fullmatch(rest) for each in known))
        return block

    def mlp_tensors(self, layer: str) -> list[str]:
        return [name for name, rest in self._names[layer].items() if _MLP.fullmatch(rest)]

    def is_beyond_layers(self, name: str) -> bool:
        """Whether a tensor is of a layer that predicts further tokens, which transformers does not run."""
        return any(within.layer not in self._names for within in in_layers(self.family, [name]))

    def weight_digests(self, layer: str) -> dict[str, str] | None:
        names = self.mlp_tensors(layer)
        if any(self.tensors.infos[name].type not in FLOATS for name in names):
            return None
        return rounded_digests(piece for name in names for piece in self.tensors.in_pieces(name))

    def tokens(self) -> list[str]:
        """The text of each token."""
        tokens, kind = (self.tensors.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "model"))
        if not isinstance(tokens, Strings):
            raise CheckpointError(f"{self.files.label} has no list of tokens")
        pieces = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        decoder = decoders.ByteLevel() if str(kind) == "gpt2" else pieces
        return [decoder.decode([token]) for token in tokens.read()]

    def _describe(self) -> tuple[dict[str, Any], Family]:
        return describe(self.architecture, self.settings, self.tensors.locations, self.files.label)

    def _open_tensors(self) -> GgufTensors:
        return self.tensors
