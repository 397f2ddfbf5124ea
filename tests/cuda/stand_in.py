"""Builds NVIDIA's libraries from the sources in nvidia/. The real CUDA provider and cuda-bindings load them.

Nodes are placed as on one card of compute capability 9.0. Copies, cuBLAS's products and casts really happen, as late as
they legally may. No other kernel runs, and nothing follows about a real card's speed.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

# The GPU wheel is installed apart, since it would overwrite the CPU one.
WHEEL = Path(sys.prefix, "gpu-wheel")
PROVIDER_LIBRARY = WHEEL / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
SOURCES = Path(__file__).with_name("nvidia")
DRIVER = "libcuda.so.1"


def build(folder):
    """Gives the variables that make a process use them. They are one file under several names, and so one card."""
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", PROVIDER_LIBRARY], text=True)
    libraries = defaultdict(list)
    for function, library in re.findall(r" (\w+)@(libcu\S+)", imported):
        libraries[library].append(function)
    versions = "".join(f"{library} {{ {'; '.join(functions)}; }};\n" for library, functions in libraries.items())
    (folder / "versions").write_text(versions)
    # Any function that the sources do not define does nothing, and reports success.
    functions = re.findall(r" (_*cu\w+)(?:@libcu\S+)?$", imported, re.MULTILINE)
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in functions)
    )
    parts = ("card", "driver", "runtime", "kernels")
    (folder / "all.cpp").write_text("".join(f'#include "{SOURCES / part}.h"\n' for part in parts))
    compiler = ["gcc", "-O1", "-shared", "-fPIC", "all.cpp", "rest.c", "-lstdc++", "-Wl,--version-script=versions"]
    subprocess.run([*compiler, "-o", DRIVER], cwd=folder, check=True)
    for library in {*libraries, "libcurand.so.10"}:
        (folder / library).symlink_to(DRIVER)
    paths = os.pathsep.join(filter(None, [str(WHEEL), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": paths, "LD_LIBRARY_PATH": str(folder)}


def count(name):
    """One of the card's counters, in a process that uses it."""
    function = ctypes.CDLL(DRIVER).stand_in_count
    function.restype = ctypes.c_long
    return function(name.encode())


def set_counter(name, value):
    """Some counters are switches: `broken` makes every call fail, and `skip arithmetic` leaves results as they were."""
    ctypes.CDLL(DRIVER).stand_in_set(name.encode(), ctypes.c_long(value))
