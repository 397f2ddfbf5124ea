import json

import pytest

from tests.support import command

pytestmark = pytest.mark.stand_in


def test_bench_checks_the_answers_on_the_gpu_and_names_it(environment, linear):
    done = command("bench", linear[0] / "wide", "--device", "cuda", "--seconds", 0.001, "--json", env=environment)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert "of compute capability" in report["machine"]["gpu"]
    assert report["models"][0]["device"] == "cuda:0"
    assert [result["ffnserve"]["error"] < 1e-5 for result in report["models"][0]["results"]] == [True] * 3
