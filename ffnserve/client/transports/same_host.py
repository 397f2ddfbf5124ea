"""The routes of /v1 on a Unix socket. Large tensors travel in memory that the server shares with each connection."""

import mmap
import os
from functools import partial
from pathlib import Path

import numpy as np

from ..packing import Array
from .connections import Connection, Connections, Reply, connect_to_path
from .http import RAW, HttpTransport

SCHEME = "unix://"
# Fewer bytes than this cross the socket as quickly, and need no memory to be held for them.
_LEAST_SHARED_BYTES = 1 << 16
_ALIGNMENT = 64
_SMALLEST_MEMORY = 1 << 18


class SameHostTransport(HttpTransport):
    def _locate(self, url: str, timeout: float) -> tuple[Connections, str, str]:
        path = url.strip().removeprefix(SCHEME)
        if not path:
            raise ValueError(f"{url!r} has no path; write it as unix:///run/ffnserve.sock")
        return (
            Connections(url.strip(), partial(connect_to_path, str(Path(path).expanduser())), timeout),
            "localhost",
            "",
        )

    def _post(self, target: str, rows: Array, most_bytes: int, out: Array | None = None) -> Reply:
        out_bytes = 0 if out is None else out.nbytes
        if rows.nbytes + out_bytes < _LEAST_SHARED_BYTES:
            return super()._post(target, rows, most_bytes, out)
        out_start = rows.nbytes + -rows.nbytes % _ALIGNMENT

        def talk(connection: Connection, deadline: float | None) -> Reply | None:
            if len(connection.memory) < out_start + out_bytes:
                self._ask_for_memory(connection, out_start + out_bytes, deadline)
            if not connection.memory:
                return None
            np.copyto(np.ndarray(rows.shape, rows.dtype, connection.memory), rows)
            head = self._post_head(target, b"Content-Type: %b\r\nShared-Memory: %d\r\n" % (RAW, rows.nbytes), 0)
            reply = connection.exchange((head,), most_bytes, deadline)
            if reply.status != 200:
                connection.memory = b""  # The server has let go of it.
            elif out is not None:
                if reply.shared_bytes != b"%d" % out_bytes:
                    raise self._not_ours(reply, f"{out_bytes} bytes in shared memory")
                np.copyto(out, np.ndarray(out.shape, out.dtype, connection.memory, out_start))
            return reply

        reply = self._connections.use(talk)
        return self._accepted(reply) if reply else super()._post(target, rows, most_bytes, out)

    def _ask_for_memory(self, connection: Connection, least: int, deadline: float | None) -> None:
        """The connection is left with none if the server's system has no such files, or its budget has no room."""
        size = max(_SMALLEST_MEMORY, 1 << (least - 1).bit_length())  # It doubles, so that it soon stops growing.
        connection.memory, files = b"", list[int]()
        try:
            reply = connection.exchange((self._post_head(f"/v1/memory?bytes={size}", b"", 0),), 0, deadline, files)
            if reply.status == 200 and files:
                # Touching the pages first has them counted as this process's, which is who can keep them.
                connection.memory = mmap.mmap(files[0], size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        finally:
            for file in files:
                os.close(file)


def transport_for(url: str, api_key: str | None, timeout: float) -> HttpTransport:
    return (SameHostTransport if url.strip().startswith(SCHEME) else HttpTransport)(url, api_key, timeout)
