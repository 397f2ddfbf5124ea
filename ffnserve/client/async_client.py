"""The client for asyncio."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from . import cancellation
from .client import Client

P = ParamSpec("P")
T = TypeVar("T")
_CALLS_AT_ONCE = 64


def _awaited(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def call(self: "AsyncClient", /, *arguments: P.args, **named: P.kwargs) -> T:
        this_call = cancellation.Cancellation()

        def work() -> T:
            cancellation.CURRENT.set(this_call)
            return method(self._client, *arguments, **named)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except asyncio.CancelledError:
            this_call.cancel()
            raise

    call.__name__, call.__doc__, call.__wrapped__ = method.__name__, method.__doc__, method  # type: ignore[attr-defined]
    return call


class AsyncClient:
    """Client's methods, to be awaited. Up to 64 calls run at once, on threads of its own; the rest wait their turn.

    Cancelling a call closes its connection, so the server spends no more on it.

    Args:
        url, api_key, timeout, retries: As for `Client`.

    Example:
        async with AsyncClient("http://127.0.0.1:8000") as client:
            y = await client.transform("gpt2", x, layer=3)
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, timeout: float = 60, retries: int = 3
    ) -> None:
        self.__setstate__(Client(url, api_key, timeout, retries))

    def __getstate__(self) -> Client:
        return self._client

    def __setstate__(self, client: Client) -> None:
        self._client, self._threads = client, ThreadPoolExecutor(_CALLS_AT_ONCE, "ffnserve")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    close = _awaited(Client.close)
    models = _awaited(Client.models)
    describe = _awaited(Client.describe)
    transform = _awaited(Client.transform)
    neurons = _awaited(Client.neurons)
    gradient = _awaited(Client.gradient)
    experts = _awaited(Client.experts)
    neuron = _awaited(Client.neuron)
