"""A job that was stopped goes on, with --resume, only if it would have had the same results."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ffnserve import Client, UnavailableError
from tests.files.samples import X
from tests.support import computed, queued, row_error, rows, until


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the calls. The server seems to be lost at the call whose number is `lost_at`."""

    class Sent(list):
        lost_at = None

    calls, transform = Sent(), Client.transform

    def counted(client, model, x, *rest, **options):
        if len(calls) == calls.lost_at:
            calls.lost_at = None
            raise UnavailableError("lost")
        calls.append(len(x))
        return transform(client, model, x, *rest, **options)

    monkeypatch.setattr(Client, "transform", counted)
    return calls


@pytest.fixture
def stop(run, sent):
    def stop(source, out):
        frame = pd.DataFrame({"id": range(50), "v": X.tolist()})
        savers = {".npy": lambda path: np.save(path, X), ".csv": frame.to_csv, ".parquet": frame.to_parquet}
        savers[Path(source).suffix](source)
        sent.lost_at = 2
        with pytest.raises(UnavailableError) as caught:
            run(source, out)
        assert "--resume" in caught.value.__notes__[0] and not Path(out).exists()

    return stop


@pytest.mark.parametrize("source", ["in.npy", "in.csv", "in.parquet"])
@pytest.mark.parametrize("out", ["out.npy", "out.jsonl.gz", "out.parquet"])
def test_no_row_is_sent_twice_and_the_file_is_that_of_an_unbroken_job(run, stop, sent, tmp_path, source, out):
    stop(source, out)
    resumed = run(source, out, resume=True).read_bytes()
    assert sum(sent) == 50 and {path.name for path in tmp_path.iterdir()} == {source, out}
    assert run(source, out, resume=True).read_bytes() == resumed and sum(sent) == 100


@pytest.mark.parametrize("damage", [lambda kept: kept[:-5], lambda kept: kept[:-5] + bytes(5)])
def test_results_that_a_crash_left_unfinished_are_computed_again(run, stop, sent, expected, damage):
    stop("in.npy", "out.npy")
    journal = Path(".out.npy.resume")
    journal.write_bytes(damage(journal.read_bytes()))
    assert row_error(np.load(run("in.npy", "out.npy", resume=True)), expected) < 1e-5
    assert sent == [20, 20, 20, 10]


def test_any_change_is_refused_by_name_and_loses_nothing(run, stop, sent):
    stop("in.npy", "out.npy")
    for options, name in (({"model": "block"}, "the model"), ({"part": "mlp"}, "--part")):
        with pytest.raises(ValueError, match=f"{name} has changed"):
            run("in.npy", "out.npy", resume=True, **options)
    stamp = Path("in.npy").stat()
    for hides_it in (False, True):
        np.save("in.npy", X[::-1])
        os.utime("in.npy", ns=(0, stamp.st_mtime_ns + (not hides_it)))
        with pytest.raises(ValueError, match="the input has changed"):
            run("in.npy", "out.npy", resume=True)
    assert sent == [20, 20] and Path(".out.npy.resume").exists()
    run("in.npy", "out.npy")
    assert sent[2:] == [20, 20, 10]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_command_resumes_after_a_signal_and_a_second_job_waits_for_no_one(held, modules, number):
    x = rows(600, 8)
    np.save("in.npy", x)
    script = "from ffnserve.files import chunks; chunks.CHUNK_ROWS = 200; from ffnserve.cli.main import main; main()"
    job = [sys.executable, "-c", script, "transform", "block", "in.npy", "--out", "out.parquet", "--url", held.url]
    with subprocess.Popen(job, stderr=subprocess.DEVNULL) as first:
        held.hold.step()
        until(lambda: len(held.hold.batches) == 2)
        assert "another job is writing" in subprocess.run(job, capture_output=True, text=True).stderr
        first.send_signal(number)
    until(lambda: not queued(held))
    held.hold.release()
    subprocess.run([*job, "--resume"], check=True, capture_output=True)
    assert len(held.hold.batches) == 4 and sorted(os.listdir()) == ["in.npy", "out.parquet"]  # noqa: PTH208
    assert row_error(np.stack(pd.read_parquet("out.parquet")["embeddings"]), computed(modules["block"], x)) < 1e-5
