"""Moves batches through one card. While one computes, the next uploads and the last downloads.

All sessions share one compute stream, so their kernels run in the order in which they were queued. That alone makes it
safe for batches to share the arena and the scratch buffers, and so a process has only one pipeline for each card.
"""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from queue import LifoQueue
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from ..device import Array
from ..onnx.builder import DType, OnnxModel
from .binding import Binding, Placement, Ports, Region, Session
from .driver import Card, Stream
from .edges import Edges
from .lane import Lane, size_class
from .pinned import PinnedPool
from .schedule import Schedule
from .sessions import PROVIDER, open_on_stream

LANES = 3
# The host sleeps through a batch of this many tokens, so that three lanes do not keep three cores spinning.
_SLEEP_TOKENS = 256
_SCRATCH = (Region.EVEN, Region.ODD, Region.WATCHED)


class Work(NamedTuple):
    """One batch."""

    schedule: Schedule
    pieces: list[Array]
    extras: Mapping[str, Array]


class _Buffer(NamedTuple):
    owner: ort.OrtValue | None
    address: int
    size: int


_NO_BUFFER = _Buffer(None, 0, 0)


class _Weights:
    """One allocation, since the driver rounds each large one up to 2 MiB. A batch holds it until its wait is over."""

    def __init__(self, card: Card, stream: Stream, arrays: Mapping[str, tuple[Array, DType]]) -> None:
        self.placements, used = dict[str, Placement](), 0
        for name, (array, dtype) in arrays.items():
            self.placements[name] = Placement.after(Region.WEIGHTS, used, array.shape, dtype)
            used = self.placements[name].end
        card.activate()
        self.address = card.allocate(used)
        weakref.finalize(self, card.free, self.address).atexit = False
        for name, (array, dtype) in arrays.items():
            converted = np.ascontiguousarray(array, dtype)
            stream.upload(self.address + self.placements[name].offset, converted.ctypes.data, converted.nbytes)
            stream.synchronize(sleep=False)  # Nothing else orders this stream with the compute stream.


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
        self._loading, self._loading_stream = threading.Lock(), Stream()
        # Each session makes cuBLAS handles of its own, so layers share those that hold no weights.
        self._shared = weakref.WeakValueDictionary[tuple[bytes, bool], ort.InferenceSession]()
        self.edges = Edges(lambda model: self.open([model], tf32=False)[0])

    def open(self, models: Sequence[OnnxModel], tf32: bool) -> list[Session]:
        """Opens one layer's models, and puts their weights on the card."""
        arrays = {name: weight for model in models for name, weight in model.weight_inputs.items()}
        index, sessions = self.card.index, []
        with self._loading:
            weights = _Weights(self.card, self._loading_stream, arrays) if arrays else None
            for model in models:
                key = model.proto.SerializeToString(), tf32
                session = self._shared.get(key) or open_on_stream(model, index, self._compute.handle, tf32)
                if not model.weights:
                    self._shared[key] = session
                binding = None
                if weights and model.weight_inputs:
                    binding, placed = Binding(session, index, weights), weights.placements
                    binding.bind(
                        Ports({name: placed[name] for name in model.weight_inputs}, {}), [weights.address] * len(Region)
                    )
                sessions.append(Session(session, index, binding))
        return sessions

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
        return work.schedule.unpack(downloaded)

    def run_together(self, works: Sequence[Work]) -> list[Array]:
        """Puts a batch on each lane before it waits for any."""
        downloads = []
        with self._all_lanes() as lanes, ExitStack() as in_flight:
            for lane, work in zip(lanes, works, strict=True):
                in_flight.callback(self._finish, lane, work)
                downloads.append(self._start(lane, work))
        return [work.schedule.unpack(downloaded) for work, downloaded in zip(works, downloads, strict=True)]

    def _start(self, lane: Lane, work: Work) -> Array:
        schedule = work.schedule
        self.card.activate()
        lane.reserve(schedule)
        lane.upload(schedule, work.pieces, work.extras)
        with self._queueing:
            self._compute.wait_for(lane.stream)
            try:
                addresses = lane.addresses + self._scratch_addresses(schedule)
                for binding, ports in schedule.launches:
                    binding.launch(ports, addresses, self._run_options)
            except BaseException:
                # If memory ran out, what this batch did get must not starve the next.
                self._scratch = dict.fromkeys(_SCRATCH, _NO_BUFFER)
                raise
            finally:
                lane.stream.wait_for(self._compute)
        return lane.download(schedule)

    def _finish(self, lane: Lane, work: Work) -> None:
        """This is a batch's one wait. A batch that failed needs it too, since part of it may have been queued."""
        lane.stream.synchronize(sleep=work.schedule.tokens >= _SLEEP_TOKENS)
        lane.held.clear()

    def _scratch_addresses(self, schedule: Schedule) -> list[int]:
        for region in _SCRATCH:
            if schedule.sizes[region] > self._scratch[region].size:
                self._grow_scratch(region, size_class(schedule.sizes[region]))
        return [buffer.address for buffer in self._scratch.values()]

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
