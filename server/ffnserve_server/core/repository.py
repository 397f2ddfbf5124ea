"""Which models are on disk, under which names, and which of them are loaded."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import LoadError, RequestError, quoted, unknown_model
from ..format.manifest import MANIFEST
from .model import Model

log = logging.getLogger("ffnserve")


class _Version(NamedTuple):
    folder: Path  # with links resolved, so that an alias and its target are one version
    stamp: tuple[int, ...]


class _Failure(NamedTuple):
    reason: str
    files: object  # as they were. A copy may bring the manifest first, so any change earns another try.


def model_folders(source: Path) -> list[Path]:
    """The model at `source` or, if it is a repository, the models in it."""
    if (source / MANIFEST).exists():
        return [source]
    children = sorted(source.iterdir()) if source.is_dir() else []
    # os.path.exists, unlike Path.exists, is false for a folder that we may not enter, such as lost+found.
    return [child for child in children if not child.name.startswith(".") and os.path.exists(child / MANIFEST)]  # noqa: PTH110


class Repository:
    """`refresh` runs on another thread than the readers, so it replaces each table whole."""

    def __init__(self, sources: Sequence[Path], load: Callable[[Path], Model]) -> None:
        self._sources, self._load = [Path(os.path.abspath(source)) for source in sources], load  # noqa: PTH100
        self._outcomes: dict[_Version, Model | _Failure] = {}
        self._vanished: set[str] = set()
        self.models: dict[str, Model] = {}
        self.failures: dict[str, str] = {}
        # Transports keep here what they have worked out from the models. It is dropped when any model changes.
        self.derived: dict[Any, Any] = {}

    def get(self, name: str) -> Model:
        if model := self.models.get(name):
            return model
        if reason := self.failures.get(name):
            raise RequestError("unknown_model", f"model {quoted(name)} failed to load: {reason}")
        raise unknown_model(name, self.models)

    def refresh(self) -> None:
        """Loads what is new or changed, and forgets what is gone. After a broken update, the old version stays."""
        outcomes: dict[_Version, Model | _Failure] = {}
        models, failures = {}, {}
        for name, version in self._scan():
            if name in models or name in failures:
                failures[name] = "two sources have a model of this name; rename one"
                continue
            outcome = outcomes[version] = outcomes.get(version) or self._outcome(version)
            if isinstance(outcome, Model):
                models[name] = outcome
            else:
                failures[name] = outcome.reason
                if name in self.models:
                    models[name] = self.models[name]
        # Swapping a folder or a link can take two steps, so a name must be missing twice running.
        self._vanished = self.models.keys() - models.keys() - self._vanished
        models |= {name: self.models[name] for name in self._vanished}
        outcomes = {version: old for version, old in self._outcomes.items() if old in models.values()} | outcomes
        for name, model in models.items():
            if self.models.get(name) is not model:
                log.info("loaded %s on %s, fingerprint %s", quoted(name), model.device.name, model.manifest.fingerprint)
                model.device.report(name, model.manifest.precision)
        for name in self.models.keys() - models.keys():
            log.info("unloaded %s", quoted(name))
        for name, reason in failures.items() - self.failures.items():
            log.error("model %s failed to load: %s", quoted(name), reason)
        changed = models != self.models
        self._outcomes, self.models, self.failures = outcomes, models, failures
        if changed:
            self.derived = {}  # This comes last, so that nothing from the old models is put in the new table.

    def _scan(self) -> Iterator[tuple[str, _Version]]:
        for source in self._sources:
            for folder in model_folders(source):
                with suppress(FileNotFoundError):  # It is being removed.
                    target = folder.resolve()
                    yield folder.name, _Version(target, _stamp(target / MANIFEST))

    def _outcome(self, version: _Version) -> Model | _Failure:
        known = self._outcomes.get(version)
        if isinstance(known, Model):
            return known
        files = None
        try:
            files = {path.name: _stamp(path) for path in version.folder.iterdir()}
            return known if known and known.files == files else self._load(version.folder)
        except Exception as error:  # One model, however broken, must not stop the others.
            return _Failure(" ".join((str(error) if isinstance(error, LoadError) else repr(error)).split()), files)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat() if path.name == MANIFEST else path.lstat()
    return status.st_ino, status.st_ctime_ns, status.st_size
