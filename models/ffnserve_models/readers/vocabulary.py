"""What it takes to tell which tokens a neuron promotes, were its output to go straight to the model's last layer.

Geva et al., "Transformer Feed-Forward Layers Build Predictions by Promoting Concepts in the Vocabulary Space":
https://arxiv.org/abs/2203.14680
"""

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ..blocks.feed_forward import Block
from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint
from .sources.files import CheckpointError, Files

_HEADS = ("lm_head", "embed_out")
_EMBEDDINGS = ("wte", "embed_tokens", "shared", "word_embeddings", "tok_embeddings")


class Vocabulary:
    """`matrix` is [tokens, d_model], in the type in which the checkpoint has it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, tensors, label = checkpoint, checkpoint.tensors, checkpoint.files.label
        modules = (*_HEADS, *(_EMBEDDINGS if checkpoint.config.get("tie_word_embeddings", True) else ()))
        found = [name for module in modules for name in tensors.locations if f".{name}".endswith(f".{module}.weight")]
        if isinstance(checkpoint, GgufCheckpoint):
            found = [name for name in ("output.weight", "token_embd.weight") if name in tensors]
        if not found:
            raise CheckpointError(f"--vocab needs a language model's output weights, and {label} has none")
        if checkpoint.family.mixture and checkpoint.family.mixture.norms:
            raise CheckpointError(f"--vocab needs neurons that share one way to the output; those of {label} have two")
        for name in checkpoint.adapter.names if checkpoint.adapter else ():
            if {*modules, checkpoint.family.final_norm} & set(name.split(".")):
                raise CheckpointError(f"--vocab needs the base model's output weights, and the adapter has {name}")
        tokens = checkpoint.tokens() if isinstance(checkpoint, GgufCheckpoint) else _tokens(checkpoint.files)
        self.matrix = tensors.as_stored(found[0])[: len(tokens)]
        tensors.widened(found[0], self.matrix[:1])  # It refuses a quantised matrix.
        self.tokens = tokens[: len(self.matrix)]
        self.is_centred = checkpoint.family.norm == "layer"

    def gains(self, layer: str, block: nn.Module) -> Tensor | None:
        """[norms, d_model], of those between the MLP and the output. None for an encoder, which never reaches it."""
        assert isinstance(block, Block)
        if layer.startswith("encoder."):
            return None
        if block.mlp.d_out != self.matrix.shape[1]:
            raise CheckpointError("--vocab needs a model whose layers are as wide as its embeddings")
        gains = (block.output_norm and block.output_norm.weight, self._checkpoint.final_gain(layer))
        return torch.cat([torch.empty(0, block.mlp.d_out), *(gain[None] for gain in gains if gain is not None)])


def _tokens(files: Files) -> list[str]:
    path = files.get("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise CheckpointError(f"tokenizer.json of {files.label} cannot be read: {error}") from error
    ids = [[number] for number in range(tokenizer.get_vocab_size())]
    tokens: list[str] = tokenizer.decode_batch(ids, skip_special_tokens=False)
    return tokens
