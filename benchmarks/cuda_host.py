"""The host's time for one token on CUDA, measured on the tests' stand-in card, whose calls return at once.

A real driver adds its own time for each launch and copy. This needs Linux on x86_64, and gcc.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import HERE, rows, table

from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_ir.rewrites import Variant
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_server.engine import LoadedLayer, open_device

sys.path.append(str(HERE.parent))
from tests.cuda import stand_in

COUNTED = ("launches", "synchronisations", "allocations")


def measure(program, precision):
    x, times = rows(1, program.d_in).astype(FORMATS[precision].dtype), []
    program.run(x)
    before = [stand_in.count(name) for name in COUNTED]
    for _ in range(5000):
        start = time.perf_counter()
        program.run(x)
        times.append(time.perf_counter() - start)
    counts = [(stand_in.count(name) - first) / len(times) for name, first in zip(COUNTED, before, strict=True)]
    return [f"{median(times) * 1e6:.0f}", *(f"{count:g}" for count in counts)]


def report(folder):
    layer = LoadedLayer(open_device("cuda", 1), folder, read_manifest(folder).layers[0])
    stand_in.set_counter("skip arithmetic", 1)
    lines = [
        [part, precision, *measure(layer.programs[Variant(part)], precision)]
        for part in ("mlp", "block")
        for precision in ("fp32", "bf16")
    ]
    print(table(["Part", "Rows", "Microseconds", *map(str.capitalize, COUNTED)], lines))


def prepare_and_start(folder):
    from ffnserve_export import export
    from ffnserve_models import Block, FeedForward

    model = export(Block(FeedForward(576, 1536, "swiglu", bias=False), "rms"), folder / "m")
    subprocess.run([sys.executable, __file__, model], env=os.environ | stand_in.build(folder), check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:  # The GPU wheel needs a process of its own.
        report(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            prepare_and_start(Path(temporary))
