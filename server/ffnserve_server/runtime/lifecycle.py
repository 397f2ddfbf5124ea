"""Loading, reloading and draining a service, whichever listeners are in front of it."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from ..core.model import Model
from ..core.repository import Repository
from ..core.service import Service
from ..core.settings import Settings
from ..engine import available_threads, open_device
from ..errors import LoadError

log = logging.getLogger("ffnserve")
T = TypeVar("T")
WATCH_SECONDS = 1.0

# It turns the sources as the user gave them into models and repositories on disk.
Resolver = Callable[[Settings], Sequence[Path]]


async def load(
    service: Service, resolve: Resolver, on_death: Callable[[str], None], selections: Mapping[Path, str] = {}
) -> None:
    """Opens the device and the models. In a shard, `selections` has each model folder's own choice of layers."""
    settings = service.settings
    threads = settings.threads or available_threads()
    device = await _in_background(
        lambda: open_device(settings.device, threads, settings.tf32, settings.max_device_bytes, settings.engine)
    )
    sources = await _in_background(lambda: resolve(settings))
    repository = Repository(sources, lambda folder: Model(folder, device, selections.get(folder, settings.layers)))
    await _in_background(repository.refresh)
    if not repository.models and not settings.watch:
        reasons = [f"{name}: {reason}" for name, reason in repository.failures.items()]
        raise LoadError("; ".join(reasons) or f"there is no model in {', '.join(map(str, sources))}")
    service.open(device, repository, on_death)


async def watch(service: Service) -> None:
    """Follows the repository until it is cancelled."""
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        try:
            await _in_background(service.repository.refresh)
        except OSError as error:
            log.warning("cannot read the repository, so the models stay as they are: %s", error)
        service.metrics.keep_only(service.repository.models)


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
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="loader", daemon=True).start()
    return await asyncio.wrap_future(future)
