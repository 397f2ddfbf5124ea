"""Times the Python client over HTTP, over the same-host socket, and with no server, on the race's `wire` block."""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from harness import ffnserve as served
from harness import row_errors, rows, table

from ffnserve import Client, LocalClient
from ffnserve_export import export
from ffnserve_models import FeedForward

WIDTH = 512


def microseconds(client, x, seconds):
    times, end = [], perf_counter() + seconds
    while (start := perf_counter()) < end:
        client.transform("wire", x)
        times.append(perf_counter() - start)
    return median(times) * 1e6


def compare(clients, block, tokens, options):
    """The clients take turns, so that the machine's drift falls on all."""
    x = rows(tokens, WIDTH)
    for client in clients.values():
        assert row_errors(client.transform("wire", x), block(torch.tensor(x)).detach().numpy()).max() < 1e-5
    rounds = [[microseconds(client, x, options.seconds) for client in clients.values()] for _ in range(options.rounds)]
    times = list(map(median, zip(*rounds, strict=True)))
    return [tokens, f"{times[0]:,.0f}", *(f"{time:,.0f} ({times[0] / time:.2f}x)" for time in times[1:])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", nargs="*", type=int, default=[1, 64, 2048])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    block = FeedForward(WIDTH, 16).eval()
    with tempfile.TemporaryDirectory() as folder:
        model, socket = Path(folder, "wire"), Path(folder, "socket")
        export(block, model)
        with served(model, "--device", "cpu", "--uds", socket) as server:
            clients = {"HTTP": Client(server.url), "Same host": Client(f"unix://{socket}")}
            clients["No server"] = LocalClient(model, device="cpu")
            lines = [compare(clients, block, tokens, options) for tokens in options.tokens]
    print(table(["Tokens; microseconds a call", *clients], lines))
