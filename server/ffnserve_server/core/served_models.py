"""What one worker serves under each name, in a form that another worker can copy and compare."""

import json
from pathlib import Path
from typing import NamedTuple, Self

from ffnserve_ir.errors import quoted

from .entries import Entry, Version


class Identity(NamedTuple):
    """Two models with the same identity give the same answers."""

    fingerprint: str
    layers: tuple[str, ...]  # These are the manifest's, since exports of different layers share a fingerprint.


class ModelState(NamedTuple):
    entry: Entry  # It keeps its version while the model is served, or is waiting for another try.
    identity: Identity | None  # Only a served model has one.


class ServedModels(NamedTuple):
    sources: list[Path]
    states: dict[str, ModelState]

    def difference(self, sibling: Self, watching: bool) -> str | None:
        """Why a worker with these models may not serve beside `sibling`, or None if it may."""
        for name in sorted(self.states.keys() | sibling.states.keys()):
            ours, theirs = (served.states.get(name) for served in (self, sibling))
            our_identity, their_identity = (state.identity if state else None for state in (ours, theirs))
            if their_identity and not our_identity:
                problem = ours and ours.entry.problem
                return f"they serve {quoted(name)}, which it cannot load" + (f": {problem}" if problem else " yet")
            if watching:
                continue  # Both follow the same folders, and so come to the same versions.
            if their_identity:
                is_same = our_identity == their_identity
            else:
                is_same = (ours and ours.entry.version) == (theirs and theirs.entry.version)
            if not is_same:
                return f"they have another version of {quoted(name)}"
        return None

    def to_json(self) -> str:
        return json.dumps(self, default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        sources, fields = json.loads(text)
        states = {}
        for name, ((path, version, problem), identity) in fields.items():
            entry = Entry(Path(path), version and Version(Path(version[0]), tuple(version[1])), problem)
            states[name] = ModelState(entry, identity and Identity(identity[0], tuple(identity[1])))
        return cls([Path(source) for source in sources], states)
