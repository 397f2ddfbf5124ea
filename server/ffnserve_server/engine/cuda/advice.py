"""What to tell an operator whose card is unused, or used badly. This file must import without cuda-bindings."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ffnserve_ir.weight_formats import FORMATS, Precision

from ..onnx.builder import OnnxModel

# The pinned onnxruntime-gpu has machine code for these, and no PTX from which the driver could make more.
CAPABILITIES = ((7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (12, 0))
_AMPERE = (8, 0)  # TF32 and bf16 came with it.
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"


def missing_machine_code(name: str, capability: tuple[int, int]) -> str | None:
    """Code for one capability also runs on the later ones of the same major version."""
    if any(major == capability[0] and minor <= capability[1] for major, minor in CAPABILITIES):
        return None
    known = ", ".join(f"{major}.{minor}" for major, minor in CAPABILITIES)
    return (
        f"{name} has compute capability {capability[0]}.{capability[1]}, and the onnxruntime-gpu wheel has code only "
        f"for {known}; install an onnxruntime-gpu that was built for this card"
    )


def idle_tensor_cores(precision: Precision, tf32: bool, capability: tuple[int, int]) -> str | None:
    row = FORMATS[precision]
    if row.is_half or (tf32 and capability >= _AMPERE):
        return None
    what = f"is {precision}, which CUDA multiplies in fp32, and that" if row.is_quantised else "is fp32, which"
    remedy = "export it with --precision fp16"
    if capability >= _AMPERE:
        remedy = "serve it with --tf32, or export it with --precision bf16 or fp16"
    return f"{what} leaves the card's tensor cores idle; if two or three digits are enough, {remedy}"


def widened_codes(models: Sequence[OnnxModel]) -> str | None:
    """What one layer's quantised matrices will take, if the card cannot keep their codes."""
    matrices = {name: matrix for model in models for name, matrix in model.widened.items()}
    if not matrices:
        return None
    floats = {name: model.weight_inputs[name] for model in models for name in model.widened}.values()
    stored = sum(tensor.nbytes for matrix in matrices.values() for tensor in matrix.tensors("").values())
    taken = sum(array.size * dtype.itemsize for array, dtype in floats)
    kinds = " and ".join(sorted({matrix.format.name for matrix in matrices.values()}))
    remedy = "; --precision bf16 or fp16 halves that" if any(dtype.itemsize == 4 for _, dtype in floats) else ""
    return (
        f"CUDA has no exact operator for these {kinds} weights, so each such layer's will take "
        f"{taken / 1e6:,.1f} MB, which is {taken / stored:.1f} times their stored size{remedy}"
    )


def unused_card(root: Path = Path("/")) -> str | None:
    """How to put this machine's card to use, or None if it has no card or was told to hide it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        return "CUDA needs the cuda extra, and driver 580 or later"
    if any(root.glob("dev/nvidia[0-9]*")):
        return "put the folder of the driver's libcuda.so.1 on LD_LIBRARY_PATH"
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        if vendor == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER):
            return "this process cannot reach it; install driver 580 or later or, in Docker, pass --gpus"
    return None
