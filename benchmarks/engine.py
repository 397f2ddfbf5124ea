"""One layer on the CPU kernels, beside onnxruntime, PyTorch, and what this machine's memory and arithmetic allow."""

import argparse
import copy
import ctypes
import tempfile
import time
import warnings
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np
import torch
from harness import row_errors, rows, table

from ffnserve_export import export
from ffnserve_models import Block, FeedForward
from ffnserve_server.core.model import Model
from ffnserve_server.engine import open_device
from ffnserve_server.engine.kernels.codegen import memory
from ffnserve_server.engine.kernels.codegen.compiler import compiler_for
from ffnserve_server.engine.kernels.codegen.target import Target
from ffnserve_server.engine.kernels.codegen.values import ADDRESS, F32, I64

SHAPES = {"smollm2": (576, 1536), "large": (2048, 8192)}
# Each entrant cycles through copies of the layer that hold this many weights in all, so that none stays in a cache.
WEIGHTS_IN_ALL = 150_000_000
CHAINS = 12


def read_everything(code):
    start, count = code.arguments[0].viewed(F32), code.arguments[1]
    totals = [code.variable(code.constant(0, F32, code.lanes)) for _ in range(64 // code.lanes)]
    for index in code.range(0, count, 64):
        for line in range(0, 64, 16):
            (start + index + 1024 + line).prefetch()
        for number, total in enumerate(totals):
            total.set(total + (start + index + number * code.lanes).load(code.lanes))
    start.store(sum(totals[1:], totals[0]))


def read_in_streams(code):
    """Some cores read fastest from several places at once, with no prefetching."""
    start, quarter = code.arguments[0].viewed(F32), code.arguments[1] // 4
    totals = [code.variable(code.constant(0, F32, code.lanes)) for _ in range(4)]
    for index in code.range(0, quarter, 16):
        for number, total in enumerate(totals):
            total.set(total + (start + quarter * number + index).load(code.lanes))
    start.store(sum(totals[1:], totals[0]))


def multiply_in_registers(code):
    start, count = code.arguments[0].viewed(F32), code.arguments[1]
    factor, *firsts = [(start + number * code.lanes).load(code.lanes) for number in range(CHAINS + 1)]
    totals = [code.variable(first) for first in firsts]
    for _ in code.range(0, count):
        for total in totals:
            total.set(factor.times_plus(factor, total))
    start.store(sum(totals[1:], totals[0]))


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def limits():
    """One core's bytes a second from memory, and its fp32 operations a second, at their best."""
    compiler, values, found = compiler_for(Target.host()), memory.allocate((1 << 27,), np.float32), []
    values[:] = 0
    work = {read_everything: len(values), read_in_streams: len(values), multiply_in_registers: 10_000_000}
    for generator, count in work.items():
        address = compiler.function(generator, (ADDRESS, I64))
        function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address)
        found.append(count / min(seconds_of(lambda: function(values.ctypes.data, count)) for _ in range(40)))  # noqa: B023
    return 4 * max(found[:2]), 2 * CHAINS * compiler.target.lanes * found[2]


def exported(folder, shape):
    """The block, whose weights are exact in bf16, and a model folder for each way of storing it."""
    torch.manual_seed(0)
    fp32 = Block(FeedForward(*shape, "swiglu", bias=False), "rms").eval()
    bf16, fp16 = (copy.deepcopy(fp32).to(dtype).float() for dtype in (torch.bfloat16, torch.float16))
    sources = {"bf16": (bf16, "fp32"), "fp32": (fp32, "fp32"), "fp16": (fp16, "fp32")}
    for name, (block, precision) in (sources | {name: (bf16, name) for name in ("int8", "int4")}).items():
        if not (folder / name).exists():
            with warnings.catch_warnings(action="ignore"):
                export(block, folder / name, precision=precision)
    return bf16


def entrants(folder, block, copies):
    def served(storage, engine="auto", threads=1):
        device = open_device("cpu", threads, engine=engine)
        return [Model(folder / storage, device).whole["block"].run for _ in range(copies)]

    def in_torch(module):
        return lambda x: module(torch.from_numpy(x)).numpy()

    return {
        "onnxruntime": served("bf16", "onnxruntime"),
        "PyTorch": [in_torch(copy.deepcopy(block)) for _ in range(copies)],
        **{f"kernels, {storage}": served(storage) for storage in ("fp32", "fp16", "bf16", "int8", "int4")},
        "kernels, bf16, two threads": served("bf16", threads=2),
    }


def race(runners, x, seconds):
    """{entrant: each round's median seconds}. They take turns, so that the machine's drift falls on all."""
    turns, rounds = {name: cycle(copies) for name, copies in runners.items()}, {name: [] for name in runners}
    end = time.monotonic() + seconds
    while time.monotonic() < end or min(map(len, rounds.values())) < 5:
        for name, copies in turns.items():
            times = []
            while sum(times) < 0.02:
                times.append(seconds_of(lambda: next(copies)(x)))  # noqa: B023
            rounds[name].append(median(times))
    return rounds


def report(name, folder, options, bandwidth, peak):
    d_model, d_ff = SHAPES[name]
    block, weights = exported(folder, (d_model, d_ff)), 3 * d_model * d_ff
    runners = entrants(folder, block, -(-WEIGHTS_IN_ALL // weights))
    results = [race(runners, rows(tokens, d_model), options.seconds) for tokens in options.tokens]
    x = rows(16, d_model)
    exact = copy.deepcopy(block).double()(torch.tensor(x).double()).numpy()
    lines = []
    for entrant, copies in runners.items():
        cells = [
            f"{median(rounds[entrant]) * 1e6:,.0f} ({median(np.divide(rounds['onnxruntime'], rounds[entrant])):.2f})"
            for rounds in results
        ]
        # The fp32 and fp16 copies have other weights, which bf16 could not hold.
        error = "" if entrant.endswith(("fp32", "fp16")) else f"{row_errors(copies[0](x) - x, exact - x).max():.0e}"
        lines.append([entrant, *cells, error])
    floors = [max(2 * weights / bandwidth, 2 * weights * tokens / peak) for tokens in options.tokens]
    lines.append(["One core's limit for bf16", *(f"{floor * 1e6:,.0f}" for floor in floors), ""])
    header = [
        f"{d_model:,} by {d_ff:,}",
        *(f"{tokens} token{'s' * (tokens > 1)}" for tokens in options.tokens),
        "Error",
    ]
    print(table(header, lines), end="\n\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256])
    parser.add_argument("--seconds", type=float, default=5, help="for each column")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the exports for the next run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    bandwidth, peak = limits()
    print(
        f"{Target.host().cpu}: one core reads {bandwidth / 1e9:.1f} GB/s and computes {peak / 1e9:.0f} GFLOP/s in fp32"
    )
    print("Microseconds for a call, and speed over onnxruntime\n")
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for name in options.layers:
            report(name, (options.keep or Path(temporary)) / name, options, bandwidth, peak)
