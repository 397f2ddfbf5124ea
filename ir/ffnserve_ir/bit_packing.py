"""Packs codes of 2 to 8 bits, so that a shift and a mask take four of them out of a 32-bit word, one in each byte.

Those four are a quad. A code is cut into planes of 8, 4, 2 or 1 bits, with its low bits in the widest. A chunk is the
fewest codes that fill whole words in every plane, and is stored as each plane's words in turn. The first plane has the
codes in their own order, from each byte's low bits up, and so says which codes make each quad.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Plane(NamedTuple):
    bits: int
    low_bit: int  # of the code
    first_word: int  # of the chunk

    @property
    def quads(self) -> int:
        """In each word."""
        return 8 // self.bits

    @property
    def mask(self) -> int:
        return ((1 << self.bits) - 1) * 0x01010101


def chunk_codes(bits: int) -> int:
    return 32 // (bits & -bits)


def planes_of(bits: int) -> list[Plane]:
    lows = {size: bits // (2 * size) * 2 * size for size in (8, 4, 2, 1) if bits & size}
    return [Plane(size, low, low * chunk_codes(bits) // 32) for size, low in lows.items()]


def quad_order(bits: int, count: int) -> NDArray[Any]:
    """The places of `count` codes, quad by quad."""
    return np.arange(count).reshape(-1, 4, planes_of(bits)[0].quads).transpose(0, 2, 1).ravel()


def pack_codes(codes: NDArray[Any], bits: int) -> NDArray[Any]:
    """[..., codes] -> [..., bytes]. The codes must make whole chunks."""
    if bits == 8:
        return codes
    size, words = chunk_codes(bits), []
    quads = np.take(codes.reshape(-1, size), quad_order(bits, size), axis=1).view("<u4")
    for plane in planes_of(bits):
        fields = quads >> plane.low_bit & plane.mask
        words.append(sum(fields[:, place :: plane.quads] << place * plane.bits for place in range(plane.quads)))
    packed: NDArray[Any] = np.concatenate(words, axis=1)
    return packed.view(np.uint8).reshape(*codes.shape[:-1], -1)


def unpack_codes(packed: NDArray[Any], bits: int) -> NDArray[Any]:
    """[..., bytes] -> [..., codes]"""
    if bits == 8:
        return packed
    size = chunk_codes(bits)
    words = np.ascontiguousarray(packed).view("<u4").reshape(-1, size * bits // 32)
    quads = np.zeros((len(words), size // 4), "<u4")
    for plane in planes_of(bits):
        for quad in range(size // 4):
            word, place = divmod(quad, plane.quads)
            quads[:, quad] |= (words[:, plane.first_word + word] >> place * plane.bits & plane.mask) << plane.low_bit
    return np.take(quads.view(np.uint8), np.argsort(quad_order(bits, size)), axis=1).reshape(*packed.shape[:-1], -1)
