"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import copy
import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from .hub_records import ABSENT, recall, remember
from .quantisation_settings import misread_by_transformers

# Gemma Scope's coders are published as one of these, with or without a config.
_WITHOUT_CONFIG = ("params.npz", "params.safetensors")
MARKERS = ("config.json", "cfg.json", "adapter_config.json", *_WITHOUT_CONFIG)
_SHA256_DIGITS = 64


class CheckpointError(ValueError):
    """A checkpoint cannot be found, or is not one that we can compute exactly."""


class HubUnreachableError(CheckpointError):
    """The Hub gave no answer about a file, so whether it exists is not known."""


class _Missing(CheckpointError):
    """A file is known to be absent."""


class Files:
    """`source` is a folder, a Hub id or ID@REVISION. Hub files are downloaded one by one, when first asked for."""

    def __init__(self, source: str, subfolder: str | None = None, revision: str | None = None) -> None:
        self._subfolder, path = subfolder and subfolder.strip("/"), Path(source).expanduser()
        if path.name in _WITHOUT_CONFIG and path.is_file():
            path = path.parent
        self._folder = self._top = Path(os.path.abspath(path / (self._subfolder or "")))  # noqa: PTH100
        self._repo: str | None = None
        if path.is_dir():
            self.name = self.label = self._folder.name
            if self.has("modules.json"):  # Older sentence-transformers folders keep the model one level down.
                self._folder = next(self._folder.glob("0_*/config.json"), self._folder / "config.json").parent
        elif path.exists():
            raise CheckpointError(
                f"{source} is a file; give the checkpoint's folder, which has its config.json. "
                "serve and export also take a .gguf, .onnx or .pt2 file"
            )
        elif "://" in source:  # It may hold a token, so it is not repeated.
            raise CheckpointError("a URL is not a source; give a folder or a Hugging Face id, such as ORG/MODEL")
        elif source.startswith((".", "/", "~")):
            raise CheckpointError(f"there is no folder {source}")
        else:
            self._repo, _, named = source.partition("@")
            self.label, self._revision = source, named or revision
            self.name = self._repo.rpartition("/")[2]

    @property
    def is_on_hub(self) -> bool:
        return self._repo is not None

    @property
    def folder_name(self) -> str | None:
        """None at the top of a repository on the Hub."""
        return (self._subfolder and Path(self._subfolder).name) if self._repo else self._top.name

    @property
    def location(self) -> str:
        """The whole path or id, from which some publishers' names say what a checkpoint is for."""
        return f"{self._repo}/{self._subfolder or ''}" if self._repo else str(self._top)

    def is_at(self, other: "Files") -> bool:
        """Whether both are one folder, on disk or in one repository. Their revisions may differ."""
        if self.is_on_hub or other.is_on_hub:
            return self.location == other.location
        return self._folder.resolve() == other._folder.resolve()

    def relative(self, path: str) -> "Files":
        """Another folder of the same source and revision."""
        other = copy.copy(self)
        other._folder = other._top = Path(os.path.normpath(self._top / path))
        other._subfolder = "/".join(Path(os.path.normpath(Path(self._subfolder or "", path))).parts) or None
        return other

    def config_name(self) -> str:
        """The file that says what kind of checkpoint this is."""
        try:
            return self.get("config.json").name
        except _Missing as error:
            for name in filter(self.has, MARKERS[1:]):
                return name
            raise CheckpointError(
                f"{error}. If the checkpoint is further in, export it with --subfolder. "
                "For GGUF, name the file, or a variant as in ORG/REPOSITORY:Q4_K_M"
            ) from error

    def revision(self) -> str:
        """Changes whenever the checkpoint does, and costs no more than its config to find out."""
        name = self.config_name()
        if self._repo is not None:
            return self.label
        paths = sorted(self._folder.resolve().iterdir())
        if name == "config.json" and (weights := self.read_json(name).get("transformers_weights")):
            paths.append(self.get(str(weights)))
        statuses = {str(path): path.stat() for path in paths if path.is_file()}
        return repr([(name, status.st_size, status.st_mtime_ns) for name, status in statuses.items()])

    def for_transformers(self) -> dict[str, Any]:
        """Arguments with which `from_pretrained` reads these same files, and runs none of their code."""
        config = self.read_json("config.json")  # This settles the revision.
        with suppress(HubUnreachableError):  # Offline, the cache may not know of files that few checkpoints have.
            if scheme := misread_by_transformers(config, self.has):
                raise CheckpointError(
                    f"{self.label} is quantised with {scheme}, and transformers would load its weights wrongly; "
                    "its FFNs can be served, but only for a model that another runtime loads"
                )
        if self.has("adapter_config.json") and not find_spec("peft"):
            raise CheckpointError(f"{self.label} has an adapter, which transformers would ignore; install peft")
        revision = {"revision": self._revision} if self._repo else {}
        return {
            "pretrained_model_name_or_path": self._repo or str(self._folder),
            "trust_remote_code": False,
            **revision,
        }

    def has(self, name: str) -> bool:
        try:
            self.get(name)
        except _Missing:
            return False
        return True

    def get(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{self.label} names the file {name!r}, which is outside its folder")
        if self._repo is None:
            if (self._folder / name).is_file():
                return self._folder / name
            if os.path.lexists(self._folder / name):
                raise CheckpointError(f"{self._folder / name} is a broken link, or is not a file; copy it again")
            raise _Missing(f"{self._folder} has no {name}")
        with self._hub_errors(name):
            path = Path(hub.hf_hub_download(self._repo, name, subfolder=self._subfolder, revision=self._revision))
        # The cache files a download under its commit. Every later file must come from the same one.
        self._revision = path.parents[len(Path(self._subfolder or "", name).parts) - 1].name
        self.label = "/".join(filter(None, [f"{self._repo}@{self._revision}", self._subfolder]))
        return path

    def parse_json(self, name: str) -> object:
        content = self.get(name).read_bytes()
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{name} of {self.label} is not valid JSON: {error}") from error

    def read_json(self, name: str) -> dict[str, Any]:
        if not isinstance(parsed := self.parse_json(name), dict):
            raise CheckpointError(f"{name} of {self.label} is not a JSON object")
        return parsed

    def digest(self, name: str) -> str:
        """The file's SHA-256. The Hub knows it for large files, so those need not be downloaded."""
        if self._repo is not None and not isinstance(self._cached(name), str):
            try:
                if digest := self._listed_digest(name):
                    return digest
            except HubUnreachableError:
                warnings.warn(
                    f"the Hub cannot be asked for the digests of {self.label}, so its commit stands in for them, "
                    "and the fingerprint differs from that of an export made online",
                    stacklevel=1,
                )
                return self.label
        with self.get(name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _listed_digest(self, name: str) -> str | None:
        assert self._repo is not None
        if len(digest := recall(self._key(name))) == _SHA256_DIGITS:
            return digest
        url = hub.hf_hub_url(self._repo, name, subfolder=self._subfolder, revision=self._revision)
        with self._hub_errors(name):
            digest = hub.get_hf_file_metadata(url).etag or ""
        if len(digest) != _SHA256_DIGITS:
            return None
        remember(self._key(name), digest)
        return digest

    def _key(self, name: str) -> str:
        return f"{self._repo}@{self._revision}/{self._subfolder}/{name}"

    def _cached(self, name: str) -> object:
        """The file's path in the Hub's cache, a marker if the Hub once said 404, or None."""
        assert self._repo is not None
        return hub.try_to_load_from_cache(self._repo, str(Path(self._subfolder or "", name)), None, self._revision)

    def _was_absent(self, name: str) -> bool:
        """Whether the Hub said so earlier: by a 404, or by a list of the commit's files, which `hf download` keeps."""
        assert self._repo is not None
        if (cached := self._cached(name)) is not None:
            return not isinstance(cached, str)
        if recall(self._key(name)) == ABSENT:
            return True
        with suppress(Exception):  # Only some releases of the library keep such a list, and only for some commits.
            listed = {file.path for file in hub.get_cached_repo_tree(self._repo, revision=self._revision)}
            return str(Path(self._subfolder or "", name)) not in listed
        return False

    @contextmanager
    def _hub_errors(self, name: str) -> Iterator[None]:
        """The library's own messages are left out, since they may quote a token."""
        refusal = (
            f"{self.label} is not a folder, and the Hugging Face Hub did not supply its {name}; "
            "check the name and the connection, and set HF_TOKEN if it is private or gated"
        )
        try:
            yield
        except hub_errors.HFValidationError as error:
            raise CheckpointError(f"{self.label} is neither a folder nor a Hugging Face id") from error
        except hub_errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self._repo} has no revision {self._revision!r}") from error
        except Exception as error:  # The library lets through those of whichever HTTP client it uses.
            if isinstance(error, OSError) and error.errno:  # This is about our own disk.
                raise
            if _is_404(error) or _is_404(error.__cause__):  # The library wraps a mirror's 404, and keeps no record.
                remember(self._key(name), ABSENT)
                raise _Missing(refusal) from error
            if self._was_absent(name):
                raise _Missing(refusal) from error
            if isinstance(error, hub_errors.HfHubHTTPError):
                raise CheckpointError(refusal) from error
            raise HubUnreachableError(
                f"{self.label} is not a folder, the Hugging Face Hub could not be asked for its {name}, and the cache "
                "does not tell whether there is one; check the connection, HF_TOKEN and HF_HUB_OFFLINE, and try again"
            ) from error


def _is_404(error: BaseException | None) -> bool:
    """For the file. A repository may answer 404 because the token cannot see it."""
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return False
    return isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code == 404
