"""What one batch in flight has to itself: a stream for its copies, and the memory at both ends of them."""

from collections.abc import Mapping

import numpy as np

from ..device import Array
from .binding import Region
from .driver import Card, Stream
from .pinned import PinnedPool
from .schedule import Schedule

# Pieces of this size cross the bus from where they are. Smaller ones are joined in pinned memory, to save calls.
_OWN_COPY_BYTES = 1 << 17


def size_class(size: int) -> int:
    """Buffers on the card only grow, and they double, so that they soon stop growing."""
    return max(1 << 18, 1 << (size - 1).bit_length())


class Lane:
    """Its memory is not from onnxruntime's arena, which hands out blocks that queued kernels are still to use."""

    def __init__(self, card: Card, pinned: PinnedPool) -> None:
        self._card, self._pinned = card, pinned
        self.stream = Stream()
        self.addresses, self._sizes = [0, 0], [0, 0]  # These are of the input region and the output region.
        self.held: list[Array] = []  # Queued copies still need this memory of the host's.

    def reserve(self, schedule: Schedule) -> None:
        for region in (Region.INPUT, Region.OUTPUT):
            if schedule.sizes[region] > self._sizes[region]:
                # The old buffer goes last, so that a card with no room left still serves the batches that it did.
                old, size = self.addresses[region], size_class(schedule.sizes[region])
                self.addresses[region], self._sizes[region] = self._card.allocate(size), size
                if old:
                    self._card.free(old)

    def upload(self, schedule: Schedule, pieces: list[Array], extras: Mapping[str, Array]) -> None:
        self._upload_joined(schedule.x.offset, pieces)
        for name, place in schedule.extras.items():
            self._upload_joined(place.offset, [extras[name]])

    def download(self, schedule: Schedule) -> Array:
        """The bytes that will hold the output region, once the stream has been waited for."""
        block = self._pinned.take(schedule.sizes[Region.OUTPUT], may_grow=True)
        self.held.append(block)
        self.stream.download(block.ctypes.data, self.addresses[Region.OUTPUT], len(block))
        return block

    def _upload_joined(self, offset: int, pieces: list[Array]) -> None:
        size = sum([piece.nbytes for piece in pieces])
        if not size:
            return
        if size < len(pieces) * _OWN_COPY_BYTES:
            shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
            staged = np.ndarray(shape, pieces[0].dtype, self._pinned.take(size, may_grow=True))
            pieces = [np.concatenate(pieces, out=staged)]
        address = self.addresses[Region.INPUT] + offset
        for piece in map(np.ascontiguousarray, pieces):
            self.held.append(piece)
            self.stream.upload(address, piece.ctypes.data, piece.nbytes)
            address += piece.nbytes
