"""Looking inside a mixture of experts, on both engines."""

import asyncio
import re
import shutil

import numpy as np
import pytest
import torch

from ffnserve import AsyncClient, Client, InvalidRequestError, LocalClient
from ffnserve_export import export
from ffnserve_models import Block, MixtureOfExperts, Routing
from ffnserve_server.engine.cpu import Cpu
from tests.mixtures import choices, clear_of_ties, inside
from tests.support import NPY, Hold, computed, editing_manifest, hosted, npy, randomised, row_error, rows

EXPERTS, D_FF, D_SHARED = 6, 5, 7
D_HIDDEN = EXPERTS * D_FF + D_SHARED
PATH = "/v1/models/moe/layers/0"


@pytest.fixture(scope="module")
def block():
    options = {"routing": Routing(renormalise=False), "bias": True, "d_shared": D_SHARED, "shared_gate": True}
    block = randomised(Block(MixtureOfExperts(8, D_FF, EXPERTS, 2, **options), "rms"))
    block.mlp.router.bias.data /= 10  # Otherwise some expert is never chosen.
    return block


@pytest.fixture(scope="module")
def folder(block, tmp_path_factory):
    return export(block, tmp_path_factory.mktemp("experts") / "moe")


@pytest.fixture(scope="module", params=["auto", "onnxruntime"])
def server(request, folder, repository):
    with hosted(folder, repository / "block", engine=request.param, max_batch_tokens=16) as server:
        server.client = Client(server.url)
        yield server


@pytest.fixture(scope="module")
def x(block):
    drawn = rows(50, 8)
    return drawn[clear_of_ties(block, drawn) & clear_of_ties(block.mlp, drawn)][:40]


def test_a_description_gives_a_mixtures_sizes(server):
    sizes = [
        [server.client.describe(name)["layers"][0][key] for key in ("experts", "top_k", "d_ff", "d_hidden")]
        for name in ("moe", "block")
    ]
    assert sizes == [[EXPERTS, 2, D_FF, D_HIDDEN], [None, None, None, 32]]


@pytest.mark.parametrize("part", ["block", "mlp"])
def test_each_tokens_experts_come_heaviest_first_in_the_inputs_shape(server, block, x, part):
    indices, weights = choices(block if part == "block" else block.mlp, x)
    found = server.client.experts("moe", torch.tensor(x).reshape(4, 10, 8), part=part)
    assert found.indices.tolist() == indices.reshape(4, 10, 2).tolist()
    assert np.allclose(found.weights, weights.reshape(4, 10, 2), rtol=1e-5)
    assert (weights[:, 0] >= weights[:, 1]).all()
    reply = server.post(f"{PATH}/experts?part={part}", {"embeddings": x[0].tolist()}).json()
    assert reply == {"indices": indices[0].tolist(), "weights": pytest.approx(weights[0], rel=1e-5)}
    awaited = asyncio.run(AsyncClient(server.url).experts("moe", x, part=part))
    assert np.array_equal(awaited.indices, indices)


def test_the_experts_route_refuses_what_it_cannot_answer(server, x):
    with pytest.raises(InvalidRequestError, match="not a mixture of experts"):
        server.client.experts("block", x)
    server.post("/v1/models/block/layers/0/experts", npy(x), NPY).refused(422, "not_mixture")
    server.post(f"{PATH}/experts?top_k=1", npy(x), NPY).refused(422, "bad_option", "top_k")
    for route in ("experts", "neurons", "transform"):
        server.post(f"{PATH}/{route}?part=mlp", npy(np.sign(x) * 3e38), NPY).refused(422, "non_finite_result")
    assert server.post(f"{PATH}/experts", npy(x[:0]), NPY).json() == {"indices": [], "weights": []}


def test_an_expert_that_a_token_did_not_choose_reads_as_zero(server, block, x):
    hidden, _ = inside(block, x)
    every = server.client.neurons("moe", x, neurons=range(D_HIDDEN)).values
    assert row_error(every, hidden) < 1e-5
    assert ((every != 0).sum(axis=1) == 2 * D_FF + D_SHARED).all()
    assert server.client.neurons("moe", x, top_k=3).indices.tolist() == np.argsort(-abs(hidden))[:, :3].tolist()


def test_edits_reach_only_chosen_experts_and_only_their_own_request(server, block, x, pool):
    edits = [{}, {3: 2.0, 17: 0.0}, {D_HIDDEN - 1: -4.0}, {29: 5.0, 30: 1.0}] * 4
    answers = pool.map(lambda edit: server.client.transform("moe", x, edit=edit), edits)
    for edit, y in zip(edits, answers, strict=True):
        hidden, expected = inside(block, x, [(slice(None), index, value) for index, value in edit.items()])
        assert row_error(y, expected) < 1e-5
        assert row_error(server.client.neurons("moe", x, neurons=range(D_HIDDEN), edit=edit).values, hidden) < 1e-5
    untouched = (choices(block, x)[0] != 0).all(axis=1)
    assert 0 < untouched.sum() < len(x)
    assert row_error(server.client.transform("moe", x, edit={3: 99.0})[untouched], computed(block, x)[untouched]) < 1e-5


@pytest.mark.parametrize(("index", "expert", "place"), [(0, 0, 0), (17, 3, 2), (30, None, 0), (36, None, 6)])
def test_one_neurons_weights_are_its_experts(server, block, index, expert, place):
    owner = block.mlp.shared if expert is None else block.mlp.experts[expert]
    neuron = server.client.neuron("moe", index)
    assert neuron["reads"] == owner.up_proj.weight[place].tolist()
    assert neuron["gate_reads"] == owner.gate_proj.weight[place].tolist()
    assert neuron["writes"] == owner.down_proj.weight[:, place].tolist()
    assert neuron["bias"] == (0 if expert is None else owner.up_proj.bias[place].item())
    server.get(f"{PATH}/neurons/{D_HIDDEN}").refused(404, "unknown_neuron")


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
def test_tokens_are_counted_for_each_expert_only_on_request(folder, block, x, engine):
    def counted(**settings):
        with hosted(folder, engine=engine, max_batch_tokens=16, **settings) as server:
            client = Client(server.url)
            client.transform("moe", x)
            client.transform("moe", x[:5], part="mlp", edit={0: 1.0})
            client.experts("moe", x)  # No expert computes anything for this.
            pattern = r'ffnserve_expert_tokens_total\{expert="(\d+)",layer="0",model="moe"\} (\S+)'
            return {int(e): float(n) for e, n in re.findall(pattern, server.get("/metrics").body.decode())}

    expected = np.bincount(np.concatenate([choices(block, x)[0], choices(block.mlp, x[:5])[0]], None))
    assert counted(expert_metrics=True) == dict(enumerate(expected))
    assert counted() == {}


def test_a_models_only_layer_need_not_be_named(folder, x, tmp_path):
    with editing_manifest(shutil.copytree(folder, tmp_path / "third")) as manifest:
        manifest["layers"][0]["name"], manifest["source_layers"] = "3", 4
    with hosted(tmp_path) as server:
        for client in (Client(server.url), LocalClient(tmp_path)):
            with client:
                for read in (client.neurons, client.experts):
                    assert np.array_equal(read("third", x), read("third", x, layer=3))
                assert client.neuron("third", 2) == client.neuron("third", 2, layer=3)


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
@pytest.mark.parametrize("options", ["transform?scale=0:2", "transform?add=0:1&edit=1:1", "neurons"])
def test_a_batch_is_cut_by_the_widest_tensor_of_every_program_that_it_runs(wide, engine, options, monkeypatch):
    monkeypatch.setattr(Cpu, "batch_values", 40_000)
    with hosted(wide, engine=engine) as server:
        (hold := Hold(monkeypatch)).release()
        assert server.post(f"/v1/models/wide/layers/0/{options}", npy(rows(100, 8)), NPY).status == 200
    # Only reading needs the whole hidden layer. An edit is counted as 128 neurons of 16 values.
    assert max(hold.batches) == (40_000 // (8 * 500 if options == "neurons" else 128 * 16),)


def test_a_batch_is_cut_by_the_neurons_that_its_requests_name(wide, monkeypatch):
    edits = ",".join(f"{neuron}:1" for neuron in range(4000))
    with hosted(wide, max_batch_tokens=10_000) as server:
        (hold := Hold(monkeypatch)).release()
        server.transform("wide", rows(600, 8), query=f"edit={edits}")
    assert max(hold.batches) == (256,)  # Each edit of each token takes up to 64 bytes, and a batch has 64 MiB.


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return export(randomised(MixtureOfExperts(8, 500, 8, 1)), tmp_path_factory.mktemp("wide") / "wide")
