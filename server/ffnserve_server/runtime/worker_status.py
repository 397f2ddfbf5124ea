"""How the workers of one server hear of each other: each keeps a file of its metrics, and one of its models."""

import fcntl
from contextlib import suppress
from pathlib import Path

import orjson

from ..core.metrics import Sample, without_gauges
from ..core.served_models import ServedModels


class WorkerStatus:
    """One worker's view of the files. A worker first writes its own when it has loaded its models."""

    def __init__(self, folder: Path, workers: int, slot: int = 0) -> None:
        self.slot, self._folder = slot, folder
        self._paths = [folder / str(number) for number in range(workers)]
        self._all_loaded = False  # This is remembered, since a system may clear out old temporary files.
        self._published: list[Sample] = []
        self._served: ServedModels | None = None

    def all_loaded(self) -> bool:
        self._all_loaded = self._all_loaded or all(path.exists() for path in self._paths)
        return self._all_loaded

    def inherited_samples(self) -> list[Sample]:
        return _read_samples(self._paths[self.slot])

    def their_samples(self) -> list[Sample]:
        return [sample for path in self._their_paths() for sample in _read_samples(path)]

    def publish(self, samples: list[Sample]) -> None:
        if samples != self._published and _write(self._paths[self.slot], orjson.dumps(samples)):
            self._published = samples
        if self._served and not _served_path(self._paths[self.slot]).exists():
            self.publish_served(self._served)

    def siblings(self) -> list[ServedModels]:
        """The models of the other workers that are serving."""
        found = []
        for path in self._their_paths():
            with suppress(FileNotFoundError):
                found.append(ServedModels.from_json(_served_path(path).read_text()))
        return found

    def join(self, served: ServedModels, watching: bool) -> str | None:
        """Publishes this worker's first models, or says how they differ from another's. One worker joins at a time."""
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for sibling in self.siblings():
                if difference := served.difference(sibling, watching):
                    return difference
            self.publish_served(served)
        return None

    def publish_served(self, served: ServedModels) -> None:
        path = _served_path(self._paths[self.slot])
        if served != self._served or not path.exists():
            self._served = served
            if not _write(path, served.to_json().encode()):
                path.unlink(missing_ok=True)  # An old one would mislead, and `publish` writes a missing one.

    def retire(self, slot: int) -> None:
        """The supervisor calls this for a worker that has died. It serves nothing now, but what it counted stands."""
        path = self._paths[slot]
        if _served_path(path).exists():
            _served_path(path).unlink()
            if samples := _read_samples(path):
                _write(path, orjson.dumps(without_gauges(samples)))

    def _their_paths(self) -> list[Path]:
        return [path for slot, path in enumerate(self._paths) if slot != self.slot]


def _served_path(path: Path) -> Path:
    return path.with_suffix(".models")


def _read_samples(path: Path) -> list[Sample]:
    return orjson.loads(path.read_bytes()) if path.exists() else []


def _write(path: Path, content: bytes) -> bool:
    """Gives whether it could. A full disk must not stop requests."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:
        return False
    return True
