"""A real mixture of experts: the cost of export, the memory served, and one layer beside transformers on one thread."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import torch
from harness import ffnserve, table
from transformers import AutoModel, AutoTokenizer

from ffnserve import Client

SOURCE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def inputs_of_each_layer(model, mixtures):
    """Rows from real text, which spread over the experts as real traffic does."""
    seen = []
    hooks = [mixture.register_forward_pre_hook(lambda _, given: seen.append(given[0])) for mixture in mixtures]
    model(
        **AutoTokenizer.from_pretrained(SOURCE)(
            topics["execmodel"], max_length=512, truncation=True, return_tensors="pt"
        )
    )
    for hook in hooks:
        hook.remove()
    return seen


def race(entrants, inputs, tokens, seconds):
    """{entrant: each round's mean seconds for a call}. A round calls every layer, so weights come from memory."""
    rounds, starts = {name: [] for name in entrants}, cycle(range(0, inputs[0].shape[1] - tokens + 1, max(tokens, 7)))
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(rounds["ffnserve"]) < 5:
        first = next(starts)
        for name, call in entrants.items():
            started = time.perf_counter()
            for layer, x in enumerate(inputs):
                call(layer, x[:, first : first + tokens])
            rounds[name].append((time.perf_counter() - started) / len(inputs))
    return rounds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256])
    parser.add_argument("--seconds", type=float, default=10, help="for each column")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--folder", type=Path, help="an export to use, in place of a new one")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        folder = options.folder or Path(temporary, "granite")
        if not options.folder:
            started = time.monotonic()
            subprocess.run([sys.executable, "-m", "ffnserve", "export", SOURCE, "--out", folder], check=True)
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
            print(f"Export: {time.monotonic() - started:.0f} s, with a peak of {peak:,.0f} MB")
        model = AutoModel.from_pretrained(SOURCE, dtype=torch.float32)
        mixtures = [layer.block_sparse_moe for layer in model.layers]
        inputs = inputs_of_each_layer(model, mixtures)
        with ffnserve(folder, "--device", "cpu", "--threads", "1", "--engine", options.engine) as server:
            client = Client(server.url)
            entrants = {
                "transformers": lambda layer, x: mixtures[layer](x),
                "ffnserve": lambda layer, x: client.transform(folder.name, x, layer, "mlp"),
            }
            results = [race(entrants, inputs, tokens, options.seconds) for tokens in options.tokens]
            print(f"The server holds {server.megabytes():,.0f} MB")
    lines = [[name, *(f"{median(rounds[name]) * 1e3:.2f}" for rounds in results)] for name in entrants]
    lines.append(["Speed", *(f"{median(np.divide(each['transformers'], each['ffnserve'])):.2f}" for each in results)])
    print(
        table(["Milliseconds for a layer", *(f"{count} token{'s' * (count > 1)}" for count in options.tokens)], lines)
    )
