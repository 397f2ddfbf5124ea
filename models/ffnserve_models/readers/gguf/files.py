"""The files of one GGUF model: on disk, or one variant among those of a repository on the Hub."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

import huggingface_hub as hub

from ..sources.files import CheckpointError, Files
from ..sources.hub_records import recall, remember

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_VARIANT = re.compile(r"(?<![^-._])(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|(?:MX|NV)FP4\w*)(?![^-.])", re.IGNORECASE)
_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+(?:@[^:]+)?):(.*)")


def open_files(source: str, subfolder: str | None = None) -> Files:
    """GgufFiles for a path that ends in .gguf, and for ORG/REPOSITORY:VARIANT."""
    path, on_hub = Path(source).expanduser(), _ON_HUB.fullmatch(source)
    if path.is_dir() or "://" in source or not (on_hub or path.suffix.lower() == ".gguf"):
        return Files(source, subfolder)
    if subfolder:
        raise CheckpointError("--subfolder is not for GGUF; name the file, or its variant")
    if on_hub and not path.exists():
        return GgufFiles(*on_hub.groups())
    if not path.is_file():
        raise CheckpointError(f"there is no file {source}; for one on the Hub, give ORG/REPOSITORY:VARIANT")
    return GgufFiles(str(path.parent), path.name)


class GgufFiles(Files):
    """`parts` are the names of the model's files, in order. Most models have one."""

    def __init__(self, place: str, wanted: str) -> None:
        """`wanted` is the name of any of those files in a folder. On the Hub it may be a variant too."""
        super().__init__(place)
        name = self._choose(wanted) if self.is_on_hub else wanted
        self.parts, self.name = _parts(name), PurePosixPath(_model(name)).name
        self.label = self._label = f"{self._repo}@{self._revision}:{_model(name)}" if self.is_on_hub else self.parts[0]

    def get(self, name: str) -> Path:
        path, self.label = super().get(name), self._label
        return path

    def revision(self) -> str:
        if self.is_on_hub:
            return self.label
        paths = [self.get(name) for name in self.parts]
        return repr(
            [self.name, *((str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths)]
        )

    def _choose(self, wanted: str) -> str:
        files = {_model(name): name for name in self._listing() if re.fullmatch(r"(?i)(?!.*mmproj).*\.gguf", name)}
        variants = defaultdict[str, list[str]](list)
        for model in sorted(files):
            variants[[model, *_VARIANT.findall(PurePosixPath(model).name)][-1].upper()].append(model)
        found = [_model(wanted)] if _model(wanted) in files else variants.get(wanted.upper(), [])
        if len(found) > 1:
            raise CheckpointError(
                f"{self._repo} has {len(found)} models of the variant {wanted}; "
                f"after the colon, give one of {', '.join(found)}"
            )
        if not found:
            choices = ", ".join(variants) or "no GGUF files"
            raise CheckpointError(f"{self._repo} has no variant {wanted!r}; it has {choices}")
        return files[found[0]]

    def _listing(self) -> list[str]:
        """The names of the repository's files. It settles the revision."""
        assert self._repo is not None
        key = self._key("*")
        try:
            with self._hub_errors("list of files"):
                info = hub.HfApi().model_info(self._repo, revision=self._revision)
            listing = [info.sha, *(file.rfilename for file in info.siblings or ())]
            remember(key, json.dumps(listing))
        except CheckpointError:
            if not (listing := json.loads(recall(key) or "[]") or self._cached_listing()):
                raise
        self._revision, *names = listing
        return list(map(str, names))

    def _cached_listing(self) -> list[str | None]:
        """The commit and the files that another program has downloaded."""
        with suppress(hub.errors.CacheNotFound):
            for repository in hub.scan_cache_dir(hub.constants.HF_HUB_CACHE).repos:
                for each in repository.revisions if repository.repo_id == self._repo else ():
                    if (self._revision or "main") in (each.commit_hash, *each.refs):
                        paths = (file.file_path.relative_to(each.snapshot_path) for file in each.files)
                        return [each.commit_hash, *(path.as_posix() for path in paths)]
        return []


def _model(name: str) -> str:
    """A file's name without the number of its part and without .gguf."""
    return part[1] if (part := _PART.fullmatch(name)) else re.sub(r"(?i)\.gguf$", "", name)


def _parts(name: str) -> list[str]:
    if not (part := _PART.fullmatch(name)) or not int(part[2]):
        return [name]
    return [f"{part[1]}-{number + 1:05}-of-{part[2]}{part[3]}" for number in range(int(part[2]))]
