"""Loading, reloading and draining a service, whichever listeners are in front of it."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TypeVar

from ffnserve_ir.errors import LoadError

from ..core.model import Model
from ..core.repository import Repository
from ..core.service import Service
from ..core.settings import Settings
from ..engine import available_threads, open_device
from ..forks import delay_forks
from .worker_status import WorkerStatus

log = logging.getLogger("ffnserve")
T = TypeVar("T")
WATCH_SECONDS = 1.0

# It turns the sources as the user gave them into models and repositories on disk.
Resolver = Callable[[Settings], Sequence[Path]]


async def load(
    service: Service,
    resolve: Resolver,
    on_death: Callable[[str], None],
    selections: Mapping[Path, str] = {},
    *,
    patience: float = 0,
    status: WorkerStatus | None = None,
) -> None:
    """Opens the device and the models. In a shard, `selections` has each model folder's own choice of layers.

    If nothing loads for lack of memory or descriptors, it is tried again for `patience` seconds.
    A worker that has siblings has a `status`, and serves what they serve or nothing.
    """
    settings = service.settings
    threads = settings.threads or available_threads()
    device = await _in_background(
        lambda: open_device(settings.device, threads, settings.tf32, settings.max_device_bytes, settings.engine)
    )

    def load_model(folder: Path) -> Model:
        return Model(folder, device, selections.get(folder, settings.layers))

    async def load_from_sources() -> Repository:
        repository = Repository(await _in_background(lambda: resolve(settings)), load_model)
        await _in_background(repository.refresh)
        if not settings.watch:
            await _wait_for_a_model(repository, patience)
        return repository

    repository = await (_join(status, settings.watch, load_from_sources, load_model) if status else load_from_sources())
    service.open(device, repository, on_death)


async def _wait_for_a_model(repository: Repository, patience: float) -> None:
    give_up = monotonic() + patience
    while not repository.models:
        if not repository.will_retry() or monotonic() >= give_up:
            reasons = [f"{name}: {reason}" for name, reason in (repository.failures | repository.skipped).items()]
            raise LoadError("; ".join(reasons) or f"there is no model in {', '.join(map(str, repository.sources))}")
        await asyncio.sleep(WATCH_SECONDS)
        await _in_background(repository.retry)


async def _join(
    status: WorkerStatus,
    watching: bool,
    load_from_sources: Callable[[], Awaitable[Repository]],
    load_model: Callable[[Path], Model],
) -> Repository:
    """Gives a repository that agrees with the other workers', once there is one."""
    repository, followed, reported = None, None, None
    while True:
        sibling = next(iter(status.siblings()), None)
        if sibling is None:
            repository = await load_from_sources()
        else:
            if repository is None or repository.sources != sibling.sources:
                repository = Repository(sibling.sources, load_model)
            if sibling != followed or not watching:
                await _in_background(partial(repository.follow, sibling))
            if watching:
                await _in_background(repository.refresh)
        followed, difference = sibling, status.join(repository.served_models(), watching)
        if difference is None:
            return repository
        if sibling is None:
            continue  # Another worker has joined meanwhile, and is the one to follow.
        if not status.all_loaded() and not repository.will_retry():
            raise LoadError(f"the models changed while the workers were starting: {difference}")
        if difference != reported:
            log.error("worker %d takes no request while it differs from the others: %s", status.slot, difference)
        reported = difference
        await asyncio.sleep(WATCH_SECONDS)


async def maintain(service: Service, status: WorkerStatus | None = None) -> None:
    """Under --watch, follows the repository until it is cancelled. Otherwise it only retries loads that may succeed."""
    repository, watching = service.repository, service.settings.watch
    while watching or repository.will_retry():
        await asyncio.sleep(WATCH_SECONDS)
        try:
            await _in_background(repository.refresh if watching else repository.retry)
        except Exception as error:  # The process may be short of memory or threads, and the next round may not be.
            log.warning("cannot read the repository, so the models stay as they are: %r", error)
            continue
        service.metrics.keep_only(repository.models)
        if status:
            status.publish_served(repository.served_models())


async def drain(service: Service) -> None:
    """Turns new requests away, and waits for those that were admitted before."""
    service.state = "draining"
    admitted = set(service.ledger.tickets)
    while admitted:
        await asyncio.sleep(0.02)
        admitted &= service.ledger.tickets


async def _in_background(function: Callable[[], T]) -> T:
    """Like asyncio.to_thread, but stopping the server does not wait for a download or a load to end."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with delay_forks():
                outcome = function()
            future.set_result(outcome)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="loader", daemon=True).start()
    return await asyncio.wrap_future(future)
