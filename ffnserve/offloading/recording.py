"""The activations that a model's layers had inside `with remote.record()`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..client.client import Neurons
from .passes import Pass


class Recorder:
    """One layer's recording. A pass that continues from a cache adds its tokens, and any other starts again."""

    def __init__(self, choice: dict[str, Any]) -> None:
        self.choice = choice
        self.pieces: list[tuple[int, Neurons]] = []  # Each has the number of tokens before it.

    def add(self, tokens: Pass, indices: Tensor, values: Tensor) -> None:
        """[batch * tokens, count] twice"""
        if not tokens.is_whole:
            raise ValueError("recording needs the FFN to see all tokens at once; set chunk_size_feed_forward to 0")
        # Assisted decoding takes tokens back out of the cache.
        kept = [
            (start, Neurons(*(each[:, : tokens.cached - start] for each in piece)))
            for start, piece in self.pieces
            if start < tokens.cached and len(piece.indices) == tokens.batch
        ]
        shape = tokens.batch, tokens.tokens, -1
        self.pieces = [*kept, (tokens.cached, Neurons(indices.reshape(shape), values.reshape(shape)))]


class Recording(Mapping[int | str, Neurons]):
    """Maps each layer that has run to its `indices` and `values`, which are each [batch, tokens, count]."""

    def __init__(self, recorders: dict[str, Recorder]) -> None:
        self._recorders = recorders

    def __getitem__(self, layer: int | str) -> Neurons:
        if not (pieces := [piece for _, piece in self._recorders[str(layer)].pieces]):
            raise KeyError(f"layer {layer} has not run since the recording began")
        return Neurons(*(torch.cat(each, dim=1) for each in zip(*pieces, strict=True)))

    def __iter__(self) -> Iterator[int | str]:
        return (int(name) if name.isdigit() else name for name, recorder in self._recorders.items() if recorder.pieces)

    def __len__(self) -> int:
        return sum(1 for _ in self)
