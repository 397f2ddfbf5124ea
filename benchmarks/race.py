"""Races ffnserve with other servers on one core each. Writes race.md and race.png in benchmarks/results.

Needs Linux, two cores, wrk and iproute2.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import entrants
import onnx.parser
import torch
from harness import RESULTS, free_port, is_isolated, isolate, row_errors, rows, running, table, wrk
from matplotlib.figure import Figure
from transformers import AutoModel

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models import FeedForward
from ffnserve_models.readers.sources.files import Files

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SWIGLU = """<ir_version: 10, opset_import: ["" : 20]>
mlp (float[tokens, {width}] x) => (float[tokens, {width}] y) {{
    gated = MatMul(x, gate)
    open = Sigmoid(gated)
    activation = Mul(gated, open)
    values = MatMul(x, up)
    hidden = Mul(activation, values)
    y = MatMul(hidden, down)
}}"""


class Workload(NamedTuple):
    lengths: list[int]
    connections: int
    as_json: bool = False
    model: str = "usual"


WORKLOADS = {
    "lone": Workload([1], 1),
    "decode": Workload([1], 64),
    "ragged": Workload([1, 3, 7, 12, 20, 33, 64, 116], 16),
    "sequence": Workload([128], 8),
    "json": Workload([16], 16, as_json=True),
    "wire": Workload([256], 8, model="thin"),
    "layers": Workload([1], 1, model="real"),
}
FIGURES = {"rate": "Tokens a second", "p50": "p50 latency, ms", "p99": "p99 latency, ms", "memory": "Memory, MB"}


def random_block(folder, width, d_ff):
    """Writes what ffnserve and the peers will serve, and gives the module that says what is right."""
    torch.manual_seed(0)
    block = FeedForward(width, d_ff).eval()
    export(block, folder / "block")
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_shapes": ({0: "tokens"},)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(block, (torch.zeros(2, width),), folder / "0.onnx", verbose=False, **names)
    return width, [block]


def real_layers(folder):
    """Likewise for SmolLM2's MLPs. The peers get fp32 weights, since onnxruntime cannot multiply by bf16 ones."""
    export_checkpoint(Files(SMOL), folder / "block")
    mlps = [layer.mlp for layer in AutoModel.from_pretrained(SMOL, dtype=torch.float32).layers]
    for number, mlp in enumerate(mlps):
        model = onnx.parser.parse_model(SWIGLU.format(width=mlp.hidden_size))
        for name in ("gate", "up", "down"):
            weight = getattr(mlp, f"{name}_proj").weight.detach().numpy()
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight.T, name))
        onnx.save(model, folder / f"{number}.onnx")
    return mlps[0].hidden_size, mlps


def start_all(stack, folder, widths, options):
    for name, describe, setting in entrants.settings(widths):
        port = free_port()
        entrant = describe(options.venvs / name, folder, port, setting)
        env = entrant.env | {"BLOCKS": str(folder)}
        yield (name, setting), entrant, stack.enter_context(running(entrant.command, port, 0, env))


def race(width, modules, name, servers, options):
    """{(server, setting): each round's figures}. Servers take turns, so that the machine's drift falls on all."""
    lengths, connections, as_json, _ = WORKLOADS[name]
    layers = range(len(modules)) if len(modules) > 1 else [None]
    inputs, runs = [(rows(length, width), layer) for layer in layers for length in lengths], defaultdict(list)
    for key, entrant, server in servers:
        for x, layer in inputs:
            body, headers, path = entrant.request(x, as_json, layer)
            y = entrant.read(*server.ask(path, body, headers), as_json)
            assert row_errors(y, modules[layer or 0](torch.tensor(x)).detach().numpy()).max() < 1e-5, f"{key} is wrong"
    for seconds in [1] + [options.seconds] * options.rounds:
        for key, entrant, server in servers:
            requests = [entrant.request(x, as_json, layer) for x, layer in inputs]
            if server.process.poll() is not None:
                server.give_up(f"{key} has stopped")
            figures = wrk(server.url, requests, connections, seconds)
            runs[key].append(figures | {"rate": figures["rate"] * mean(lengths), "memory": server.megabytes()})
    best = {}
    for (server, _), (_warm_up, *rounds) in runs.items():
        middle = {figure: median(run[figure] for run in rounds) for figure in FIGURES}
        best[server] = max(middle, best.get(server, middle), key=lambda figures: figures["rate"])
    print(name, {server: round(figures["rate"]) for server, figures in best.items()}, flush=True)
    return best


def report(results):
    servers = list(next(iter(results.values())))
    ratios = [best["ffnserve"]["rate"] / max(best[peer]["rate"] for peer in servers[1:]) for best in results.values()]
    chart, tables = Figure((11, 6.5), layout="constrained"), []
    for axes, (figure, title) in zip(chart.subplots(2, 2).flat, FIGURES.items(), strict=True):
        lines = []
        for place, server in enumerate(servers):
            values = [best[server][figure] for best in results.values()]
            lines.append([server, *(f"{float(f'{value:.3g}'):,g}" for value in values)])
            if figure != "memory":
                values = [
                    value / max(best[peer][figure] for peer in servers)
                    for value, best in zip(values, results.values(), strict=True)
                ]
            axes.bar([number + 0.2 * place - 0.3 for number in range(len(results))], values, 0.2, label=server)
        axes.set_xticks(range(len(results)), results)
        better = "higher" if figure == "rate" else "lower"
        scale = "" if figure == "memory" else ", as a share of the largest"
        axes.set_title(f"{title.removesuffix(', ms')}{scale} ({better} is better)", size=10)
        if figure == "rate":
            lines.append(["**ffnserve / best peer**", *(f"**{ratio:.2f}**" for ratio in ratios)])
        tables.append(table([title, *results], lines))
    chart.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(servers), frameon=False)
    chart.savefig(RESULTS / "race.png", dpi=90)
    (RESULTS / "race.md").write_text("\n\n".join(tables) + "\n")
    print(tables[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--venvs", type=lambda text: Path(text).resolve(), default=RESULTS / "venvs")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    entrants.install(options.venvs)
    if "layers" in options.workloads and not is_isolated():
        AutoModel.from_pretrained(SMOL)  # This fills the cache while there is still a network.
    isolate()
    results = {}
    makers = {
        "usual": partial(random_block, width=options.width, d_ff=4 * options.width),
        "thin": partial(random_block, width=options.width, d_ff=16),  # There is almost no arithmetic, as on a GPU.
        "real": real_layers,
    }
    for model, make in makers.items():
        if chosen := [name for name in options.workloads if WORKLOADS[name].model == model]:
            with ExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                width, modules = make(folder)
                servers = list(start_all(stack, folder, (width + (len(modules) > 1), width), options))
                results |= {name: race(width, modules, name, servers, options) for name in chosen}
    report(results)
