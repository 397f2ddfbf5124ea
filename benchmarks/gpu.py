"""For a machine with an NVIDIA card: our engine beside eager PyTorch, then the whole server. It needs no network.

Both sides go from float32 in pinned host memory to the same, and are checked against float64.
With --small it runs in a minute on a CPU, which shows only that it works.
"""

import argparse
import copy
import multiprocessing
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np
import torch
from harness import RAW, ffnserve, row_errors, rows, table

from ffnserve_export import export
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import GMLP, FeedForward
from ffnserve_server.core.model import Model
from ffnserve_server.engine import open_device

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def blocks(small):
    """(name, module, the shapes to time)"""
    cut, flat = (16, [(1,), (64,)]) if small else (1, [(1,), (16,), (256,), (2048,), (8192,)])
    yield "512-2048", FeedForward(512 // cut, 2048 // cut), flat
    yield "Llama-8B", FeedForward(4096 // cut, 14336 // cut, "swiglu", bias=False), flat
    stack = GMLP(16, 96, 196, depth=2, fixed_length=True) if small else GMLP.preset("gmlp-s")
    for block in stack.blocks:
        torch.nn.init.normal_(block.mlp.unit.weight, std=0.02)
    yield "gMLP-S", stack, [(1, 196), (4, 196)] if small else [(1, 196), (8, 196), (40, 196)]


def milliseconds(run, seconds):
    times, end = [], time.monotonic() + seconds
    while len(times) < 5 or time.monotonic() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times) * 1e3


@torch.inference_mode()
def compare(module, program, shape, precision, where, seconds):
    device, x = program.device, program.device.buffer((*shape, program.d_in), np.dtype("float32"))
    x[:] = rows(*x.shape)
    theirs, host_in = copy.deepcopy(module).to(where, DTYPES[precision]), torch.tensor(x)
    host_out = torch.empty(*shape, program.d_out, pin_memory=where == "cuda")
    host_in = host_in.pin_memory() if where == "cuda" else host_in

    def eager():
        return host_out.copy_(theirs(host_in.to(where, non_blocking=True).to(DTYPES[precision])).float())

    exact = copy.deepcopy(module).to(where, torch.float64)(host_in.to(where, torch.float64)).cpu().numpy()
    errors = [row_errors(y, exact).max() for y in (program.run(x), eager().numpy())]
    assert errors[0] < FORMATS[precision].tolerance, f"{errors[0]:.1e} from float64 on {device.name}"
    ours, pytorch = milliseconds(lambda: program.run(x), seconds), milliseconds(eager, seconds)
    return [f"{ours:.3f}", f"{pytorch:.3f}", f"{pytorch / ours:.2f}", *(f"{error:.1e}" for error in errors)]


def load(port, shape, seconds):
    """One connection's tokens a second."""
    connection, body = HTTPConnection("127.0.0.1", port), rows(*shape).tobytes()
    start, count = time.monotonic(), 0
    while time.monotonic() < start + seconds:
        connection.request("POST", f"/v1/models/m/transform?lengths={shape[0]}", body, RAW)
        reply = connection.getresponse()
        assert (reply.status, len(reply.read())) == (200, len(body))
        count += shape[0]
    return count / (time.monotonic() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--workers", default=1)
    options = parser.parse_args()
    where, seconds, clients = ("cpu", 0.1, 2) if options.small else ("cuda", 1, 8)
    device, engine, served = open_device(where, torch.get_num_threads()), [], []
    print("CPU" if options.small else torch.cuda.get_device_name())
    torch.manual_seed(0)
    with multiprocessing.get_context("spawn").Pool(clients) as pool:
        for name, module, shapes in blocks(options.small):
            for precision in options.precisions:
                with tempfile.TemporaryDirectory() as folder:
                    path = export(module, Path(folder, "m"), precision=precision)
                    program = Model(path, device).whole
                    for shape in shapes:
                        figures = compare(module, program, shape, precision, where, seconds)
                        engine.append([name, precision, np.prod(shape), *figures])
                    with ffnserve(path, "--device", where, "--workers", options.workers) as server:
                        for tokens in (196,) if program.is_sequence else (1, 256):
                            jobs = [(server.port, (tokens, program.d_in), 3 * seconds)] * clients
                            served.append([name, precision, tokens, f"{sum(pool.starmap(load, jobs)):,.0f}"])
    columns = ["Engine, ms", "PyTorch, ms", "Speed-up", "Our error", "PyTorch's error"]
    print(table(["Block", "Precision", "Tokens", *columns], engine), end="\n\n")
    print(table(["Block", "Precision", "Tokens a request", f"Tokens a second, {clients} connections"], served))
