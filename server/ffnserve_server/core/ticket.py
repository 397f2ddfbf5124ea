"""One admitted request: its deadline, the bytes that it holds, and the work that is being done for it."""

import asyncio
import itertools
import logging
import re
import secrets
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from enum import Enum
from time import monotonic
from typing import Any, ParamSpec, TypeVar

from ..errors import RequestError, our_fault, overloaded, too_large, too_late
from .metrics import Metrics
from .records import Observer, Record

log = logging.getLogger("ffnserve")
P = ParamSpec("P")
T = TypeVar("T")

# NumPy's work on more bytes than this goes to a thread, so that probes and small requests are answered meanwhile.
LARGE_BYTES = 1 << 20
_TICK_SECONDS = 0.05
# A request keeps its reservation while it takes up this share of it between reviews, or all of it in two minutes.
_REVIEW_SECONDS, _LEAST_PROGRESS = 0.25, 1 / 480
# An upload that has been below that pace for this long is refused, if another request needs its room.
_PREEMPT_SECONDS = 1
# Callers that retry at once would keep the machine busy with bytes that are dropped, and starve the admitted requests.
# So past this many refused uploads in this time, a transport waits before it answers one.
_PROMPT_REFUSALS, _CROWD_SECONDS = 16, 2
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_PROCESS_ID, _numbers = secrets.token_hex(6).encode(), itertools.count(1)


class Suspension(Enum):
    """Why a request's work has stopped for now."""

    PAUSE = "It has had its turn, and goes on in the next pass of the event loop."
    WAIT = "It goes on when whatever it waits for calls `Ticket.resume`."


# A request's work is a generator, which its ticket runs. It reads like a coroutine, with `yield from` for `await`,
# but needs no task and no future. Those would cost a one-token request more than all of its checks do.
Steps = Generator[Suspension, None, T]
PAUSE, WAIT = Suspension.PAUSE, Suspension.WAIT


class Ledger:
    """The open tickets of one worker, and the budget of bytes that they share."""

    def __init__(self, limit: int, metrics: Metrics) -> None:
        self.limit, self.metrics = limit, metrics
        self.held = 0  # These bytes are being received, computed or sent.
        self.reserved = 0  # These are promised to requests that are still arriving.
        self.shared = 0  # Of the bytes held, these are memory that connections share with their clients.
        self.tickets: set[Ticket] = set()
        self.stalled: set[Ticket] = set()  # These uploads give way to any request that needs their room.
        self._refused = deque[float](maxlen=_PROMPT_REFUSALS)  # These are the times of the latest refused uploads.
        self.ticking = False
        self.observers: list[Observer] = []

    def make_room(self, size: int, asking: "Ticket | None" = None) -> bool:
        """Whether `size` more bytes fit. Stalled uploads are refused, largest first, if that makes them fit."""
        excess = self.held + self.reserved + size - self.limit
        if excess <= 0:
            return True
        others = sorted(self.stalled - {asking}, key=lambda ticket: ticket.held)
        if sum(ticket.held for ticket in others) < excess:
            return False
        while others and self.held + self.reserved + size > self.limit:
            others.pop().fail(overloaded())
        return self.held + self.reserved + size <= self.limit

    def should_delay_refusal(self) -> bool:
        """Notes an upload for which there is no room, and says whether such refusals now come in a crowd."""
        now, refused = monotonic(), self._refused
        is_crowd = len(refused) == refused.maxlen and now - refused[0] < _CROWD_SECONDS
        refused.append(now)
        return is_crowd

    def hold_shared(self, size: int) -> None:
        """Idle connections keep their memory, so together they may have only half of the budget."""
        if self.shared + size > self.limit // 2 or not self.make_room(size):
            raise overloaded()
        self.held += size
        self.shared += size

    def release_shared(self, size: int) -> None:
        self.held -= size
        self.shared -= size

    def report(self, record: Record, outcome: str) -> None:
        """Tells the observers of a request that has ended."""
        record.outcome, record.seconds = outcome, monotonic() - record.started
        for observe in self.observers:
            try:
                observe(record)
            except Exception:  # The request has ended, and the next must not suffer.
                log.exception("a request could not be logged or traced")

    def tick_later(self) -> None:
        """One timer serves all tickets, so a quick request pays for none."""
        self.ticking = bool(self.tickets)
        if self.ticking:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self.tick_later()
        now = monotonic()
        for ticket in list(self.tickets):
            if ticket in self.tickets:  # One review can close another ticket.
                ticket.review(now)


class Ticket:
    """`on_done` is called at most once: with what the work returned, or with a RequestError.

    A ticket that fails closes itself. The transport closes any other, once the reply has left or the caller has.
    """

    __slots__ = (
        *("_expected", "_held_at_review", "_ledger", "_moved", "_on_done", "_reserved", "_reviewed", "_steps"),
        *("deadline", "first_byte", "held", "id", "model_name", "on_stall", "record", "started", "tokens"),
    )

    def __init__(
        self, ledger: Ledger, request_id: bytes, model_name: str, timeout: float, on_done: Callable[[Any], None]
    ) -> None:
        self._ledger, self.id = ledger, request_id
        self._on_done: Callable[[Any], None] | None = on_done
        self._steps: Steps[Any] | None = None
        self.started = self.first_byte = self._reviewed = self._moved = monotonic()
        self.deadline = self.started + timeout
        self.model_name = model_name
        self.record: Record | None = None  # The transport sets this if there are observers.
        self.on_stall: Callable[[], None] | None = None  # An upload sets this, to hear that it lost its reservation.
        self.tokens = self.held = self._held_at_review = self._reserved = self._expected = 0
        ledger.tickets.add(self)
        if not ledger.ticking:
            ledger.tick_later()

    def hold(self, size: int) -> None:
        """Takes bytes from the budget until the ticket closes. They come from its reservation first."""
        ledger = self._ledger
        if ledger.held + ledger.reserved + size - self._reserved > ledger.limit:
            self.check_room(size)
        if self._reserved:
            promised = min(size, self._reserved)
            self._reserved -= promised
            ledger.reserved -= promised
        self.held += size
        ledger.held += size

    def shorten(self, timeout: float) -> None:
        """Brings the deadline forward to this many seconds from admission, unless it is sooner already."""
        self.deadline = min(self.deadline, self.started + timeout)

    def check_room(self, size: int) -> None:
        """Refuses now what `hold` would refuse later."""
        if self.held + size > self._ledger.limit:
            raise too_large("request, with its reply,", self.held + size, "--max-pending-bytes", self._ledger.limit)
        if not self._ledger.make_room(size - self._reserved, self):
            raise overloaded()

    def reserve(self, total: int) -> None:
        """Sets aside all that the request expects to hold, so that uploads cannot crowd out each other's replies."""
        ledger = self._ledger
        if total > ledger.limit:
            return  # It is only an estimate. `hold` will refuse the request if it really is too large.
        self._expected = total
        more = total - self.held - self._reserved
        if more > 0:
            if not ledger.make_room(more, self):
                raise overloaded()
            self._reserved += more
            ledger.reserved += more

    def end_upload(self) -> None:
        self.on_stall = None
        self._ledger.stalled.discard(self)

    def run(self, steps: Steps[Any]) -> None:
        """Starts the request's work. It runs at once, as far as it can."""
        self._steps = steps
        self.resume()

    def resume(self) -> None:
        if self._steps is None:
            return
        try:
            if next(self._steps) is PAUSE:
                asyncio.get_running_loop().call_soon(self.resume)
            return
        except StopIteration as end:
            result = end.value
        except Exception as error:
            return self.fail(error)
        on_done, self._on_done, self._steps = self._on_done, None, None
        assert on_done is not None
        on_done(result)

    def wait_for(self, future: "asyncio.Future[T]") -> Steps[T]:
        """The future is cancelled if the ticket closes first."""
        future.add_done_callback(self._resume_after)
        try:
            yield WAIT
            return future.result()
        finally:
            future.cancel()
            del future  # Its error refers to this frame, and the cycle would keep the request's memory.

    def compute(self, size: int, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> Steps[T]:
        """Calls a function that frees the GIL while it works on `size` bytes: on a thread, if they are many."""
        if size <= LARGE_BYTES:
            return function(*arguments, **named)
        return (yield from self.wait_for(asyncio.ensure_future(asyncio.to_thread(function, *arguments, **named))))

    def fail(self, error: Exception) -> None:
        if on_done := self._on_done:
            refusal = explain(self.id, error)
            self.close(refusal.code)
            on_done(refusal)

    def close(self, outcome: str) -> None:
        """Cancels any work, frees the bytes and counts the outcome: ok, disconnected, or an error's code."""
        ledger = self._ledger
        if self not in ledger.tickets:
            return
        ledger.tickets.remove(self)
        ledger.held -= self.held
        metrics = ledger.metrics
        metrics.requests[self.model_name, outcome] += 1
        metrics.request_seconds[self.model_name].observe(monotonic() - self.first_byte)
        if self._reserved:
            ledger.reserved -= self._reserved
        if record := self.record:
            record.model, record.tokens, record.started = self.model_name, self.tokens, self.first_byte
            ledger.report(record, outcome)
        if outcome == "ok":
            metrics.tokens[self.model_name] += self.tokens
            return
        self.end_upload()
        steps, self._steps, self._on_done = self._steps, None, None
        if steps is not None:
            steps.close()

    def review(self, now: float) -> None:
        """Ends a request that is late. One that has stalled loses its reservation until it moves again."""
        if now > self.deadline:
            self.fail(too_late())
        elif (self._expected or self.on_stall) and now - self._reviewed >= _REVIEW_SECONDS:
            progress = self.held - self._held_at_review
            self._reviewed, self._held_at_review = now, self.held
            if progress > max(self._expected, self.held) * _LEAST_PROGRESS:
                self._moved = now
                self._ledger.stalled.discard(self)
                with suppress(RequestError):
                    self.reserve(self._expected)
                return
            self._ledger.reserved -= self._reserved
            self._reserved = 0
            if self.on_stall:
                self.on_stall()
                if now - self._moved >= _PREEMPT_SECONDS:
                    self._ledger.stalled.add(self)

    def _resume_after(self, future: "asyncio.Future[Any]") -> None:
        if not future.cancelled():
            self.resume()


def new_request_id(given: bytes | None) -> bytes:
    """The caller's own, if it is fit for a header and a log."""
    return given if given and _USABLE_ID.fullmatch(given) else b"%b-%d" % (_PROCESS_ID, next(_numbers))


def explain(request_id: bytes, error: Exception) -> RequestError:
    """What to tell the caller. Anything but a RequestError is our fault, and only the log gets its cause."""
    if isinstance(error, RequestError):
        refusal, cause = error, None  # The engine logs the cause of its own faults.
    else:
        refusal, cause = our_fault(), error
    if refusal.code == "internal":
        log.error("request %s failed", request_id.decode(), exc_info=cause, extra={"request_id": request_id.decode()})
    return refusal.with_traceback(None)
