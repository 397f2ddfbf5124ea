"""Overload, disconnects, bad input and reloads against two workers under a memory cap. Every 200 is checked."""

import argparse
import gzip
import json
import random
import resource
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch
from harness import RAW, ffnserve, row_errors, rows

from ffnserve_export import export
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_models import Block, FeedForward

PATH, WIDTH, CAP = "/v1/models/m/transform", 128, 1 << 30
INPUTS = rows(40_000, WIDTH)
JSON = {"Content-Type": "application/json"}
BAD = [
    (bytes(7), RAW),
    (np.full(WIDTH, np.nan, "float32").tobytes(), RAW),
    (b"[" * 100_000, JSON),
    (b'{"embeddings": [[1, null]]}', JSON),
    (b"\x93NUMPY\x01\x00\xff\xff", {"Content-Type": "application/x-npy"}),
    (gzip.compress(bytes(60_000_000)), RAW | {"Content-Encoding": "gzip"}),
]


def one_request(server, answers, choose):
    kind = choose.choices(["bytes", "json", "bad", "leave"], [70, 10, 10, 10])[0]
    tokens = choose.randint(1, 200 if kind == "json" else choose.choice([1, 100, 20_000]))
    start = choose.randrange(len(INPUTS) - tokens)
    x = INPUTS[start : start + tokens]
    if kind == "leave":
        head = f"POST {PATH} HTTP/1.1\r\nContent-Type: {RAW['Content-Type']}\r\nContent-Length: {x.nbytes}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", server.port)) as sock:
            sock.sendall(head.encode() + x.tobytes()[: choose.choice([x.nbytes, x.nbytes // 2])])
        return "left"
    body, headers = choose.choice(BAD) if kind == "bad" else (x.tobytes(), RAW)
    if kind == "json":
        body, headers = json.dumps({"embeddings": x.tolist()}).encode(), JSON
    with closing(server.connect()) as connection:
        connection.request("POST", PATH, body, headers)
        reply = connection.getresponse()
        content = reply.read()
    if reply.status == 429 or (kind == "bad" and 400 <= reply.status < 500):
        return "full" if reply.status == 429 else "refused"
    if reply.status != 200 or kind == "bad":
        return "WRONG"
    y = np.array(json.loads(content)["embeddings"]) if kind == "json" else np.frombuffer(content, "float32")
    expected = answers[reply.headers["X-Model-Fingerprint"]][start : start + tokens]
    return "right" if row_errors(y, expected).max() < 1e-5 else "WRONG"


def client(server, answers, seed, end):
    outcomes, choose = Counter(), random.Random(seed)
    while time.monotonic() < end:
        try:
            outcomes[one_request(server, answers, choose)] += 1
        except OSError:
            outcomes["UNANSWERED"] += 1
    return outcomes


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=int, default=600)
seconds = parser.parse_args().seconds
with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(32) as pool, torch.no_grad():
    folder, answers, sizes = Path(name), {}, []
    for version in ("a", "b"):
        block = Block(FeedForward(WIDTH, 512, "swiglu"), "rms")
        answers[read_manifest(export(block, folder / version)).fingerprint] = block(torch.tensor(INPUTS)).numpy()
    (folder / "m").symlink_to("a")
    limits = ["--max-pending-bytes", 100_000_000, "--max-body-bytes", 20_000_000]
    with ffnserve(folder, "--watch", "--workers", 2, "--device", "cpu", *limits) as server:
        processes = psutil.Process(server.process.pid).children()
        for process in processes:
            process.rlimit(resource.RLIMIT_DATA, (CAP, CAP))
        end = time.monotonic() + seconds
        clients = [pool.submit(client, server, answers, seed, end) for seed in range(32)]
        while time.monotonic() < end:
            time.sleep(3)
            version = "ab"[len(sizes) % 2]
            (folder / version / "manifest.json").touch()
            (folder / ".next").symlink_to(version)
            (folder / ".next").replace(folder / "m")
            sizes.append(server.megabytes())
        outcomes = sum((each.result() for each in clients), Counter())
        survived = all(process.is_running() for process in processes)
quarters = [median(part) for part in np.array_split(sizes, 4)]
print(dict(outcomes), f"{len(sizes)} reloads; median MB in each quarter: {[round(size) for size in quarters]}")
sys.exit(bool(outcomes["WRONG"] or outcomes["UNANSWERED"] or not survived or quarters[3] > 1.1 * quarters[1]))
