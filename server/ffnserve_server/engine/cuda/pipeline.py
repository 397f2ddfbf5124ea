"""Moves batches through one card. While one computes, the next uploads and the last downloads.

All sessions share one compute stream, so their kernels run in the order in which they were queued. That alone makes it
safe for batches to share the arena and the scratch buffers, and so a process has only one pipeline for each card.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import LifoQueue
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from ..device import ONNX_TYPES, Array, Weights
from .driver import Card, Stream
from .lane import Lane, size_class
from .pinned import PinnedPool
from .route import Launch, Region, Route
from .sessions import PROVIDER, EdgeSessions, open_on_stream

LANES = 3
# The host sleeps through a batch of this many tokens, so that three lanes do not keep three cores spinning.
_SLEEP_TOKENS = 256
_SCRATCH: list[Region] = [region for region in Region if region not in (Region.INPUT, Region.OUTPUT)]


class Work(NamedTuple):
    """One batch."""

    route: Route
    pieces: list[Array]
    extras: Mapping[str, Array]


class _Buffer(NamedTuple):
    owner: ort.OrtValue | None
    address: int
    size: int


_NO_BUFFER = _Buffer(None, 0, 0)


class Pipeline:
    def __init__(self, card: Card, max_bytes: int | None) -> None:
        self.card, self.max_bytes = card, max_bytes
        card.activate()
        self.pinned = PinnedPool(card.allocate_pinned)
        # onnxruntime prepares a new session on CUDA's default stream, and may use the arena for that.
        self._compute = Stream(ordered_with_default=True)
        self._queueing = threading.Lock()  # A batch's kernels go on the compute stream with no other's between them.
        self._pausing = threading.Lock()  # Two threads that each held some lanes would wait for each other.
        self._idle_lanes: LifoQueue[Lane] = LifoQueue()  # Batches that come one at a time reuse one lane's bindings.
        for _ in range(LANES):
            self._idle_lanes.put(Lane(card, self.pinned))
        self._arena = ort.OrtMemoryInfo(
            "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, card.index, ort.OrtMemType.DEFAULT
        )
        limits = ort.OrtArenaCfg({"max_mem": max_bytes} if max_bytes else {})
        ort.create_and_register_allocator_v2(PROVIDER, self._arena, {}, limits)
        self._scratch = dict.fromkeys(_SCRATCH, _NO_BUFFER)
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.edges = EdgeSessions.open(card.index, self._compute.handle)

    def open(self, graph: bytes, weights: Weights, tf32: bool) -> ort.InferenceSession:
        return open_on_stream(graph, weights, self.card.index, self._compute.handle, tf32)

    def run(self, work: Work) -> Array:
        """Up to LANES threads may be in here at once."""
        lane = self._idle_lanes.get()
        try:
            downloaded = self._start(lane, work)
        finally:
            try:
                self._finish(lane, work)
            finally:
                self._idle_lanes.put(lane)
        return work.route.unpack(downloaded)

    def run_together(self, works: Sequence[Work]) -> list[Array]:
        """Puts a batch on each lane before it waits for any."""
        downloads = []
        with self._all_lanes() as lanes, ExitStack() as in_flight:
            for lane, work in zip(lanes, works, strict=True):
                in_flight.callback(self._finish, lane, work)
                downloads.append(self._start(lane, work))
        return [work.route.unpack(downloaded) for work, downloaded in zip(works, downloads, strict=True)]

    def _start(self, lane: Lane, work: Work) -> Array:
        route = work.route
        self.card.activate()
        lane.reserve(route)
        lane.upload(route, work.pieces, work.extras)
        with self._queueing:
            self._compute.wait_for(lane.stream)
            try:
                for launch in self._bound_launches(lane, route):
                    launch()
            except BaseException:
                # If memory ran out, what this batch did get must not starve the next.
                self._scratch = dict.fromkeys(_SCRATCH, _NO_BUFFER)
                raise
            finally:
                lane.stream.wait_for(self._compute)
        return lane.download(route)

    def _finish(self, lane: Lane, work: Work) -> None:
        """This is a batch's one wait. A batch that failed needs it too, since part of it may have been queued."""
        lane.stream.synchronize(sleep=work.route.tokens >= _SLEEP_TOKENS)
        lane.held.clear()

    def _bound_launches(self, lane: Lane, route: Route) -> list[Callable[[], None]]:
        for region in _SCRATCH:
            if route.sizes[region] > self._scratch[region].size:
                self._grow_scratch(region, size_class(route.sizes[region]))
        addresses = lane.addresses + [buffer.address for buffer in self._scratch.values()]
        kept = route.bound.get(lane)
        if kept is None or kept[0] != addresses:
            kept = route.bound[lane] = addresses, [self._bind(launch, addresses) for launch in route.launches]
        return kept[1]

    def _bind(self, launch: Launch, addresses: list[int]) -> Callable[[], None]:
        binding = launch.session.io_binding()
        for name, place in (*launch.inputs.items(), ("y", launch.output)):
            bind = binding.bind_output if name == "y" else binding.bind_input
            address = addresses[place.region] + place.offset
            bind(name, "cuda", self.card.index, ONNX_TYPES[place.dtype], place.shape, address)
        # The public `run_with_iobinding` first makes checks in Python, which take ten times as long as the call.
        return partial(launch.session._sess.run_with_iobinding, binding._iobinding, self._run_options)

    def _grow_scratch(self, region: Region, size: int) -> None:
        self._scratch[region] = _NO_BUFFER  # The arena can then count the old buffer as part of the new.
        owner = ort.OrtValue.ortvalue_from_shape_and_type([size], np.uint8, memory_info=self._arena)
        self._scratch[region] = _Buffer(owner, owner.data_ptr(), size)

    @contextmanager
    def _all_lanes(self) -> Iterator[list[Lane]]:
        with self._pausing:
            lanes = [self._idle_lanes.get() for _ in range(LANES)]
            try:
                yield lanes
            finally:
                for lane in reversed(lanes):
                    self._idle_lanes.put(lane)
