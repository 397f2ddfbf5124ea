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


class Place(NamedTuple):
    entry: Entry  # It keeps its version while the model is served, or is waiting for another try.
    identity: Identity | None  # Only a served model has one.


class LineUp(NamedTuple):
    sources: list[Path]
    places: dict[str, Place]

    def difference(self, sibling: Self, watching: bool) -> str | None:
        """Why a worker with this line-up may not serve beside `sibling`, or None if it may."""
        for name in sorted(self.places.keys() | sibling.places.keys()):
            ours, theirs = (line_up.places.get(name) for line_up in (self, sibling))
            our_identity, their_identity = (place.identity if place else None for place in (ours, theirs))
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
        places = {}
        for name, ((path, version, problem), identity) in fields.items():
            entry = Entry(Path(path), version and Version(Path(version[0]), tuple(version[1])), problem)
            places[name] = Place(entry, identity and Identity(identity[0], tuple(identity[1])))
        return cls([Path(source) for source in sources], places)
