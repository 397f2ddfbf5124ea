"""One layer on the CPU kernels, beside onnxruntime, PyTorch, and what this machine's memory and arithmetic allow.

Then a gMLP beside PyTorch, a user's own module beside the same block of ours, and the time of an export.
"""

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
from torch import nn

from ffnserve_export import export
from ffnserve_models import GMLP, Block, FeedForward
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
            total.set(factor.fma(factor, total))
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
        return [Model(folder / storage, device).whole.run for _ in range(copies)]

    def in_torch(module):
        return lambda x: module(torch.from_numpy(x)).numpy()

    return {
        "onnxruntime": served("bf16", "onnxruntime"),
        "PyTorch": [in_torch(copy.deepcopy(block)) for _ in range(copies)],
        **{f"kernels, {storage}": served(storage) for storage in ("fp32", "fp16", "bf16", "int8", "int4")},
        "kernels, bf16, two threads": served("bf16", threads=2),
    }


def race(runners, x, seconds, pause=0):
    """{entrant: each round's median seconds}. They take turns, so that the machine's drift falls on all."""
    turns, rounds = {name: cycle(copies) for name, copies in runners.items()}, {name: [] for name in runners}
    end = time.monotonic() + seconds
    while time.monotonic() < end or min(map(len, rounds.values())) < 5:
        for name, copies in turns.items():
            times = []
            time.sleep(pause)
            while sum(times) < 0.02:
                times.append(seconds_of(lambda: next(copies)(x)))  # noqa: B023
            rounds[name].append(median(times))
    return rounds


def report(name, folder, options, bandwidth, peak):
    print(
        f"{Target.host().cpu}: one core reads {bandwidth / 1e9:.1f} GB/s and computes {peak / 1e9:.0f} GFLOP/s in fp32"
    )
    print("Microseconds for a call, and speed over onnxruntime\n")
    d_model, d_ff = SHAPES[name]
    block, weights = exported(folder, (d_model, d_ff)), 3 * d_model * d_ff
    runners = entrants(folder, block, -(-WEIGHTS_IN_ALL // weights))
    results = [race(runners, rows(tokens, d_model), options.seconds) for tokens in options.tokens]
    x = rows(16, d_model)
    exact = copy.deepcopy(block).double()(torch.tensor(x).double()).numpy()
    lines = []
    for entrant, copies in runners.items():
        cells = [
            f"{median(rounds[entrant]) * 1e6:,.0f} ({ratio(rounds, entrant, 'onnxruntime'):.2f})" for rounds in results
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


def ratio(rounds, entrant, other):
    return median(np.divide(rounds[other], rounds[entrant]))


def report_gmlp(folder, options):
    stack = GMLP(256, 1536, 196, depth=6, fixed_length=True).eval()
    export(stack, folder, force=True)

    def in_torch(threads):
        return lambda x: (torch.set_num_threads(threads), stack(torch.from_numpy(x)), torch.set_num_threads(1))

    runners, lines = {}, []
    for threads in (1, 2):
        runners["ours", threads] = [Model(folder, open_device("cpu", threads)).whole.run]
        runners["PyTorch", threads] = [in_torch(threads)]
    for sequences in (1, 4):
        # PyTorch's threads spin after a call, so a turn of ours must not follow one of theirs at once.
        rounds = race(runners, rows(sequences * 196, 256).reshape(sequences, 196, 256), options.seconds, pause=0.03)
        pairs = [(("ours", threads), ("PyTorch", threads)) for threads in (1, 2)]
        cells = [f"{median(rounds[ours]) * 1e3:.1f} ({ratio(rounds, ours, theirs):.2f})" for ours, theirs in pairs]
        lines.append([sequences, *cells, f"{ratio(rounds, ('ours', 2), ('ours', 1)):.2f}"])
    print("Milliseconds for six gMLP-S blocks, and speed over PyTorch\n")
    print(table(["Sequences of 196", "One thread", "Two threads", "Two over one"], lines), end="\n\n", flush=True)


def report_sequential(folder, options):
    ours = FeedForward(768, 3072, "gelu").eval()
    for name, module in (("ours", ours), ("own", nn.Sequential(ours.up_proj, nn.GELU(), ours.down_proj))):
        export(module, folder / name, d_in=768, force=True)
    lines = []
    for threads in (1, 2):
        device = open_device("cpu", threads)
        runners = {name: [Model(folder / name, device).whole.run for _ in range(8)] for name in ("ours", "own")}
        results = [race(runners, rows(tokens, 768), options.seconds / 2) for tokens in options.tokens]
        lines.append([threads, *(f"{ratio(rounds, 'own', 'ours'):.2f}" for rounds in results)])
    print("The speed of nn.Sequential(Linear, GELU, Linear), 768 by 3,072, over the same FeedForward, by tokens\n")
    print(table(["Threads", *map(str, options.tokens)], lines), end="\n\n", flush=True)


def report_export(folder, _):
    """It comes first, so that its first export compiles the kernels as a user's would."""
    block = Block(FeedForward(64, 256, "swiglu"), "rms")
    first, *later = (seconds_of(lambda: export(block, folder, force=True)) for _ in range(6))
    print(f"Exporting a 64 by 256 block takes {first:.2f} s the first time, and then {median(later):.2f} s\n")


OTHERS = {"export": report_export, "gmlp": report_gmlp, "sequential": report_sequential}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=[*OTHERS, *SHAPES])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256])
    parser.add_argument("--seconds", type=float, default=5, help="for each column")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the exports for the next run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for name in options.layers:
            folder = (options.keep or Path(temporary)) / name
            OTHERS[name](folder, options) if name in OTHERS else report(name, folder, options, *limits())
