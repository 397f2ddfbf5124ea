"""Runs several workers on the same sockets, and replaces any that dies."""

import logging
import multiprocessing
import os
import signal
import tempfile
import time
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from pathlib import Path

from ffnserve_ir.errors import LoadError

from ..core.settings import Settings
from .lifecycle import Resolver
from .logs import configure_logs
from .sockets import Sockets
from .worker import Worker
from .worker_status import WorkerStatus

log = logging.getLogger("ffnserve")

# CUDA and onnxruntime's threads do not survive a fork.
_SPAWN = multiprocessing.get_context("spawn")
_RESTART_SECONDS = 5  # from one start of a slot to the next


class Supervisor:
    def __init__(self, settings: Settings, resolve: Resolver, sockets: Sockets) -> None:
        self._shares, self._resolve, self._sockets = settings.shares(), resolve, sockets
        self._failures: SimpleQueue[str] = _SPAWN.SimpleQueue()
        self._workers: dict[int, tuple[BaseProcess, float]] = {}
        self._stopping = False

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        with tempfile.TemporaryDirectory(prefix="ffnserve-") as folder:
            try:
                self._watch(Path(folder))
            finally:
                for listening in filter(None, (self._sockets.http, self._sockets.metrics, self._sockets.unix)):
                    listening.close()
                for process, _ in self._workers.values():
                    process.terminate()
                for process, _ in self._workers.values():
                    process.join()

    def _watch(self, folder: Path) -> None:
        """The workers keep their status files in `folder`."""
        status = WorkerStatus(folder, len(self._shares))
        for slot in range(len(self._shares)):
            self._start(slot, folder)
        ready = False
        while not self._stopping:
            if not ready and status.all_loaded():
                ready = True
                log.info("ready")
            for slot, (process, started) in self._workers.items():
                if process.is_alive() or self._stopping:
                    continue
                status.retire(slot)
                if ready and time.monotonic() < started + _RESTART_SECONDS:
                    continue
                reason = f"it ended with status {process.exitcode}" if self._failures.empty() else self._failures.get()
                if not ready:
                    raise LoadError(f"worker {slot} did not start: {reason}")
                log.error("replacing worker %d: %s", slot, reason)
                self._start(slot, folder)
            time.sleep(0.1)

    def _start(self, slot: int, folder: Path) -> None:
        status = WorkerStatus(folder, len(self._shares), slot)
        arguments = (self._shares[slot], self._resolve, self._sockets, status, self._failures)
        process = _SPAWN.Process(target=_work, args=arguments, name=f"worker {slot}")
        process.start()
        self._workers[slot] = process, time.monotonic()


def _work(
    settings: Settings,
    resolve: Resolver,
    sockets: Sockets,
    status: WorkerStatus,
    failures: "SimpleQueue[str]",
) -> None:
    configure_logs(settings.log_format)
    try:
        Worker(settings, resolve, sockets, status).serve()
    except (ValueError, OSError, ImportError) as error:
        failures.put(str(error)[:2000])
        os._exit(1)  # A compute thread that is stuck in the device must not keep the process.
