"""Limits how many messages are read at once.

grpcio gives a message whole, and says nothing of its size before, so the budget cannot count it as it arrives.
"""

import asyncio
from weakref import WeakValueDictionary

from .call import Call

_AT_ONCE, _AT_ONCE_FOR_A_CONNECTION = 16, 4
_TURN_SECONDS = 1


class Uploads:
    """A connection may take only some of the turns, and a slow message gives up its turn, so none holds up the rest."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._connections = WeakValueDictionary[str, asyncio.Semaphore]()

    async def read(self, call: Call) -> bytes | None:
        own = self._connections.setdefault(call.context.peer(), asyncio.Semaphore(_AT_ONCE_FOR_A_CONNECTION))
        await own.acquire()
        taken, timer = [own], None

        def give_up_turn() -> None:
            while taken:
                taken.pop().release()

        try:
            await self._turns.acquire()
            taken.append(self._turns)
            timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, give_up_turn)
            return await call.read()
        finally:
            if timer:
                timer.cancel()
            give_up_turn()
