"""How the workers of one server hear of each other: each keeps one small file up to date."""

from pathlib import Path
from typing import Any

import orjson


class Board:
    """A worker first posts when it has loaded its models. Its replacement takes over its slot."""

    def __init__(self, folder: Path, size: int) -> None:
        self._paths = [folder / str(slot) for slot in range(size)]
        self._complete = False  # Remembered, since a system may clear out old temporary files.

    def post(self, slot: int, news: Any) -> None:
        partial = self._paths[slot].with_suffix(".partial")
        partial.write_bytes(orjson.dumps(news))
        partial.replace(self._paths[slot])

    def read(self, slot: int) -> Any:
        return orjson.loads(self._paths[slot].read_bytes()) if self._paths[slot].exists() else None

    def read_others(self, own: int) -> list[Any]:
        return [news for slot in range(len(self._paths)) if slot != own and (news := self.read(slot))]

    def complete(self) -> bool:
        self._complete = self._complete or all(path.exists() for path in self._paths)
        return self._complete
