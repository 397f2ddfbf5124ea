"""Views a safetensors file. The library of that name would copy each tensor whole, and its NumPy side has no bf16."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_CODES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1"}
TYPES: dict[str, np.dtype[Any]] = {code: np.dtype(name) for code, name in _CODES.items()}
TYPES |= {"U16": np.dtype("<u2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
_MAX_HEADER_BYTES = 1 << 24


def map_tensors(path: Path) -> dict[str, NDArray[Any]]:
    return view_tensors(np.memmap(path, mode="r") if path.stat().st_size else np.zeros(0, np.uint8))


def view_tensors(content: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """Tensors of other types are left out."""
    try:
        start = end = 8 + int.from_bytes(content[:8].tobytes(), "little")
        entries, tensors = json.loads(content[8 : min(start, _MAX_HEADER_BYTES)].tobytes()), {}
        entries.pop("__metadata__", None)
        # As the format requires, the tensors must follow each other with no gap, and end where the file does.
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            first, last = (start + offset for offset in entry["data_offsets"])
            if first != end or last < first or min(entry["shape"], default=0) < 0:
                raise ValueError
            if entry["dtype"] in TYPES:
                tensors[name] = content[first:last].view(TYPES[entry["dtype"]], np.ndarray).reshape(entry["shape"])
            end = last
        if end != len(content):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError(
            "it is not a safetensors file, or is cut off, or its header does not fit its tensors"
        ) from None
    return tensors
