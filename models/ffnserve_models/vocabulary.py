"""Which tokens a neuron promotes, were its output to go straight to the model's last layer.

Geva et al., "Transformer Feed-Forward Layers Build Predictions by Promoting Concepts in the Vocabulary Space":
https://arxiv.org/abs/2203.14680
"""

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from .checkpoint import Checkpoint
from .feed_forward import Block
from .files import CheckpointError
from .mixture import MixtureOfExperts

_HEADS = ("lm_head", "embed_out")
_EMBEDDINGS = ("wte", "embed_tokens", "shared", "word_embeddings", "tok_embeddings")
_NEURONS_AT_ONCE = 256


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, tensors = checkpoint, checkpoint.tensors
        modules = (*_HEADS, *(_EMBEDDINGS if checkpoint.config.get("tie_word_embeddings", True) else ()))
        found = [name for module in modules for name in tensors.locations if f".{name}".endswith(f".{module}.weight")]
        if not found:
            raise CheckpointError(
                f"--vocab needs a language model's output weights, and {checkpoint.files.label} has none"
            )
        path = checkpoint.files.get("tokenizer.json")
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise CheckpointError(f"tokenizer.json of {checkpoint.files.label} cannot be read: {error}") from error
        self._matrix = tensors[found[0]][: tokenizer.get_vocab_size()]
        ids = [[number] for number in range(len(self._matrix))]
        self.tokens: list[str] = tokenizer.decode_batch(ids, skip_special_tokens=False)

    def promoted(self, layer: str, block: nn.Module, count: int) -> tuple[Tensor, Tensor] | None:
        """Scores and token ids, each [neurons, count]. None for an encoder's layer, which never reaches the output."""
        assert isinstance(block, Block)
        if layer.startswith("encoder."):
            return None
        mlps = block.mlp._every_expert() if isinstance(block.mlp, MixtureOfExperts) else [block.mlp]
        best = [found for mlp in mlps for found in self._best(layer, block, mlp.down_proj.weight.T, count)]
        return torch.cat([values for values, _ in best]), torch.cat([indices for _, indices in best])

    def _best(self, layer: str, block: Block, writes: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
        """`writes` is [neurons, d_model]."""
        if writes.shape[1] != self._matrix.shape[1]:
            raise CheckpointError("--vocab needs a model whose layers are as wide as its embeddings")
        # A norm's division is the same for every token of the vocabulary, so only its centring and gain count.
        for gain in (block.output_norm and block.output_norm.weight, self._checkpoint.final_gain(layer)):
            if gain is not None:
                writes = (writes - writes.mean(1, keepdim=True) * (self._checkpoint.family.norm == "layer")) * gain
        return [(some @ self._matrix.T).topk(min(count, len(self.tokens))) for some in writes.split(_NEURONS_AT_ONCE)]
