"""What nginx and Ray Serve cost in front of two shards of SmolLM2, beside one server. Needs Linux, wrk and nginx."""

import argparse
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

import numpy as np
from harness import FFNSERVE, RAW, ffnserve, free_port, isolate, row_errors, rows, running, table, wrk
from proxy import nginx_command

LOADS = [(1, 1), (1, 64), (128, 8)]  # tokens in a request, and connections


def start(stack, model):
    """Each way, and all the servers that it takes. The first is the one to call."""
    options = [model, "--device", "cpu", "--threads", 1]
    shards = [stack.enter_context(ffnserve(*options, "--layers", layers)) for layers in ("0-14", "15-29")]
    folder, port = stack.enter_context(tempfile.TemporaryDirectory()), free_port()
    command = nginx_command(folder, port, {f"shard-{number}": [shard.port] for number, shard in enumerate(shards)})
    ways = {"One server": [stack.enter_context(ffnserve(*options))]}
    ways["nginx, two shards"] = [stack.enter_context(running(command, port)), *shards]
    command = [*FFNSERVE, "cluster", *options, "--shards", 2, "--port", port := free_port()]
    return ways | {"Ray Serve, two shards": [stack.enter_context(running(command, port))]}


def measure(ways, model):
    path, runs = f"/v1/models/{model}/layers/20/transform", defaultdict(list)
    first, *others = (np.frombuffer(way[0].ask(path, rows(4, 576).tobytes())[0], "float32") for way in ways.values())
    assert all(row_errors(other, first.reshape(4, 576)).max() < 1e-5 for other in others)
    for seconds in (1, 3, 3, 3):
        for load in LOADS:
            for name, (server, *_) in ways.items():
                runs[name, load].append(
                    wrk(server.url + path, [(rows(load[0], 576).tobytes(), RAW)], load[1], seconds, None)
                )
    for name, servers in ways.items():
        lone, *busy = (
            {key: median(run[key] for run in runs[name, load][1:]) for key in ("rate", "p50")} for load in LOADS
        )
        rates = [f"{figures['rate'] * tokens:,.0f}" for figures, (tokens, _) in zip(busy, LOADS[1:], strict=True)]
        yield [name, f"{lone['p50']:.2f}", *rates, f"{sum(server.megabytes() for server in servers):,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder of an exported SmolLM2-135M")
    folder = parser.parse_args().model.rstrip("/")
    isolate()
    with ExitStack() as stack:
        lines = list(measure(start(stack, folder), folder.rpartition("/")[2]))
    print(table(["", "Lone token, ms", "Tokens/s, 64 x 1", "Tokens/s, 8 x 128", "Memory, MB"], lines))
