"""Which models are loaded, and under which names."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_ir.folder.manifest import MANIFEST, Manifest, read_manifest

from ..errors import RequestError, unknown_model
from .entries import Entry, Version, entry_at, scan, stamp_of, was_removed
from .load_failure import LoadFailure
from .model import Model
from .served_models import Identity, ModelState, ServedModels

log = logging.getLogger("ffnserve")


class Repository:
    """The loaded models. Updated on another thread than its readers', so each table is replaced whole."""

    def __init__(self, sources: Sequence[Path], load: Callable[[Path], Model]) -> None:
        self.sources, self._load = [Path(os.path.abspath(source)) for source in sources], load  # noqa: PTH100
        self._entries: list[Entry] = []  # These are what the last update was asked to serve.
        self._served: dict[str, Entry] = {}  # This is where each model came from.
        self._outcomes: dict[Version, Model | LoadFailure] = {}
        self._vanished: set[str] = set()
        self.models: dict[str, Model] = {}
        self.failures: dict[str, str] = {}
        self.skipped: dict[str, str] = {}  # These models have none of the layers that --layers chose.
        # Transports keep here what they have worked out from the models. It is dropped when any model changes.
        self.derived: dict[Any, Any] = {}

    def get(self, name: str) -> Model:
        if model := self.models.get(name):
            return model
        if reason := self.failures.get(name):
            raise RequestError("unknown_model", f"model {quoted(name)} failed to load: {reason}")
        if reason := self.skipped.get(name):
            raise RequestError("unknown_model", f"model {quoted(name)} is left out by --layers: {reason}")
        raise unknown_model(name, self.models)

    def refresh(self) -> None:
        """Loads what is new or changed, and forgets what was removed. After a broken update, the old version stays."""
        entries = self._scan()
        found = {entry.name for entry in entries}
        missing = {name: entry for name, entry in self._served.items() if name not in found}
        removed = {name for name, entry in missing.items() if was_removed(entry.path)}
        entries += [entry_at(entry.path) for name, entry in missing.items() if name not in removed]
        # Swapping a folder or a link can take two steps, so a name must be missing twice running.
        self._vanished = removed - self._vanished
        self._update(entries + [missing[name] for name in self._vanished])

    def will_retry(self) -> bool:
        """Whether some load failed for a reason that may pass."""
        return any(isinstance(outcome, LoadFailure) and outcome.pause for outcome in self._outcomes.values())

    def retry(self) -> None:
        """Tries those loads again if their pause is over, and takes no notice of what has changed on disk."""
        self._update(self._entries)

    def served_models(self) -> ServedModels:
        states: dict[str, ModelState] = {}
        for entry in self._entries:
            name, outcome = entry.name, entry.version and self._outcomes[entry.version]
            if name in self.models:
                state = ModelState(self._served[name], _identity(self.models[name].manifest))
            elif isinstance(outcome, LoadFailure) and not outcome.pause and not outcome.is_skipped:
                state = ModelState(Entry(entry.path, None, outcome.reason), None)
            else:
                state = ModelState(entry, None)
            states.setdefault(name, state)
        return ServedModels(self.sources, states)

    def follow(self, sibling: ServedModels) -> None:
        """Loads what another worker serves, whatever its names have come to mean on disk."""
        self._update(
            [self._find(entry, identity) if identity else entry for entry, identity in sibling.states.values()]
        )

    def _scan(self) -> list[Entry]:
        return [entry for source in self.sources for entry in scan(source)]

    def _find(self, entry: Entry, identity: Identity) -> Entry:
        """Finds a model whose folder may have been renamed, as `promote` does with a name that was a real folder."""
        assert entry.version is not None
        for candidate in (entry_at(entry.version.folder), *self._scan()):
            with suppress(LoadError):
                if candidate.version and _identity(read_manifest(candidate.version.folder)) == identity:
                    return Entry(entry.path, candidate.version, None)
        return Entry(entry.path, None, f"no folder holds fingerprint {identity.fingerprint} any more")

    def _update(self, entries: list[Entry]) -> None:
        outcomes: dict[Version, Model | LoadFailure] = {}
        models, served = dict[str, Model](), dict[str, Entry]()
        failures, skipped = dict[str, str](), dict[str, str]()
        for entry in entries:
            name, outcome = entry.name, None
            if name in models or name in failures or name in skipped:
                failures[name] = "two sources have a model of this name; rename one"
                continue
            if entry.version:
                outcome = outcomes[entry.version] = outcomes.get(entry.version) or self._outcome(entry.version)
            if isinstance(outcome, Model):
                models[name], served[name] = outcome, entry
            elif outcome and outcome.is_skipped:
                skipped[name] = outcome.reason
            else:
                failures[name] = outcome.reason if outcome else str(entry.problem)
                if name in self.models:
                    models[name], served[name] = self.models[name], self._served[name]
        self._log_changes(models, failures, skipped)
        changed = models != self.models
        self._outcomes = {version: old for version, old in self._outcomes.items() if old in models.values()} | outcomes
        self._entries, self._served = entries, served
        self.models, self.failures, self.skipped = models, failures, skipped
        if changed:
            self.derived = {}  # This comes last, so that nothing from the old models is put in the new table.

    def _outcome(self, version: Version) -> Model | LoadFailure:
        known = self._outcomes.get(version)
        if isinstance(known, Model):
            return known
        files = None
        try:
            files = {path.name: stamp_of(path) for path in version.folder.iterdir()}
            if known and known.files == files and not known.is_due():
                return known
            model = self._load(version.folder)
            if stamp_of(version.folder / MANIFEST) != version.stamp:
                raise LoadError("it was replaced before it had loaded")
            return model
        except Exception as error:  # One model, however broken, must not stop the others.
            return LoadFailure.of(error, files, known)

    def _log_changes(self, models: dict[str, Model], failures: dict[str, str], skipped: dict[str, str]) -> None:
        for name, model in models.items():
            if self.models.get(name) is not model:
                log.info("loaded %s on %s, fingerprint %s", quoted(name), model.device.name, model.manifest.fingerprint)
                model.device.report(name, model.manifest.precision)
        for name in self.models.keys() - models.keys():
            log.info("unloaded %s", quoted(name))
        for name, reason in failures.items() - self.failures.items():
            log.error("model %s failed to load: %s", quoted(name), reason)
        for name, reason in skipped.items() - self.skipped.items():
            log.info("model %s is left out by --layers: %s", quoted(name), reason)


def _identity(manifest: Manifest) -> Identity:
    return Identity(manifest.fingerprint, tuple(layer.name for layer in manifest.layers))
