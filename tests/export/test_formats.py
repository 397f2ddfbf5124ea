"""Folders that earlier releases wrote still open. Never export them again: a new format gets a folder of its own."""

from pathlib import Path

import numpy as np
import pytest

from ffnserve import Client
from ffnserve_server.format.weight_formats import FORMATS
from tests.support import hosted, row_error

FORMAT_1 = Path(__file__).parent / "format_1"
PRECISIONS = {"block": "fp32", "amlp": "fp32", "own": "fp32", "half": "fp16", "int8": "int8"}


@pytest.fixture(scope="module")
def client():
    with hosted(FORMAT_1) as server, Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def answers():
    """An input, and what PyTorch made of it for each model."""
    with np.load(FORMAT_1 / "answers.npz") as file:
        return dict(file)


@pytest.mark.parametrize("name", PRECISIONS)
def test_format_1_gives_what_pytorch_gave(client, answers, name):
    assert row_error(client.transform(name, answers["x"]), answers[name]) < FORMATS[PRECISIONS[name]].tolerance


def test_format_1_keeps_its_neurons(client, answers):
    silenced = client.transform("block", answers["x"], edit=dict.fromkeys(range(32), 0.0), part="mlp")
    bias_only = np.broadcast_to(silenced[0], silenced.shape)
    assert np.array_equal(silenced, bias_only)
    assert not np.allclose(client.transform("block", answers["x"], part="mlp"), bias_only)
