"""The recipes in docs/client.md. Spark's is in test_spark.py."""

import datasets
import pytest
import torch

from ffnserve import Client
from tests.files.samples import X, close, recipe

# Their workers are forked from this process, which has threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_datasets_maps_in_two_processes(server, expected):
    dataset = datasets.Dataset.from_dict({"embedding": X, "id": range(50)})
    with Client(server.url) as client:
        mapped = recipe("num_proc", client=client, dataset=dataset)["dataset"][:]
    assert close(mapped["adapted"], expected) and list(mapped["id"]) == list(range(50))


def test_a_data_loader_transforms_in_its_workers(server, expected):
    with Client(server.url) as client:
        client.transform("narrow", X)  # The workers must not share this call's connection.
        loader = recipe("DataLoader", client=client, pairs=list(zip(torch.tensor(X), range(50), strict=True)))["loader"]
        vectors, labels = map(torch.cat, zip(*loader, strict=True))
    assert close(vectors, expected) and labels.tolist() == list(range(50))
