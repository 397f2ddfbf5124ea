"""What the command line exports: a checkpoint, an adapter, or a .gguf, .onnx or .pt2 file."""

import hashlib
from pathlib import Path

from ffnserve_ir.folder.manifest import Manifest
from ffnserve_ir.selection import select_layers
from ffnserve_ir.weight_formats import Precision
from ffnserve_models.readers.choice import reader_for, revision_of
from ffnserve_models.readers.gguf.files import GgufFiles, open_files
from ffnserve_models.readers.sentence_heads import warn_of_head
from ffnserve_models.readers.sources.files import Files

from .errors import ExportError, explained
from .exporter import export_checkpoint, export_module
from .frontends.modules import Given
from .frontends.onnx.files import OnnxFile, files_of_onnx
from .frontends.program_file import ProgramFile


class CheckpointSource:
    def __init__(self, files: Files, adapter: Files | None, input_scale: float | None, output: str | None) -> None:
        self._files, self._choices, self.name = files, (adapter, input_scale, output), files.name

    def revision(self) -> object:
        """A value that changes whenever the source does."""
        with explained(self._files.label):
            return revision_of(self._files)

    def layers(self) -> list[str]:
        with explained(self._files.label):
            return list(reader_for(self._files, *self._choices).layers)

    def export(
        self, path: Path, layers: str | None, precision: Precision, force: bool = False, vocab: bool = False
    ) -> Manifest:
        with explained(self._files.label):
            manifest = export_checkpoint(self._files, path, layers, precision, force, vocab, *self._choices)
            if not isinstance(self._files, GgufFiles):
                warn_of_head(self._files)
            return manifest


class FileSource:
    def __init__(self, path: Path, given: Given) -> None:
        self._given = given
        self._path, self.name, self._is_onnx = path, path.stem, path.suffix.lower() == ".onnx"
        if not path.is_file():
            raise ExportError(f"there is no file {path}")

    def revision(self) -> object:
        with explained(self._path.name, always=True):
            return self._digests()

    def layers(self) -> list[str]:
        return ["0"]

    def export(
        self, path: Path, layers: str | None, precision: Precision, force: bool = False, vocab: bool = False
    ) -> Manifest:
        with explained(self._path.name, always=True):
            if vocab:
                raise ExportError("--vocab is only for the checkpoints of language models")
            select_layers(self.layers(), layers)
            file, given = self._path, self._given
            module = OnnxFile.open(file, given.output) if self._is_onnx else ProgramFile(file).eval()
            return export_module(module, path, file.name, precision, force, given, source_digests=self._digests())

    def _digests(self) -> dict[str, str]:
        digests = {}
        for name, path in (files_of_onnx(self._path) if self._is_onnx else {self._path.name: self._path}).items():
            with path.open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return digests


def open_source(
    source: str,
    subfolder: str | None = None,
    adapter: str | None = None,
    input_scale: float | None = None,
    output: str | None = None,
    max_len: int | None = None,
) -> CheckpointSource | FileSource:
    path = Path(source).expanduser()
    if path.suffix.lower() in (".pt", ".pth", ".ts") and path.is_file():
        raise ExportError(
            f"{path.name} may hold code, so it is not opened; if you trust it, load it in Python with torch.jit.load "
            "or into its module, and pass that to ffnserve_export.export"
        )
    if path.suffix.lower() not in (".onnx", ".pt2") or path.is_dir():
        if max_len is not None:
            raise ExportError("--max-len is only for .onnx and .pt2 files")
        files = open_files(source, subfolder)
        return CheckpointSource(files, None if adapter is None else Files(adapter), input_scale, output)
    if subfolder or adapter or input_scale is not None:
        raise ExportError(f"{path.name} is a whole model; --subfolder, --adapter and --input-scale are for checkpoints")
    return FileSource(path, Given(max_len=max_len, output=output))
