"""Feeds batches to one device, from a thread for each of its lanes, while the event loop keeps reading and writing."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import monotonic
from weakref import WeakKeyDictionary

from ..engine import Device, Program, available_threads
from ..errors import RequestError, our_fault, too_late
from .batch import Batch, Failures, Job, run_batch
from .metrics import Metrics
from .request import FLOAT32, NO_ROWS
from .scheduler import Scheduler

log = logging.getLogger("ffnserve")

# A batch that takes less than this runs on the loop: waking a thread, and then the loop, would rival the work.
QUICK_SECONDS = 0.0005
# A lone request leaves the loop nothing to do meanwhile, so it may take this many times as long.
_LONE_FACTOR = 6
# On one core nothing can overlap, and a thread only splits batches. It is needed just to keep probes answered.
_ONE_CORE_FACTOR = 100
# A batch starts beside another only if it has this many tokens. A smaller one has next to nothing to copy, and costs
# a whole reading of the weights, so it does better to wait for the device and take in whatever arrives meanwhile.
_OVERLAP_TOKENS = 256


class Dispatcher:
    """All its state belongs to the loop. A thread sees only the batch that it was handed."""

    def __init__(self, device: Device, budget: int, metrics: Metrics, on_death: Callable[[str], None]) -> None:
        self._device, self._metrics, self._on_death = device, metrics, on_death
        self._scheduler = Scheduler[Job](budget)
        self._loop = asyncio.get_running_loop()
        self._is_cpu = device.name == "cpu"
        self._has_one_core = self._is_cpu and available_threads() == 1
        self._starting = False  # While this is true, the loop is about to start a batch.
        self._running: list[Batch] = []
        self._busy_until = 0.0  # The device's time has been counted up to here.
        self._offered: list[Job] = []  # These are being considered for the next batch.
        self._now = 0.0  # Their deadlines are compared with this.
        # This has the time of each program's last batch, by the bit length of the batch's size.
        self._seconds = WeakKeyDictionary[Program, dict[int, float]]()
        self._inbox: SimpleQueue[Batch | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name="compute", daemon=True) for _ in range(device.lanes)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job) -> None:
        """Resumes the job's ticket on a later pass of the loop, when the job has its whole output or an error."""
        plan, dtype = job.plan, job.rows.dtype
        self._scheduler.add(plan.key if dtype is FLOAT32 else plan.key._replace(dtype=dtype), job, plan.max_tokens)
        if not self._starting and self._has_room():
            self._starting = True
            # This is no wait. It lets the requests that were read in this same pass of the loop join the batch.
            self._loop.call_soon(self._start_first, job.queued)

    def cancel(self, job: Job) -> None:
        """Withdraws the rows that have not run. The job stays in the queue until its turn, but its memory does not."""
        job.done = True
        if not any(piece.job is job for batch in self._running for piece in batch):
            job.rows = job.output = NO_ROWS
            del job.plan

    def close(self) -> None:
        for _ in self._threads:
            self._inbox.put(None)
        for thread in self._threads:
            thread.join(timeout=10)

    def _has_room(self) -> bool:
        if not self._running:
            return True
        return len(self._running) < len(self._threads) and self._scheduler.has_waiting(_OVERLAP_TOKENS)

    def _start_first(self, queued: float) -> None:
        if self._has_one_core and monotonic() - queued > QUICK_SECONDS:
            # That pass took long, and the batch will block the loop. One more pass reads what has come meanwhile.
            self._loop.call_soon(self._start_next)
        else:
            self._start_next()

    def _start_next(self) -> None:
        self._starting = False
        if quick := self._fill_lanes():
            self._run_on_loop(quick)

    def _fill_lanes(self) -> Batch | None:
        """Hands batches to the threads while there is room. It stops at one that the loop should run, and gives it."""
        while self._has_room() and (batch := self._next_batch()):
            self._running.append(batch)
            if self._is_quick(batch):
                return batch
            self._inbox.put(batch)
        return None

    def _next_batch(self) -> Batch:
        self._now = monotonic()
        try:
            return self._scheduler.next_batch(self._is_wanted)
        except Exception:
            log.exception("a batch could not be put together")
            for job in self._offered:
                self._fail_soon(job, our_fault())
            self._loop.call_soon(self._start_next)
            return []
        finally:
            self._offered.clear()

    def _is_wanted(self, job: Job) -> bool:
        if job.done:
            return False
        if job.ticket.deadline < self._now:
            self._fail_soon(job, too_late())
            return False
        self._offered.append(job)
        return True

    def _fail_soon(self, job: Job, error: RequestError) -> None:
        job.done, job.error = True, error
        self._loop.call_soon(job.ticket.resume)

    def _is_quick(self, batch: Batch) -> bool:
        timings = self._seconds.get(batch[0].job.plan.key.program)
        seconds = timings.get(_tokens(batch).bit_length(), math.inf) if timings else math.inf
        if self._has_one_core:
            return seconds < QUICK_SECONDS * _ONE_CORE_FACTOR
        if len(batch) == len(self._running) == 1 and self._scheduler.idle():
            return seconds < QUICK_SECONDS * _LONE_FACTOR
        return self._is_cpu and seconds < QUICK_SECONDS  # While a GPU computes, the loop has other callers to serve.

    def _run_on_loop(self, batch: Batch) -> None:
        started = monotonic()
        failures = run_batch(batch)
        finished = self._record(batch, failures, started, monotonic())
        if not self._scheduler.idle():
            self._starting = True
            self._loop.call_soon(self._start_next)
        _notify(finished)

    def _work(self) -> None:
        try:
            while batch := self._inbox.get():
                started = monotonic()
                failures = run_batch(batch)
                self._loop.call_soon_threadsafe(self._after_thread, batch, failures, started, monotonic())
                del batch, failures  # An idle server would otherwise keep its last requests.
        except BaseException:
            log.exception("the compute thread died")
            self._loop.call_soon_threadsafe(self._on_death, "its compute thread died")

    def _after_thread(self, batch: Batch, failures: Failures, started: float, ended: float) -> None:
        finished = self._record(batch, failures, started, ended)
        # The thread gets its next batch first, so that the device is busy while this batch's replies are written.
        if quick := self._fill_lanes():
            self._loop.call_soon(self._run_on_loop, quick)
        _notify(finished)

    def _record(self, batch: Batch, failures: Failures, started: float, ended: float) -> list[Job]:
        """Notes how a batch went, and gives the jobs that it has ended."""
        self._running.remove(batch)
        for job, error in failures:
            job.error = job.error or error
        finished, tokens = [], 0
        for job, start, stop in batch:
            tokens += stop - start
            job.computed += stop - start
            if not start:
                job.started = started
            if job.counted_until < ended:
                job.compute_seconds += ended - max(started, job.counted_until)
                job.counted_until = ended
            if not job.done and (job.computed == job.tokens or job.error):
                job.done = True
                finished.append(job)
        self._metrics.batch_tokens.observe(tokens)
        self._metrics.compute_seconds.observe(ended - started)
        if self._busy_until < ended:
            self._metrics.busy_seconds += ended - max(started, self._busy_until)
            self._busy_until = ended
        if not failures:
            self._seconds.setdefault(batch[0].job.plan.key.program, {})[tokens.bit_length()] = ended - started
        elif not self._device.alive():
            self._on_death(f"{self._device.name} no longer responds")
        return finished


def _notify(jobs: list[Job]) -> None:
    for job in jobs:
        try:
            job.ticket.resume()
        except Exception:  # A fault in one reply must not leave the rest of the batch waiting.
            log.exception("a reply could not be sent")


def _tokens(batch: Batch) -> int:
    return sum([stop - start for _, start, stop in batch])
