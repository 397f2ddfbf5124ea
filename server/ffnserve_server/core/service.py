"""One worker's models, device and byte budget, from start-up to shut-down. It knows nothing of HTTP."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Literal, TypeVar

from ..engine import available_threads, open_device
from ..errors import LoadError, RequestError, too_large
from ..runtime.allocator import tune_for_serving
from ..runtime.worker_status import Board
from .dispatcher import Dispatcher
from .metrics import Metrics, Sample, added
from .model import Model
from .repository import Repository
from .settings import Settings

log = logging.getLogger("ffnserve")
T = TypeVar("T")
WATCH_SECONDS = 1.0

# Turns the sources as the user gave them into models and repositories on disk.
Resolver = Callable[[Settings], Sequence[Path]]


class Budget:
    """Bytes held for requests, from their first byte in to their last byte out."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    def refusal(self, more: int, held: int) -> RequestError:
        """For a request that holds `held` bytes, and for which there are not `more`."""
        if held + more > self.limit:
            return too_large("request, with its reply,", held + more, "--max-pending-bytes", self.limit)
        return RequestError("overloaded", "the server is full; try again shortly")


class Service:
    repository: Repository
    dispatcher: Dispatcher

    def __init__(self, settings: Settings, resolve: Resolver, board: Board | None = None, slot: int = 0) -> None:
        """`settings` are this worker's share. With other workers beside it, it has a slot on their board."""
        self.settings, self._resolve, self.board, self.slot = settings, resolve, board, slot
        self.state: Literal["loading", "ready", "draining"] = "loading"
        self.selections: dict[Path, str] = {}  # In a shard, each model's own choice of layers.
        self.budget = Budget(settings.max_pending_bytes)
        self._posted: list[Sample] = (board and board.read(slot)) or []
        self.metrics = Metrics(self._posted)

    async def start(self, on_death: Callable[[str], None]) -> None:
        settings = self.settings
        threads = settings.threads or available_threads()
        self.device = device = await _in_background(
            lambda: open_device(settings.device, threads, settings.tf32, settings.max_device_bytes)
        )
        sources = await _in_background(lambda: self._resolve(settings))
        self.repository = Repository(
            sources, lambda folder: Model(folder, device, self.selections.get(folder, settings.layers))
        )
        await _in_background(self.repository.refresh)
        if not self.repository.models and not settings.watch:
            reasons = [f"{name}: {reason}" for name, reason in self.repository.failures.items()]
            raise LoadError("; ".join(reasons) or f"there is no model in {', '.join(map(str, sources))}")
        self.batch_tokens = settings.max_batch_tokens or device.batch_tokens
        self.dispatcher = Dispatcher(device, self.batch_tokens, self.metrics, on_death)
        tune_for_serving()
        if self.state == "loading":
            self.state = "ready"
        self.post()

    async def watch(self) -> None:
        """With --watch, follows the repository until the service stops."""
        while self.settings.watch and self.state == "ready":
            await asyncio.sleep(WATCH_SECONDS)
            try:
                await _in_background(self.repository.refresh)
            except OSError as error:
                log.warning("cannot read the repository, so the models stay as they are: %s", error)
            self.metrics.keep_only(self.repository.models)

    def post(self) -> None:
        """Lets the other workers see this one's metrics."""
        if self.board and (samples := added(self._samples())) != self._posted:
            with suppress(OSError):  # A full disk must not stop requests.
                self.board.post(self.slot, samples)
                self._posted = samples

    def all_samples(self) -> list[Sample]:
        if self.state == "ready":
            self.post()  # or another worker could next report less of ours than we do now
        others = self.board.read_others(self.slot) if self.board else []
        return added(chain(self._samples(), *others))

    def _samples(self) -> Iterator[Sample]:
        yield from self.metrics.samples()
        worker = {"worker": str(self.slot)}
        yield "pending_bytes", "", worker, self.budget.used
        yield "pending_limit_bytes", "", worker, self.budget.limit
        if hasattr(self, "dispatcher"):
            busy = self.metrics.compute_seconds.sum
            yield "device_busy_seconds", "_total", worker | {"device": self.device.name}, busy
            for name, model in self.repository.models.items():
                yield "model_loaded", "", {"model": name, "fingerprint": model.manifest.fingerprint}, 1
            for name in self.repository.failures:
                yield "model_failed", "", {"model": name}, 1

    def stop(self) -> None:
        if hasattr(self, "dispatcher"):
            self.dispatcher.close()

    def check_ready(self) -> None:
        if self.state != "ready":
            raise RequestError(self.state, f"the server is {self.state}; try again shortly")

    def model(self, name: str) -> Model:
        self.check_ready()
        return self.repository.get(name)


async def _in_background(function: Callable[[], T]) -> T:
    """Like asyncio.to_thread, but stopping the server does not wait for a download or a load to end."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="loader", daemon=True).start()
    return await asyncio.wrap_future(future)
