"""Finds the weights that an adapter applies to. Those that lie beside it may already have it merged in."""

from ..sources.files import CheckpointError, Files
from ..sources.tensors import WEIGHT_FILES, Tensors
from .lora import ADAPTER_CONFIG, Adapter


def base_of(files: Files) -> Files:
    """The model that an adapter names. It is `files` if they have no adapter, or are a folder with weights too."""
    if not files.has(ADAPTER_CONFIG) or _is_folder_with_weights(files):
        return files
    try:
        return _named_base(files)
    except CheckpointError as error:
        raise CheckpointError(
            f"{files.label} is an adapter whose base model cannot be had ({error}); "
            "name the base as the source, and give this as --adapter"
        ) from error


def check_unmerged(files: Files) -> None:
    """Refuses a folder of an adapter and weights, unless those are shown to be the weights of its base."""
    if not (_is_folder_with_weights(files) and files.has(ADAPTER_CONFIG)):
        return
    own, adapter = _weights(files), Adapter(files).tensors
    try:
        base = _named_base(files)
        if base is files:  # Merged weights may have been saved over the base's.
            if _last_written(files, own) <= _last_written(files, adapter):
                return
            doubt = "they were written after it"
        elif sorted(own.digests.values()) == sorted(_weights(base).digests.values()):
            return
        else:
            doubt = f"their files differ from those of its base, {base.label}"
    except CheckpointError as error:
        doubt = f"its base cannot be had to compare them ({error})"
    raise CheckpointError(
        f"{files.label} has weights beside its adapter, and {doubt}. If they are the base model's, export with "
        f"--adapter {files.location}. If the adapter is already merged into them, move {ADAPTER_CONFIG} away, or "
        "name the base as the source and give this folder as --adapter"
    )


def _named_base(files: Files) -> Files:
    config = files.read_json(ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name:
        raise CheckpointError("it names none")
    base = Files(name, revision=revision)
    base.get("config.json")
    if base.is_at(files) and (not revision or base.revision() == files.revision()):
        return files
    if base.has(ADAPTER_CONFIG):
        raise CheckpointError(f"{base.label} has an adapter too, and only one can be applied")
    return base


def _is_folder_with_weights(files: Files) -> bool:
    """Some trainers save the base's config.json beside an adapter, and none of its weights."""
    if files.is_on_hub or not files.has("config.json"):
        return False
    names = [name + suffix for name in WEIGHT_FILES for suffix in ("", ".index.json")]
    return any(map(files.has, names)) or bool(files.read_json("config.json").get("transformers_weights"))


def _weights(files: Files) -> Tensors:
    return Tensors.of_transformers(files, files.read_json("config.json"))


def _last_written(files: Files, tensors: Tensors) -> int:
    return max((files.get(name).stat().st_mtime_ns for name in set(tensors.locations.values())), default=0)
