"""Lets calls that have arrived together reach the scheduler together.

grpcio hands over one new call in every few passes of the loop, however many it has. Each would seem to be alone, and
would get a batch of its own.
"""

import asyncio
from collections.abc import Callable

_MOST_GATHERED = 32
# grpcio's next call, if it has one, begins within this many passes of the loop.
_PASSES = 6
# A call that has begun, and whose message is not here by then, is still on its way. Nobody waits for it.
_MESSAGE_SECONDS = 0.002


class Arrivals:
    """A lone call loses only a few idle passes of the loop."""

    def __init__(self) -> None:
        self._gathered: list[Callable[[], None]] = []
        self._begun = 0
        self._newest_is_read = True
        self._pending: asyncio.Handle | None = None

    def begin(self) -> int:
        """Notes a new call, and gives its number."""
        self._begun += 1
        self._newest_is_read = False
        return self._begun

    def add(self, number: int, start: Callable[[], None]) -> None:
        """The call has its message. `start` is called once grpcio has no other call ready."""
        self._gathered.append(start)
        self._newest_is_read |= number == self._begun
        if self._pending:
            self._pending.cancel()
        if len(self._gathered) == _MOST_GATHERED:
            self._start_all()
        else:
            self._look_again(_PASSES)

    def _look_again(self, passes: int) -> None:
        if not self._newest_is_read:
            self._pending = asyncio.get_running_loop().call_later(_MESSAGE_SECONDS, self._start_all)
        elif passes:
            self._pending = asyncio.get_running_loop().call_soon(self._look_again, passes - 1)
        else:
            self._start_all()

    def _start_all(self) -> None:
        gathered, self._gathered, self._pending = self._gathered, [], None
        for start in gathered:
            start()
