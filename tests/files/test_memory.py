"""Ten times the rows take no more memory, in every format that can be streamed."""

import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import save_file

from tests.support import rows


def frame(x):
    return pl.DataFrame({"v": x}).with_row_index("id").with_columns(text=pl.format("row {}", "id"))


WRITERS = {
    "in.npy": np.save,
    "in.npz": np.savez_compressed,
    "in.safetensors": lambda path, x: save_file({"v": x}, path),
    "in.jsonl": lambda path, x: frame(x).write_ndjson(path),
    "in.jsonl.gz": lambda path, x: frame(x).write_ndjson(path, compression="gzip"),
    "in.json": lambda path, x: frame(x).write_json(path),
    "in.csv": lambda path, x: pl.DataFrame(x).with_row_index("id").write_csv(path),
    "in.parquet": lambda path, x: frame(x).write_parquet(path, row_group_size=len(x)),
    "in.arrow": lambda path, x: frame(x).write_ipc(path, record_batch_size=50_000),
}
# The high-water mark in /proc starts afresh in the child, unlike the one that `getrusage` gives.
SCRIPT = "from ffnserve.cli.main import main; main(); print(open('/proc/self/status').read())"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "out"),
    list(
        zip(WRITERS, ["parquet", "npy", "jsonl", "parquet", "npy", "json", "parquet", "jsonl", "parquet"], strict=True)
    ),
)
def test_memory_stays_flat(server, source, out):
    peaks = []
    for count in (200_000, 2_000_000):
        WRITERS[source](source, rows(count, 8))
        job = [sys.executable, "-c", SCRIPT, "transform", "block", source, "--out", f"out.{out}", "--url", server.url]
        peaks.append(int(re.search(r"VmHWM:\s+(\d+)", subprocess.check_output(job, text=True))[1]) >> 10)
    print(source, out, peaks)
    assert peaks[1] < peaks[0] + 20  # The larger file's vectors alone have 64 MB.
