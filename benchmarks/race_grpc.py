"""Races ffnserve's gRPC port with Triton's, on one core each, with the race's blocks and workloads.

Needs Linux, two cores, h2load (Debian's nghttp2-client) and iproute2.
"""

import argparse
import re
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import entrants
import grpc
import numpy as np
import torch
from harness import RESULTS, ffnserve, free_port, isolate, pinned, row_errors, rows, running, table
from race import WORKLOADS, random_block
from tritonclient.grpc import service_pb2

INFER = "/inference.GRPCInferenceService/ModelInfer"
WIDTH = 512
INPUT_NAMES = {"ffnserve": "embeddings", "Triton": "x"}


def start_both(stack, folder, venvs):
    """Gives each server's gRPC port."""
    ports, http_port = {name: free_port() for name in INPUT_NAMES}, free_port()
    stack.enter_context(ffnserve(folder / "block", "--device", "cpu", "--grpc-port", ports["ffnserve"], core=0))
    triton = entrants.triton(venvs / "Triton", folder, http_port, (WIDTH, WIDTH), ports["Triton"])
    server = stack.enter_context(running(triton.command, http_port, 0, triton.env | {"BLOCKS": str(folder)}))
    server.ask("/v2/models/block/ready")
    return ports


def checked_request(name, port, x, block, file):
    """Writes the request as gRPC frames it, and gives the size of its right reply."""
    request = service_pb2.ModelInferRequest(model_name="block", raw_input_contents=[x.tobytes()])
    request.inputs.add(name=INPUT_NAMES[name], datatype="FP32", shape=x.shape)
    message = request.SerializeToString()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        reply = channel.unary_unary(INFER)(message, wait_for_ready=True)
    y = np.frombuffer(service_pb2.ModelInferResponse.FromString(reply).raw_output_contents[0], np.float32)
    assert row_errors(y, block(torch.tensor(x)).detach().numpy()).max() < 1e-5, f"{name} is wrong"
    file.write_bytes(b"\0" + len(message).to_bytes(4) + message)
    return len(reply)


def requests_a_second(port, file, reply_bytes, connections, seconds):
    options = [
        "-c",
        connections,
        "-D",
        seconds,
        "-d",
        file,
        "-H",
        "content-type: application/grpc",
        "-H",
        "te: trailers",
    ]
    printed = subprocess.check_output(pinned(["h2load", *options, f"http://127.0.0.1:{port}{INFER}"], 1), text=True)
    answered, received = int(re.search(r"(\d+) succeeded", printed)[1]), int(re.search(r"\((\d+)\) data", printed)[1])
    assert received >= answered * reply_bytes, printed  # A refusal is also a 200, but has no message.
    return answered / seconds


def race(name, ports, block, folder, options):
    (tokens,), connections, *_ = WORKLOADS[name]
    x = rows(tokens, WIDTH)
    sizes = {
        server: checked_request(server, port, x, block, folder / f"{server}.grpc") for server, port in ports.items()
    }
    _warm_up, *rounds = [
        [
            tokens * requests_a_second(port, folder / f"{server}.grpc", sizes[server], connections, seconds)
            for server, port in ports.items()
        ]
        for seconds in [1] + [options.seconds] * options.rounds
    ]
    ours, theirs = map(median, zip(*rounds, strict=True))
    return [name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venvs", type=lambda text: Path(text).resolve(), default=RESULTS / "venvs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()
    entrants.install(options.venvs)
    isolate()
    lines = []
    for d_ff, names in ((4 * WIDTH, ["lone", "decode", "sequence"]), (16, ["wire"])):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            _, (block,) = random_block(folder, WIDTH, d_ff)
            ports = start_both(stack, folder, options.venvs)
            lines += [race(name, ports, block, folder, options) for name in names]
    print(table(["Tokens a second", *INPUT_NAMES, "ffnserve / Triton"], lines))
