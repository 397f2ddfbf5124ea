"""The threads that help with a batch on the CPU. They sleep when there is none."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol, TypeVar

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")
_Inbox = SimpleQueue[Callable[[], None] | None]


class Borrower(Protocol):
    """Native code in which the pool's threads can wait for work, so that waking them does not take the GIL."""

    def worker_loop(self) -> Callable[[], None]: ...

    def dismiss(self) -> None: ...


class Pool:
    """The caller is one of its `threads`. Callers must take turns."""

    def __init__(self, threads: int) -> None:
        self.helpers = threads - 1
        self._inbox: _Inbox = SimpleQueue()
        self._borrowers: list[Borrower] = []  # There is at most one.
        for number in range(self.helpers):
            threading.Thread(target=_serve, args=(self._inbox,), name=f"helper-{number}", daemon=True).start()
        weakref.finalize(self, _end, self._inbox, self._borrowers, self.helpers).atexit = False

    def map(self, work: Callable[[Piece], Outcome], pieces: Sequence[Piece]) -> list[Outcome]:
        _recall(self._borrowers)
        futures: list[Future[Outcome]] = [Future() for _ in pieces]
        jobs = [partial(_settle, future, work, piece) for future, piece in zip(futures, pieces, strict=True)]
        for job in jobs[1:]:
            self._inbox.put(job)
        jobs[0]()
        for future in futures:
            future.exception()  # Even after a failure, no piece may still be running when the next batch starts.
        return [future.result() for future in futures]

    def lend(self, borrower: Borrower) -> None:
        """The helpers stay with the borrower until `map` needs them."""
        if borrower not in self._borrowers:
            _recall(self._borrowers)
            self._borrowers.append(borrower)
            for _ in range(self.helpers):
                self._inbox.put(borrower.worker_loop())


def _serve(inbox: _Inbox) -> None:
    while job := inbox.get():
        job()
        del job  # A sleeping thread would otherwise keep its last batch.


def _settle(future: Future[Outcome], work: Callable[[Piece], Outcome], piece: Piece) -> None:
    try:
        future.set_result(work(piece))
    except Exception as error:
        future.set_exception(error)


def _recall(borrowers: list[Borrower]) -> None:
    while borrowers:
        borrowers.pop().dismiss()


def _end(inbox: _Inbox, borrowers: list[Borrower], helpers: int) -> None:
    _recall(borrowers)
    for _ in range(helpers):
        inbox.put(None)


def available_threads(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may use. onnxruntime would count the host's, whatever the container's quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    version_2 = [[cgroup / group / "cpu.max"] for group in (own, *own.parents)]
    version_1 = [cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"]
    for files in (*version_2, version_1):
        if files[0].exists():
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():
                limits.append(math.floor(int(quota) / int(period)))
    return max(1, min(limits))
