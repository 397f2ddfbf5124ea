import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.stand_in


def test_bench_checks_the_answers_on_the_gpu_and_names_it(environment, linear):
    command = [
        sys.executable,
        "-m",
        "ffnserve",
        "bench",
        linear[0] / "wide",
        "--device=cuda",
        "--seconds=.001",
        "--json",
    ]
    done = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert "of compute capability" in report["machine"]["gpu"]
    assert report["models"][0]["device"] == "cuda:0"
    assert [result["ffnserve"]["error"] < 1e-5 for result in report["models"][0]["results"]] == [True] * 3
