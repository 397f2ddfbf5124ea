"""Which rows run next. This is policy only: it has no clock, thread or socket."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar


class Work(Protocol):
    """A request, as far as the policy needs to know it."""

    tokens: int
    taken: int  # rows already handed out
    lengths: Sequence[int] | None  # of its sequences; None if any row may be cut from the next
    sequences_taken: int

    @property
    def takes_padding(self) -> bool:
        """Without this, a batch's sequences must have one length."""


W = TypeVar("W", bound=Work)


class Piece(NamedTuple, Generic[W]):
    """Rows of one request. For a sequence model, exactly one sequence."""

    job: W
    start: int
    stop: int


class _Queue(deque[W]):
    """The jobs that may share a batch."""

    budget: int


class Scheduler(Generic[W]):
    def __init__(self, budget: int) -> None:
        self.budget = budget
        # Both levels are served from the front and rejoined at the back.
        self._waiting: dict[Hashable, _Queue[W]] = {}

    def add(self, key: Hashable, job: W, max_tokens: int | None = None) -> None:
        """Jobs may share a batch if their keys are equal. `max_tokens` lowers the budget, and goes with the key."""
        queue = self._waiting.get(key)
        if queue is None:
            queue = self._waiting[key] = _Queue()
            queue.budget = min(self.budget, max_tokens or self.budget)
        queue.append(job)

    def idle(self) -> bool:
        return not self._waiting

    def has_waiting(self, tokens: int) -> bool:
        """Whether any one key has this many tokens waiting, or a full batch."""
        for queue in self._waiting.values():
            missing = min(tokens, queue.budget)
            for job in queue:
                missing -= job.tokens - job.taken
                if missing <= 0:
                    return True
        return False

    def next_batch(self, wanted: Callable[[W], bool]) -> list[Piece[W]]:
        """At most `budget` tokens, or one longer sequence. Empty if nothing waits. Unwanted jobs are dropped."""
        while self._waiting:
            key = next(iter(self._waiting))
            queue = self._waiting[key] = self._waiting.pop(key)
            jobs = []
            # No more than these could get a row each, so a turn's cost does not grow with the queue.
            for _ in range(min(len(queue), queue.budget)):
                job = queue.popleft()
                if wanted(job):
                    jobs.append(job)
            batch = self._fill(queue, jobs) if jobs else []
            if not queue:
                del self._waiting[key]
            if batch:
                return batch
        return []

    def _fill(self, queue: _Queue[W], jobs: list[W]) -> list[Piece[W]]:
        """Makes a batch from `jobs`. Those that get no rows keep their place, and those that are cut go to the back."""
        batch = _rows(jobs, queue.budget) if jobs[0].lengths is None else _sequences(jobs, queue.budget)
        unfinished = [job for job in jobs if job.taken < job.tokens]
        if unfinished:
            served = {id(piece.job) for piece in batch}
            queue.extendleft(job for job in reversed(unfinished) if id(job) not in served)
            queue.extend(job for job in unfinished if id(job) in served)
        return batch


def _rows(jobs: Sequence[W], budget: int) -> list[Piece[W]]:
    """Jobs within an equal share go whole. The others take what is left in turn, so that few are cut."""
    share, room = budget // len(jobs), budget
    batch: list[Piece[W]] = []
    larger = []
    for job in jobs:
        left = job.tokens - job.taken
        if left <= share:
            batch.append(Piece(job, job.taken, job.tokens))
            job.taken = job.tokens
            room -= left
        else:
            larger.append(job)
    for job in larger:
        left = job.tokens - job.taken
        if batch and left > budget:
            # Cap the large job's share, so that small jobs in this batch finish sooner.
            room = min(room, math.ceil(budget / 4))
        if not room:
            break
        count = min(left, room)
        batch.append(_take(job, count))
        room -= count
    return batch


def _sequences(jobs: Sequence[W], budget: int) -> list[Piece[W]]:
    """One sequence from each job in turn, while the padded batch fits and is at least half real tokens."""
    batch: list[Piece[W]] = []
    longest = real = 0
    turns = deque(jobs)
    while turns:
        job = turns.popleft()
        if not job.lengths or job.taken == job.tokens:
            continue
        length = job.lengths[job.sequences_taken]
        padded = (len(batch) + 1) * max(longest, length)
        if not batch or (padded <= min(budget, 2 * (real + length)) and (job.takes_padding or length == longest)):
            batch.append(_take(job, length))
            job.sequences_taken += 1
            longest, real = max(longest, length), real + length
            turns.append(job)
    return batch


def _take(job: W, count: int) -> Piece[W]:
    job.taken += count
    return Piece(job, job.taken - count, job.taken)
