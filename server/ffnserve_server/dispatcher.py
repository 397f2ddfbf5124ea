"""Feeds one device one batch at a time, from one thread, while the event loop keeps reading and writing."""

import asyncio
import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import monotonic

from .batch import Batch, Failures, Job, run_batch
from .engine import Device
from .errors import too_late
from .scheduler import Scheduler

log = logging.getLogger("ffnserve")

# A CPU batch that takes less than this runs on the loop: waking a thread, and then the loop, would rival the work.
QUICK_SECONDS = 0.0005


class Dispatcher:
    """All its state belongs to the loop. The thread sees only the batch that it was handed."""

    def __init__(self, device: Device, budget: int, on_death: Callable[[str], None]) -> None:
        self._device, self._on_death = device, on_death
        self._scheduler = Scheduler[Job](budget)
        self._loop = asyncio.get_running_loop()
        self._busy = False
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
        self._thread.join()

    def _wanted(self, job: Job) -> bool:
        if job.done.done():
            return False
        if job.deadline < monotonic():
            job.done.set_exception(too_late())
            return False
        return True

    def _start_next(self) -> None:
        batch = self._scheduler.next_batch(self._wanted)
        if not batch:
            self._busy = False
        elif _tokens(batch) <= batch[0].job.program.quick_tokens:
            self._settle(batch, *self._compute(batch))
            self._loop.call_soon(self._start_next)  # after this batch's replies, which the next would hold up
        else:
            self._inbox.put(batch)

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
        if seconds >= QUICK_SECONDS:
            program.quick_tokens = min(program.quick_tokens, tokens - 1)
        elif self._device.name == "cpu" and not failures:
            program.quick_tokens = max(program.quick_tokens, tokens)
        if failures and not self._device.alive():
            self._on_death(f"{self._device.name} no longer responds")


def _tokens(batch: Batch) -> int:
    return sum([stop - start for _, start, stop in batch])
