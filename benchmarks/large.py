"""Very large requests, small ones beside them, and a second worker. Needs Linux, two cores and wrk."""

import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from harness import RAW, ffnserve, rows, wrk

from ffnserve_export import export
from ffnserve_models import FeedForward

PATH = "/v1/models/block/transform"


def request(tokens):
    return [(rows(tokens, 512).tobytes(), RAW)]


def tokens_a_second(server, tokens, seconds):
    """One request after another. wrk would leave the one that it is waiting for out of its count."""
    body, start, count = request(tokens)[0][0], time.monotonic(), 0
    while time.monotonic() < start + seconds:
        count += len(server.ask(PATH, body)[0]) // 2048
    return count / (time.monotonic() - start)


def peak(server):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1e3


with tempfile.TemporaryDirectory() as folder:
    with ffnserve(export(FeedForward(512, 2048), f"{folder}/block"), "--device", "cpu", core=0) as server:
        url, idle = server.url + PATH, peak(server)
        pairs = [(wrk(url, request(128), 8, 3)["rate"] * 128, tokens_a_second(server, 16_384, 3)) for _ in range(3)]
        usual, large = map(median, zip(*pairs, strict=True))
        print(f"128 tokens a request: {usual:,.0f} tokens a second")
        print(f"16,384: {large:,.0f} ({large / usual:.2f} of that), peak {peak(server) - idle:.0f} MB above idle")
        print(f"163,840: {tokens_a_second(server, 163_840, 1):,.0f}, peak {peak(server) - idle:.0f} MB above idle")
        batch = wrk(url, request(256), 1, 2)["p50"]
        with ThreadPoolExecutor() as pool:
            pool.submit(wrk, url, request(16_384), 3, 14)
            time.sleep(2)
            small = wrk(url, request(1), 1, 10)
        print(f"one token beside them: p50 {small['p50']:.1f} ms, p99 {small['p99']:.1f} ms; a batch is {batch:.1f} ms")
    export(FeedForward(512, 16), f"{folder}/block", force=True)
    for workers in (1, 2):
        with ffnserve(folder, "--device", "cpu", "--workers", workers, "--threads", workers) as server:
            rate = median(wrk(server.url + PATH, request(256), 8, 3, core=None)["rate"] for _ in range(3))
        print(f"wire with {workers} workers, no process pinned: {rate * 256:,.0f} tokens a second")
