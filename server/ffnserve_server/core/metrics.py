"""One worker's counts, as plain numbers that cost a request almost nothing and that add up across workers."""

import mmap
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import numpy as np

from ..engine import Array

# The names are public: operators' dashboards and alerts use them. See `full_name`.
FAMILIES = {
    "requests": ("counter", "Inference requests, by outcome: ok, disconnected, or an error code"),
    "request_seconds": ("histogram", "From the first byte of an admitted request to the last of its reply"),
    "tokens": ("counter", "Tokens computed for requests that succeeded"),
    "expert_tokens": ("counter", "Tokens that each expert of a mixture has computed, with --expert-metrics"),
    "batch_tokens": ("histogram", "Tokens in a batch"),
    "queue_seconds": ("histogram", "From a request being queued to its first batch"),
    "compute_seconds": ("histogram", "The time of a batch on the device"),
    "device_busy_seconds": ("counter", "Time spent running batches"),
    "loop_busy_seconds": ("counter", "CPU time of the thread that reads, parses and answers requests"),
    "pending_bytes": ("gauge", "Bytes being received, queued or sent"),
    "pending_limit_bytes": ("gauge", "The worker's share of --max-pending-bytes"),
    "model_loaded": ("gauge", "Workers that serve this model with this fingerprint"),
    "model_failed": ("gauge", "Workers in which this model, or its update, failed to load"),
    "process_cpu_seconds": ("counter", "CPU time of the worker's process, with all its threads"),
    "process_resident_memory_bytes": ("gauge", "Resident memory of the worker's process"),
}
_SECONDS = [1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]
_REQUEST_SECONDS = [*_SECONDS, 60, 120, 300]
_MEMORY_IN_PAGES = Path("/proc/self/statm")  # Only Linux has it.

# The family, the suffix of this series' name, its labels, and its value.
Sample = tuple[str, str, dict[str, str], float]


def full_name(family: str) -> str:
    """The exposed name. Process metrics keep Prometheus's standard names, which stock dashboards look for."""
    return family if family.startswith("process_") else f"ffnserve_{family}"


class OtherWorkers(Protocol):
    """What one worker of several knows of the rest."""

    slot: int  # The number of this worker. A replacement takes over the slot of the worker that died.

    def all_loaded(self) -> bool: ...

    def inherited_samples(self) -> list[Sample]:
        """What the worker that this one replaces had counted."""

    def their_samples(self) -> list[Sample]: ...

    def publish(self, samples: list[Sample]) -> None:
        """Lets them see this worker's samples, which also tells them that it has loaded."""


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def samples(self, family: str, **labels: str) -> Iterator[Sample]:
        for bound, count in zip([*map(float, self._bounds), "+Inf"], accumulate(self._counts), strict=True):
            yield family, "_bucket", labels | {"le": str(bound)}, count
        yield family, "_count", labels, sum(self._counts)
        yield family, "_sum", labels, self.sum


class Metrics:
    def __init__(self, earlier: Sequence[Sample]) -> None:
        """`earlier` is what the worker that this one replaces had counted."""
        self._earlier = without_gauges(earlier)
        self.requests = defaultdict[tuple[str, str], int](int)  # by model, if it is a loaded one, and outcome
        self.tokens = defaultdict[str, int](int)
        self.request_seconds = defaultdict[str, Histogram](lambda: Histogram(_REQUEST_SECONDS))
        self._expert_tokens = defaultdict[tuple[str, str], Counter[int]](Counter)  # by model and layer, then expert
        self.batch_tokens = Histogram([1 << power for power in range(15)])
        self.queue_seconds, self.compute_seconds = Histogram(_SECONDS), Histogram(_SECONDS)
        self.busy_seconds = 0.0  # A moment in which several batches were in flight counts once.

    def count_experts(self, model: str, layer: str, experts: Array) -> None:
        """`experts` is [tokens, top_k]."""
        numbers, counts = np.unique(experts.astype(np.int64), return_counts=True)
        self._expert_tokens[model, layer].update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))

    def keep_only(self, models: Collection[str]) -> None:
        """Labels stay bounded, however many names come and go."""
        kept = {"", *models}
        self.requests = defaultdict(int, {key: count for key, count in self.requests.items() if key[0] in kept})
        self.tokens = defaultdict(int, {model: count for model, count in self.tokens.items() if model in kept})
        for model in self.request_seconds.keys() - kept:
            del self.request_seconds[model]
        for key in [key for key in self._expert_tokens if key[0] not in kept]:
            del self._expert_tokens[key]
        self._earlier = [sample for sample in self._earlier if sample[2].get("model", "") in kept]

    def samples(self) -> Iterator[Sample]:
        yield from self._earlier
        for (model, outcome), count in self.requests.items():
            yield "requests", "_total", {"model": model, "outcome": outcome}, count
        for model, count in self.tokens.items():
            yield "tokens", "_total", {"model": model}, count
        for model, histogram in self.request_seconds.items():
            yield from histogram.samples("request_seconds", model=model)
        for (model, layer), counts in self._expert_tokens.items():
            for expert, count in sorted(counts.items()):
                yield "expert_tokens", "_total", {"model": model, "layer": layer, "expert": str(expert)}, count
        for family in ("batch_tokens", "queue_seconds", "compute_seconds"):
            yield from getattr(self, family).samples(family)


def process_samples(labels: dict[str, str]) -> Iterator[Sample]:
    """Call it on the event loop's thread."""
    yield "loop_busy_seconds", "_total", labels, time.thread_time()
    yield "process_cpu_seconds", "_total", labels, time.process_time()
    try:
        resident_pages = int(_MEMORY_IN_PAGES.read_text().split()[1])
    except OSError:  # The system has no such file, or the process can open no more.
        return
    yield "process_resident_memory_bytes", "", labels, resident_pages * mmap.PAGESIZE


def without_gauges(samples: Iterable[Sample]) -> list[Sample]:
    """What still holds when the worker that gave these has died."""
    return [sample for sample in samples if FAMILIES[sample[0]][0] != "gauge"]


def add_up(samples: Iterable[Sample]) -> list[Sample]:
    """One sample for each series."""
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family, suffix, labels, value in samples:
        key = family, suffix, tuple(labels.items())
        totals[key] = totals.get(key, 0) + value
    return [(family, suffix, dict(labels), value) for (family, suffix, labels), value in totals.items()]
