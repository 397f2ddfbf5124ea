"""Finds passed deadlines and callers who have left. One timer serves all, so a quick request pays for none."""

import asyncio
from time import monotonic

from .exchange import TICK_SECONDS, Exchange


class Watchdog:
    def __init__(self) -> None:
        self.exchanges: set[Exchange] = set()
        self._ticking = False

    def add(self, exchange: Exchange) -> None:
        self.exchanges.add(exchange)
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        now = monotonic()
        for exchange in self.exchanges:
            exchange.inspect(now)
        self._ticking = bool(self.exchanges)
        if self._ticking:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
