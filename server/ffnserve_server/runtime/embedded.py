"""A service on a thread of someone else's program. It has no socket, and changes no setting of the process."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

import uvloop

from ..core.request import Result
from ..core.service import Service
from ..core.settings import Settings
from ..core.ticket import Ticket, new_request_id
from ..errors import RequestError
from ..protocols.arrays import ArrayCall
from .direct import DirectCalls
from .lifecycle import Resolver, drain, load, maintain

_running = weakref.WeakSet["EmbeddedService"]()
# A forked child has none of their threads, and would wait for those for ever if it freed them.
_inherited: list["EmbeddedService"] = []


class EmbeddedService:
    """Any thread may call its methods. Making one waits until its models have loaded, or raises why they did not."""

    def __init__(self, settings: Settings, resolve: Resolver) -> None:
        self.service = Service(settings)
        self.is_open, self._direct = True, DirectCalls(self.service)
        self._lock = threading.Lock()  # It keeps a call from being posted after the loop was told to stop.
        self._loop = uvloop.new_event_loop()
        self._stopping = asyncio.Event()
        loaded = Future[None]()
        self._thread = threading.Thread(target=self._run, args=(resolve, loaded), name="ffnserve", daemon=True)
        _running.add(self)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:
            self.stop()
            raise

    def infer(self, call: ArrayCall) -> Result:
        """Raises RequestError. If the wait is interrupted, as by Ctrl-C, no more is spent on the call."""
        if self.is_open and (result := self._direct.answer(call)):
            return result
        outcomes = SimpleQueue[Result | RequestError]()
        tickets: list[Ticket] = []

        def start() -> None:
            tickets.append(ticket := self.service.admit(new_request_id(None), "", finish))
            ticket.run(call.answer(self.service, ticket))

        def finish(outcome: Result | RequestError) -> None:
            tickets.pop().close("ok")  # One that failed has closed itself already.
            outcomes.put(outcome)

        def cancel() -> None:
            if tickets:
                tickets.pop().close("disconnected")

        try:
            self._post(start)
            outcome = outcomes.get()
        except BaseException:
            with suppress(RequestError):
                self._post(cancel)
            raise
        if isinstance(outcome, RequestError):
            raise RequestError(outcome.code, str(outcome))  # Raising this one would tie it to the frame that holds it.
        with suppress(RequestError):  # The model may have been replaced since.
            self._direct.learn(call, outcome)
        return outcome

    def stop(self) -> None:
        """Takes no more calls. The service ends once it has answered those that it has."""
        with self._lock:
            if self.is_open:
                self.is_open = False
                self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        """Stops, and waits for the end."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
            with self._direct.running:
                pass

    def _post(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self.is_open:
                raise RequestError("draining", "the client was closed during this call")
            self._loop.call_soon_threadsafe(callback)

    def _run(self, resolve: Resolver, loaded: Future[None]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(resolve, loaded))

    async def _serve(self, resolve: Resolver, loaded: Future[None]) -> None:
        loading = asyncio.create_task(self._load(resolve, loaded))
        await self._stopping.wait()
        loading.cancel()
        await drain(self.service)
        self.service.close()

    async def _load(self, resolve: Resolver, loaded: Future[None]) -> None:
        try:
            await load(self.service, resolve, self._die)
        except Exception as error:
            return loaded.set_exception(error)
        loaded.set_result(None)
        await maintain(self.service)

    def _die(self, reason: str) -> None:
        self.stop()
        for ticket in list(self.service.ledger.tickets):
            ticket.fail(RequestError("unavailable", f"the service stopped, because {reason}"))


@atexit.register
def _close_all() -> None:
    """A batch that was still running would lose its weights and its code as the interpreter ends."""
    for embedded in list(_running):
        embedded.close()


def _disown_all() -> None:
    for embedded in _running:
        embedded.is_open, embedded._lock = False, threading.Lock()
        _inherited.append(embedded)
    _running.clear()


os.register_at_fork(after_in_child=_disown_all)
