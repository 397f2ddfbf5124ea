"""A model with its FFNs on a server on loopback, beside the same model whole: memory and bf16's difference.

The argument is a Hub id, and is SmolLM2 unless given.
"""

import multiprocessing
import re
import sys
from pathlib import Path

import torch
from harness import ffnserve
from transformers import AutoModelForCausalLM, AutoTokenizer

from ffnserve import Client, load_offloaded

SOURCE = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME, TOKENS = SOURCE.rpartition("/")[2], 64


def load(url, dtype=torch.float32):
    if url:
        return load_offloaded(SOURCE, Client(url), NAME, dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(SOURCE, dtype=dtype)


def prompt():
    return AutoTokenizer.from_pretrained(SOURCE)("The history of basketball began", return_tensors="pt")


def generate(model, inputs):
    return model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS).tolist()


def peak_megabytes(url):
    generate(load(url), prompt())
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


if __name__ == "__main__":
    with ffnserve(SOURCE, "--device", "cpu") as server, torch.no_grad():
        whole, hollow = load(None), load(server.url)
        print("the same greedy tokens:", generate(whole, prompt()) == generate(hollow, prompt()))
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            before, after = pool.map(peak_megabytes, [None, server.url], chunksize=1)
        weights = 4 * (whole.num_parameters() - hollow.num_parameters()) / 1e6
        print(f"peak memory: {before:.0f} MB whole, {after:.0f} MB offloaded; the FFN weights are {weights:.0f} MB")
        exact = whole(**prompt()).logits
        for name, url in (("whole", None), ("offloaded", server.url)):
            errors = (load(url, torch.bfloat16)(**prompt()).logits - exact).norm(dim=-1) / exact.norm(dim=-1)
            print(f"bf16, {name}: a token's logits differ from fp32's by a median {errors.median():.1e}")
