"""Feeds one device one batch at a time, from one thread, while the event loop keeps reading and writing."""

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
from .request import NO_ROWS
from .scheduler import Scheduler

log = logging.getLogger("ffnserve")

# A CPU batch that takes less than this runs on the loop: waking a thread, and then the loop, would rival the work.
QUICK_SECONDS = 0.0005
# A lone request leaves the loop nothing to do meanwhile, so it may take this many times as long.
_LONE_FACTOR = 6
# On one core nothing can overlap, and a thread only splits batches. It is needed just to keep probes answered.
_ONE_CORE_FACTOR = 100


class Dispatcher:
    """All its state belongs to the loop. The thread sees only the batch that it was handed."""

    def __init__(self, device: Device, budget: int, metrics: Metrics, on_death: Callable[[str], None]) -> None:
        self._device, self._metrics, self._on_death = device, metrics, on_death
        self._scheduler = Scheduler[Job](budget)
        self._loop = asyncio.get_running_loop()
        self._has_one_core = available_threads() == 1
        self._busy = False  # While this is true, a batch is running or the loop is about to start one.
        self._running: Batch = []
        self._offered: list[Job] = []  # These are being considered for the next batch.
        self._now = 0.0  # Their deadlines are compared with this.
        # This has the time of each program's last batch, by the bit length of the batch's size.
        self._seconds = WeakKeyDictionary[Program, dict[int, float]]()
        self._inbox: SimpleQueue[Batch | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="compute", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        """Resumes the job's ticket on a later pass of the loop, when the job has its whole output or an error."""
        self._scheduler.add(job.plan.key, job)
        if not self._busy:
            self._busy = True
            # This is no wait. It lets the requests that were read in this same pass of the loop join the batch.
            self._loop.call_soon(self._start_first, job.queued)

    def cancel(self, job: Job) -> None:
        """Withdraws the rows that have not run. The job stays in the queue until its turn, but its memory does not."""
        job.done = True
        if not any(piece.job is job for piece in self._running):
            job.rows = job.output = NO_ROWS
            del job.plan

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(timeout=10)

    def _start_first(self, queued: float) -> None:
        if self._has_one_core and monotonic() - queued > QUICK_SECONDS:
            # That pass took long, and the batch will block the loop. One more pass reads what has come meanwhile.
            self._loop.call_soon(self._start_next)
        else:
            self._start_next()

    def _start_next(self) -> None:
        batch = self._next_batch()
        if not batch:
            return
        if self._is_quick(batch):
            self._run_on_loop(batch)
        else:
            self._inbox.put(batch)

    def _next_batch(self) -> Batch:
        self._now = monotonic()
        try:
            self._running = self._scheduler.next_batch(self._is_wanted)
            self._busy = bool(self._running)
        except Exception:
            log.exception("a batch could not be put together")
            for job in self._offered:
                self._fail_soon(job, our_fault())
            self._loop.call_soon(self._start_next)
        self._offered.clear()
        return self._running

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
        return seconds < QUICK_SECONDS * (_LONE_FACTOR if len(batch) == 1 and self._scheduler.idle() else 1)

    def _run_on_loop(self, batch: Batch) -> None:
        started = monotonic()
        failures = run_batch(batch)
        finished = self._record(batch, failures, started, monotonic() - started)
        if self._scheduler.idle():
            self._busy = False
        else:
            self._loop.call_soon(self._start_next)
        _notify(finished)

    def _work(self) -> None:
        try:
            while batch := self._inbox.get():
                started = monotonic()
                failures = run_batch(batch)
                self._loop.call_soon_threadsafe(self._after_thread, batch, failures, started, monotonic() - started)
                del batch, failures  # An idle server would otherwise keep its last requests.
        except BaseException:
            log.exception("the compute thread died")
            self._loop.call_soon_threadsafe(self._on_death, "its compute thread died")

    def _after_thread(self, batch: Batch, failures: Failures, started: float, seconds: float) -> None:
        finished = self._record(batch, failures, started, seconds)
        # The thread gets its next batch first, so that the device is busy while this batch's replies are written.
        if following := self._next_batch():
            if self._is_quick(following):
                self._loop.call_soon(self._run_on_loop, following)
            else:
                self._inbox.put(following)
        _notify(finished)

    def _record(self, batch: Batch, failures: Failures, started: float, seconds: float) -> list[Job]:
        """Notes how a batch went, and gives the jobs that it has ended."""
        self._running = []
        for job, error in failures:
            job.error = job.error or error
        finished, tokens = [], 0
        for job, start, stop in batch:
            tokens += stop - start
            if not start:
                job.started = started
            if stop == job.taken:  # Of a job's sequences in this batch, this is the last.
                job.compute_seconds += seconds
                if not job.done and (stop == job.tokens or job.error):
                    job.done = True
                    finished.append(job)
        self._metrics.batch_tokens.observe(tokens)
        self._metrics.compute_seconds.observe(seconds)
        if failures:
            if not self._device.alive():
                self._on_death(f"{self._device.name} no longer responds")
        elif self._device.name == "cpu":
            self._seconds.setdefault(batch[0].job.plan.key.program, {})[tokens.bit_length()] = seconds
        return finished


def _notify(jobs: list[Job]) -> None:
    for job in jobs:
        try:
            job.ticket.resume()
        except Exception:  # A fault in one reply must not leave the rest of the batch waiting.
            log.exception("a reply could not be sent")


def _tokens(batch: Batch) -> int:
    return sum([stop - start for _, start, stop in batch])
