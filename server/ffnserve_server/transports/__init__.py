"""Sockets. A transport decodes, calls `Service` and encodes, and knows nothing of batches."""

from typing import Protocol


class Listener(Protocol):
    """One address of a worker."""

    async def start(self) -> None: ...

    def review_connections(self) -> None:
        """Drops peers that have stalled. Called a few times a second."""

    async def stop(self) -> None:
        """Takes no more connections, and waits until each that it has has sent its last reply."""

    def abort(self) -> None:
        """Drops every connection, which ends the wait of `stop`."""
