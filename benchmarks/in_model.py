"""A model with its FFNs on a LocalClient, beside the same model whole: calls, gradients, generating and training."""

import argparse
import time
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from harness import ffnserve as served
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

from ffnserve import Client, LocalClient, load_offloaded
from ffnserve_ir.rewrites import Variant

TOKENS = 32


def race(first, second, rounds):
    """Each one's median seconds, and the median of the first's over the second's. They take turns."""

    def seconds(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    first(), second()
    times = [(seconds(first), seconds(second)) for _ in range(rounds)]
    return *map(median, zip(*times, strict=True)), median(a / b for a, b in times)


def both_models(dtype):
    whole = AutoModelForCausalLM.from_pretrained(options.source, dtype=dtype)
    return whole, load_offloaded(options.source, client, name, dtype=dtype)


def every_layer(method, *arrays):
    return lambda: [method(name, *arrays, layer["name"], "mlp") for layer in layers]


def calls():
    x = np.random.default_rng(0).standard_normal((1, layers[0]["d_in"]), "f4")
    programs = [each.program(Variant("mlp")) for each in client._transport.open().service.model(name).layers.values()]
    with TemporaryDirectory() as folder, served(options.folder or options.source, "--uds", f"{folder}/socket"):
        for label, each in (("a LocalClient", client), ("the same-host socket", Client(f"unix://{folder}/socket"))):
            ours, bare, ratio = race(every_layer(each.transform, x), lambda: [one.run(x) for one in programs], 200)
            print(f"One token's calls on {label}: {ours * 1e3:.1f} ms, {ratio:.2f} times the kernels' {bare * 1e3:.1f}")


def gradients():
    for tokens in (64, 256):
        x = np.random.default_rng(0).standard_normal((tokens, layers[0]["d_in"]), "f4")
        ratio = race(every_layer(client.gradient, x, x), every_layer(client.transform, x), 3)[2]
        print(f"A gradient of {tokens} tokens takes {ratio:.2f} times the forward call")


def generating(label="Generating in bf16", **offloaded_options):
    inputs = AutoTokenizer.from_pretrained(options.source)("The history of basketball began", return_tensors="pt")
    inputs = dict(inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    whole, hollow = both_models(torch.bfloat16)
    before, after, ratio = race(
        lambda: whole.generate(**inputs), lambda: hollow.generate(**inputs, **offloaded_options), 3
    )
    print(f"{label}: {TOKENS / before:.1f} tokens a second whole, {TOKENS / after:.1f} offloaded ({ratio:.2f})")


def compiled():
    config = CompileConfig(fullgraph=True)
    config._compile_all_devices = True  # transformers would otherwise compile only on a GPU.
    generating("With the offloaded model compiled", cache_implementation="static", compile_config=config)


def training():
    ids = torch.randint(1000, (1, 256), generator=torch.Generator().manual_seed(0))
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    whole, hollow = (get_peft_model(model, lora) for model in both_models(torch.float32))
    before, after, ratio = race(*(lambda m=m: m(ids, labels=ids).loss.backward() for m in (whole, hollow)), 2)
    print(f"A LoRA step of 256 tokens in fp32: {before:.2f} s whole, {after:.2f} s offloaded ({ratio:.2f})")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (calls, gradients, generating, compiled, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", help="an export of the source, if there is one already")
    options = parser.parse_args()
    with LocalClient(options.folder or options.source, device="cpu") as client:
        (info,) = client.models()
        name, layers = info["name"], info["layers"]
        for part in options.only:
            parts[part]()
