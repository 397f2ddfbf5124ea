"""How the workers of one server hear of each other: each keeps one small file of its metrics up to date."""

from contextlib import suppress
from pathlib import Path

import orjson

from ..core.metrics import Sample


class WorkerStatus:
    """One worker's view of the files. A worker first writes its own when it has loaded its models."""

    def __init__(self, folder: Path, workers: int, slot: int = 0) -> None:
        self.slot = slot
        self._paths = [folder / str(number) for number in range(workers)]
        self._all_loaded = False  # This is remembered, since a system may clear out old temporary files.
        self._published: list[Sample] = []

    def all_loaded(self) -> bool:
        self._all_loaded = self._all_loaded or all(path.exists() for path in self._paths)
        return self._all_loaded

    def inherited_samples(self) -> list[Sample]:
        return _read(self._paths[self.slot])

    def their_samples(self) -> list[Sample]:
        return [sample for slot, path in enumerate(self._paths) if slot != self.slot for sample in _read(path)]

    def publish(self, samples: list[Sample]) -> None:
        if samples == self._published:
            return
        path = self._paths[self.slot]
        partial = path.with_suffix(".partial")
        with suppress(OSError):  # A full disk must not stop requests.
            partial.write_bytes(orjson.dumps(samples))
            partial.replace(path)
            self._published = samples


def _read(path: Path) -> list[Sample]:
    return orjson.loads(path.read_bytes()) if path.exists() else []
