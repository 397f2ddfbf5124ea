"""A request's bytes while they arrive, on any transport."""

import numpy as np

from ..core.service import Service
from ..core.ticket import Ticket
from ..protocols.messages import Body


class Upload:
    """Bytes are charged as they arrive. It has memory for the rest only while the budget reserves that much."""

    def __init__(
        self, service: Service, ticket: Ticket, declared: int, expected: int, is_rows: bool, offset: int = 0
    ) -> None:
        """`declared` is its size, or 0 if that is unknown, and `expected` what its request will hold in all.

        Its bytes begin `offset` past an aligned address. Raises RequestError if there is no room.
        """
        self._ticket, self._offset, self._end = ticket, offset, offset
        self._buffer: memoryview | bytearray = bytearray(offset)
        if declared:
            ticket.check_room(declared)
            ticket.reserve(expected if expected <= service.ledger.limit else ticket.held + declared)
            self._buffer = service.buffer(offset + declared) if is_rows else np.empty(offset + declared, np.uint8).data
        ticket.on_stall = self._shrink

    @property
    def size(self) -> int:
        return self._end - self._offset

    def append(self, chunk: Body) -> None:
        start = self._end
        self.filled(len(chunk))
        self._buffer[start : self._end] = chunk

    def room(self) -> memoryview | None:
        """The place for the next bytes, if they can be read straight into it. Then call `filled`."""
        return self._buffer[self._end :] if isinstance(self._buffer, memoryview) else None

    def filled(self, size: int) -> None:
        self._ticket.hold(size)
        self._end += size

    def finish(self) -> memoryview:
        self._ticket.end_upload()
        return memoryview(self._buffer)[self._offset : self._end]

    def _shrink(self) -> None:
        if isinstance(self._buffer, memoryview):
            self._buffer = bytearray(self._buffer[: self._end])
