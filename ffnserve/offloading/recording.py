"""The activations, or the attributions, that a model's layers had inside `with remote.record()`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..client.client import Neurons
from .function import RemoteFunction
from .passes import Pass, is_continuous_batch


@dataclass(eq=False)
class Piece:
    """One pass's share of a recording."""

    batch: int
    start: int  # This many tokens came before it.
    kept: int
    neurons: Neurons | None = None

    def read(self, function: RemoteFunction, x: Tensor, choice: dict[str, Any], grad_y: Tensor | None = None) -> None:
        found = function.neurons(x, grad_y, choice)
        self.neurons = Neurons(*(each.reshape(self.batch, -1, each.shape[-1]) for each in found))


class Recorder:
    """One layer's recording. A pass that continues from a cache adds its tokens, and any other starts again."""

    def __init__(self, choice: dict[str, Any], needs_gradient: bool) -> None:
        self.choice, self.needs_gradient = choice, needs_gradient
        self.pieces: list[Piece] = []
        self._cache: Any = None

    def begin(self, tokens: Pass) -> Piece:
        if not tokens.is_whole:
            raise ValueError("recording needs the FFN to see all tokens at once; set chunk_size_feed_forward to 0")
        if is_continuous_batch():
            raise ValueError("recording needs a row for each sequence, which generate_batch has not; use generate")
        self._keep(tokens.cached)
        piece, self._cache = Piece(tokens.batch, tokens.cached, tokens.tokens), tokens.cache
        self.pieces = [*(each for each in self.pieces if each.batch == tokens.batch), piece]
        return piece

    def close(self) -> None:
        self.result()
        self._cache = None

    def result(self) -> list[Neurons]:
        """Empty until every pass has been read."""
        if self._cache is not None and (cached := int(self._cache.get_seq_length())):
            self._keep(cached)
        read = [Neurons(*(each[:, : piece.kept] for each in piece.neurons)) for piece in self.pieces if piece.neurons]
        return read if len(read) == len(self.pieces) else []

    def _keep(self, count: int) -> None:
        """Assisted decoding takes the tokens that it rejects back out of the cache."""
        self.pieces = [piece for piece in self.pieces if piece.start < count]
        for piece in self.pieces:
            piece.kept = min(piece.kept, count - piece.start)


class Recording(Mapping[int | str, Neurons]):
    """Maps each layer that has run to its `indices` and `values`, which are each [batch, tokens, count]."""

    def __init__(self, recorders: dict[str, Recorder]) -> None:
        self._recorders = recorders

    def __getitem__(self, layer: int | str) -> Neurons:
        if not (pieces := self._recorders[str(layer)].result()):
            raise KeyError(f"layer {layer} has not run since the recording began, or no backward pass has reached it")
        return Neurons(*(torch.cat(each, dim=1) for each in zip(*pieces, strict=True)))

    def __iter__(self) -> Iterator[int | str]:
        return (int(name) if name.isdigit() else name for name, each in self._recorders.items() if each.result())

    def __len__(self) -> int:
        return sum(1 for _ in self)
