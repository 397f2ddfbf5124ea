import re
import subprocess
import sys

import pytest

from tests.support import ROOT


def run(example):
    return subprocess.check_output([sys.executable, ROOT / "examples" / example], text=True)


@pytest.mark.slow
def test_digits_are_classified_through_the_server_as_in_pytorch():
    printed = run("digits.py")
    assert float(re.search(r"right on ([\d.]+)%", printed)[1]) > 90
    assert "\n0 predictions differ" in printed


@pytest.mark.slow
def test_silencing_gpt2s_neurons_takes_away_most_of_the_probability():
    printed = run("michael_jordan.py")
    assert printed.count("pushes by") == 10
    before, after = map(float, re.findall(r"([\d.]+)%", printed))
    assert after < before / 10


@pytest.mark.slow
def test_an_adapter_learns_a_fact_through_remote_ffns():
    printed = run("lora_fine_tuning.py")
    before, after = map(float, re.search(r"fell from (\S+) to (\S+)", printed).groups())
    assert after < before / 2 and "Zembla is Onhava" in printed


@pytest.mark.slow
def test_patching_the_neurons_that_attribution_picks_takes_away_much_of_the_lead():
    printed = run("attribution_patching.py")
    assert printed.count("estimated at -") == 10
    before, after = map(float, re.findall(r"by ([+-][\d.]+)", printed))
    assert after < before / 2
