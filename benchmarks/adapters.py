"""SmolLM2 and rank-8 LoRA adapters on one server: its memory, their files, and a token's time beside the base's.

The argument is the number of adapters, and is 20 unless given.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from harness import RAW, ffnserve, rows
from safetensors.torch import save_file

from ffnserve_export.hard_links import link_duplicates
from ffnserve_export.sources import open_source
from ffnserve_ir.rewrites import Variant
from ffnserve_server.core.model import Model
from ffnserve_server.engine import available_threads, open_device

BASE, LAYERS, D_MODEL, D_FF = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 576, 1536
SHAPES = {"gate_proj": (D_FF, D_MODEL), "up_proj": (D_FF, D_MODEL), "down_proj": (D_MODEL, D_FF)}
ADAPTERS, RANK, ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 20, 8, 200


def save_adapter(folder):
    """Random factors in float32, as PEFT saves them."""
    tensors = {}
    for layer in range(LAYERS):
        for name, (outputs, inputs) in SHAPES.items():
            start = f"base_model.model.model.layers.{layer}.mlp.{name}"
            tensors[f"{start}.lora_A.weight"] = torch.randn(RANK, inputs) * inputs**-0.5
            tensors[f"{start}.lora_B.weight"] = torch.randn(outputs, RANK) * 0.1
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": BASE, "r": RANK, "target_modules": list(SHAPES)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def compare(label, call, names):
    """A token is a call to each layer. The base and the adapters take turns, so other load weighs on both alike."""

    def token(name):
        start = time.perf_counter()
        for layer in range(LAYERS):
            call(name, layer)
        return (time.perf_counter() - start) * 1e3

    pairs = [(token("base"), token(names[number % len(names)])) for number in range(ROUNDS)]
    (base, adapted), ratio = map(median, zip(*pairs, strict=True)), median(b / a for a, b in pairs)
    print(f"a token {label}: {base:.2f} ms for the base, {adapted:.2f} ms for an adapter; median ratio {ratio:.2f}")


def measure(repository, names):
    files = {path.stat().st_ino: path.stat().st_size for path in repository.glob("*/*")}
    print(f"on disk: {sum(files.values()) / 1e6:.0f} MB")
    with ffnserve(repository / "base", "--device", "cpu") as server:
        print(f"memory, the base alone: {server.megabytes():.0f} MB")
    x = rows(1, D_MODEL)
    with ffnserve(repository, "--device", "cpu") as server:
        connection = server.connect()

        def post(name, layer):
            connection.request("POST", f"/v1/models/{name}/layers/{layer}/transform?part=mlp", x.tobytes(), RAW)
            reply = connection.getresponse()
            assert (reply.status, len(reply.read())) == (200, x.nbytes)

        compare("over HTTP", post, names)
        print(f"memory, with {len(names)} adapters that have all been called: {server.megabytes():.0f} MB")
    device = open_device("cpu", available_threads())
    models = {name: Model(repository / name, device) for name in ("base", names[0])}
    compare("in the kernels", lambda name, n: models[name].layers[str(n)].programs[Variant("mlp")].run(x), names[:1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        repository, names = Path(cache, "repository"), [f"adapter-{number}" for number in range(ADAPTERS)]
        for name in ("base", *names):
            source = BASE if name == "base" else save_adapter(Path(cache, "sources", name))
            open_source(source).export(repository / name, None, "fp32")
            link_duplicates(repository / name, Path(cache))
        measure(repository, names)
