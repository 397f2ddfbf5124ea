"""Feeds one device one batch at a time, from one thread, while the event loop keeps reading and writing."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import monotonic

from ..engine import Device
from ..errors import our_fault, too_late
from .batch import Batch, Failures, Job, run_batch
from .metrics import Metrics
from .scheduler import Scheduler

log = logging.getLogger("ffnserve")

# A CPU batch that takes less than this runs on the loop: waking a thread, and then the loop, would rival the work.
QUICK_SECONDS = 0.0005
# A lone request leaves the loop nothing to do meanwhile, so it may take this many times as long.
_LONE_FACTOR = 6


class Dispatcher:
    """All its state belongs to the loop. The thread sees only the batch that it was handed."""

    def __init__(self, device: Device, budget: int, metrics: Metrics, on_death: Callable[[str], None]) -> None:
        self._device, self._metrics, self._on_death = device, metrics, on_death
        self._scheduler = Scheduler[Job](budget)
        self._loop = asyncio.get_running_loop()
        self._busy = False
        self._offered: list[Job] = []  # to the batch that is being put together
        self._inbox: SimpleQueue[Batch | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="compute", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> asyncio.Future[None]:
        """Resolves when the job's output is whole. Cancelling it withdraws the rows that have not run."""
        job.done, job.queued = self._loop.create_future(), monotonic()
        self._scheduler.add(job.program, job)
        if not self._busy:
            self._busy = True
            # Not a wait: requests that were read in this same pass of the loop get to join.
            self._loop.call_soon(self._start_next)
        return job.done

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(timeout=10)

    def _wanted(self, job: Job) -> bool:
        if job.done.done():
            return False
        if job.deadline < monotonic():
            job.done.set_exception(too_late())
            return False
        self._offered.append(job)
        return True

    def _start_next(self) -> None:
        try:
            batch = self._scheduler.next_batch(self._wanted)
        except Exception:
            log.exception("a batch could not be put together")
            for job in self._offered:
                job.done.set_exception(our_fault())
            self._loop.call_soon(self._start_next)
            return
        finally:
            self._offered.clear()
        if not batch:
            self._busy = False
        elif self._is_quick(batch):
            self._settle(batch, *self._compute(batch))
            self._loop.call_soon(self._start_next)  # after this batch's replies, which the next would hold up
        else:
            self._inbox.put(batch)

    def _is_quick(self, batch: Batch) -> bool:
        seconds = batch[0].job.program.seconds.get(_tokens(batch).bit_length(), math.inf)
        return seconds < QUICK_SECONDS * (_LONE_FACTOR if len(batch) == 1 and self._scheduler.idle() else 1)

    def _work(self) -> None:
        try:
            while batch := self._inbox.get():
                self._loop.call_soon_threadsafe(self._finish, batch, *self._compute(batch))
                del batch  # or an idle server would keep its last requests
        except BaseException:
            log.exception("the compute thread died")
            self._loop.call_soon_threadsafe(self._on_death, "its compute thread died")

    def _compute(self, batch: Batch) -> tuple[Failures, float, float]:
        started = monotonic()
        return run_batch(batch), started, monotonic() - started

    def _finish(self, batch: Batch, failures: Failures, started: float, seconds: float) -> None:
        # Scheduled first, so that the device is busy again while this batch's replies are written.
        self._loop.call_soon(self._start_next)
        self._settle(batch, failures, started, seconds)

    def _settle(self, batch: Batch, failures: Failures, started: float, seconds: float) -> None:
        for job, error in failures:
            if not job.done.done():
                job.done.set_exception(error)
        for job in {piece.job: None for piece in batch}:
            job.started = job.started or started
            job.compute_seconds += seconds
            if job.taken == job.tokens and not job.done.done():
                job.done.set_result(None)
        program, tokens = batch[0].job.program, _tokens(batch)
        self._metrics.batch_tokens.observe(tokens)
        self._metrics.compute_seconds.observe(seconds)
        if self._device.name == "cpu" and not failures:
            program.seconds[tokens.bit_length()] = seconds
        if failures and not self._device.alive():
            self._on_death(f"{self._device.name} no longer responds")


def _tokens(batch: Batch) -> int:
    return sum([stop - start for _, start, stop in batch])
