"""Which rows run next. This is policy only: it has no clock, thread or socket."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar


class Work(Protocol):
    """A request, as far as the policy needs to know it."""

    tokens: int
    taken: int  # rows already handed out
    lengths: deque[int] | None  # of the sequences still to hand out; None if any row may be cut from the next


W = TypeVar("W", bound=Work)


class Piece(NamedTuple, Generic[W]):
    """Rows of one request. For a sequence model, exactly one sequence."""

    job: W
    start: int
    stop: int


class Scheduler(Generic[W]):
    def __init__(self, budget: int) -> None:
        self.budget = budget
        # Both levels are served from the front and rejoined at the back.
        self._waiting: dict[Hashable, deque[W]] = {}

    def add(self, key: Hashable, job: W) -> None:
        """Jobs may share a batch if their keys are equal."""
        if key in self._waiting:
            self._waiting[key].append(job)
        else:
            self._waiting[key] = deque([job])

    def idle(self) -> bool:
        return not self._waiting

    def next_batch(self, wanted: Callable[[W], bool]) -> list[Piece[W]]:
        """At most `budget` tokens, or one longer sequence. Empty if nothing waits. Unwanted jobs are dropped."""
        while self._waiting:
            key = next(iter(self._waiting))
            queue = self._waiting[key] = self._waiting.pop(key)
            # No more than these could get a row each, so a turn's cost does not grow with the queue.
            jobs = [job for _ in range(min(len(queue), self.budget)) if wanted(job := queue.popleft())]
            batch = [] if not jobs else self._rows(jobs) if jobs[0].lengths is None else self._sequences(jobs)
            served = {id(piece.job) for piece in batch}
            if len(served) < len(jobs):
                queue.extendleft(job for job in reversed(jobs) if id(job) not in served)
            queue.extend(job for job in jobs if job.taken < job.tokens and id(job) in served)
            if not queue:
                del self._waiting[key]
            if batch:
                return batch
        return []

    def _rows(self, jobs: Sequence[W]) -> list[Piece[W]]:
        """Jobs within an equal share go whole. The others take what is left in turn, so that few are cut."""
        share, room = self.budget // len(jobs), self.budget
        batch: list[Piece[W]] = []
        for job in sorted(jobs, key=lambda job: job.tokens - job.taken > share):
            if batch and job.tokens - job.taken > self.budget:
                # This one needs several turns anyway. Those that end here need not wait for a full batch of it.
                room = min(room, -(-self.budget // 4))
            if not room:
                break
            count = min(job.tokens - job.taken, room)
            batch.append(_take(job, count))
            room -= count
        return batch

    def _sequences(self, jobs: Sequence[W]) -> list[Piece[W]]:
        """One sequence from each job in turn, while the padded batch fits and is at least half real tokens."""
        batch: list[Piece[W]] = []
        longest = real = 0
        turns = deque(jobs)
        while turns:
            job = turns.popleft()
            if not job.lengths:
                continue
            length = job.lengths[0]
            padded = (len(batch) + 1) * max(longest, length)
            if not batch or padded <= min(self.budget, 2 * (real + length)):
                batch.append(_take(job, job.lengths.popleft()))
                longest, real = max(longest, length), real + length
                turns.append(job)
        return batch


def _take(job: W, count: int) -> Piece[W]:
    job.taken += count
    return Piece(job, job.taken - count, job.taken)
