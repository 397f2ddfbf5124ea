"""For a machine with an NVIDIA card: `ffnserve bench` on blocks that need no download, then the whole server.

With --small it runs in a minute on a CPU, which shows only that it works.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import torch
from harness import RAW, ffnserve, rows, table

from ffnserve_export import export
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_models import GMLP, FeedForward

PRECISIONS = ["fp32", "fp16", "bf16"]


def blocks(small):
    """(name, module, the tokens of each call to time)"""
    cut, flat = (16, "1,64") if small else (1, "1,16,256,2048,8192")
    yield "512-2048", FeedForward(512 // cut, 2048 // cut), flat
    yield "Llama-8B", FeedForward(4096 // cut, 14336 // cut, "swiglu", bias=False), flat
    stack = GMLP(16, 96, 196, depth=2, fixed_length=True) if small else GMLP.preset("gmlp-s")
    for block in stack.blocks:
        torch.nn.init.normal_(block.mlp.unit.weight, std=0.02)
    yield "gMLP-S", stack, "196,784" if small else "196,1568,7840"


def load(port, name, shape, seconds):
    """One connection's tokens a second."""
    connection, body = HTTPConnection("127.0.0.1", port), rows(*shape).tobytes()
    start, count = time.monotonic(), 0
    while time.monotonic() < start + seconds:
        connection.request("POST", f"/v1/models/{name}/transform?lengths={shape[0]}", body, RAW)
        reply = connection.getresponse()
        assert (reply.status, len(reply.read())) == (200, len(body))
        count += shape[0]
    return count / (time.monotonic() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--workers", default=1)
    options = parser.parse_args()
    where, seconds, clients = ("cpu", 0.1, 2) if options.small else ("cuda", 1, 8)
    served = []
    torch.manual_seed(0)
    with multiprocessing.get_context("spawn").Pool(clients) as pool:
        for name, module, sizes in blocks(options.small):
            for precision in options.precisions:
                with tempfile.TemporaryDirectory() as folder:
                    path = export(module, Path(folder, name), precision=precision)
                    flags = "--device", where, "--tokens", sizes, "--seconds", str(seconds)
                    subprocess.run([sys.executable, "-m", "ffnserve", "bench", path, *flags], check=True)
                    d_in = read_manifest(path).layers[0].d_in
                    with ffnserve(path, "--device", where, "--workers", options.workers) as server:
                        for tokens in (196,) if isinstance(module, GMLP) else (1, 256):
                            jobs = [(server.port, name, (tokens, d_in), 3 * seconds)] * clients
                            served.append([name, precision, tokens, f"{sum(pool.starmap(load, jobs)):,.0f}"])
    print(table(["Block", "Precision", "Tokens a request", f"Tokens a second, {clients} connections"], served))
