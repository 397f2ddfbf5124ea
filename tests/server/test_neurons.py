import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from ffnserve import Client, offload
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models.readers.sources.files import Files
from tests.support import DISTILGPT2, NPY, RAW, SMOL, TEXT, computed, hosted, npy, queued, row_error, rows, until

LAYER = "/v1/models/block/layers/0"
DOWN = {DISTILGPT2: "transformer.h.3.mlp.c_proj", SMOL: "model.layers.3.mlp.down_proj"}


def hidden(block, x):
    return computed(lambda x: block.mlp._up(block._before(x)), x)


def setting(module, neurons, positions=slice(None)):
    def edit(_, arguments):
        changed = arguments[0].clone()
        for index, value in neurons.items():
            changed[..., positions, index] = value
        return changed

    return module.register_forward_pre_hook(edit)


@torch.no_grad()
@pytest.mark.parametrize("source", [DISTILGPT2, pytest.param(SMOL, marks=pytest.mark.slow)])
def test_activations_and_edits_match_hooks_in_transformers(exported, source):
    model, seen = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), []
    inputs, down = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt"), model.get_submodule(DOWN[source])
    mlp = model.get_submodule(DOWN[source].rpartition(".")[0])
    with mlp.register_forward_hook(lambda _, given, y: seen.append((given[0], y))):
        with down.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            model(**inputs)
        edit = {int(seen[0][0, -1].argmax()): 0.0, 17: 45.0}
        with setting(down, edit):
            everywhere = model(**inputs).logits
        with setting(down, edit, [2, -1]):
            model(**inputs)
    activations, (x, _), (_, edited), _ = seen
    with hosted(exported(source)) as server:
        client = Client(server.url)
        assert (
            row_error(client.neurons("real", x, 3, "mlp", neurons=range(activations.shape[-1])).values, activations)
            < 1e-5
        )
        indices, values = client.neurons("real", x, 3, "mlp", top_k=5)
        assert torch.equal(indices, activations.abs().topk(5).indices)
        assert row_error(values, activations.gather(-1, indices)) < 1e-5
        assert row_error(client.transform("real", x, 3, "mlp", edit=edit), edited) < 1e-5

        length = inputs.input_ids.shape[1]
        with setting(down, edit, [2, length - 1]):
            at_two = model(**inputs).logits
        plain, remote = model(**inputs).logits, offload(model, client, "real", [3])
        with remote.edit(3, edit):
            assert row_error(model(**inputs).logits, everywhere) < 1e-5
        with remote.edit(3, edit, positions=[2, -1]):
            assert row_error(model(**inputs).logits, at_two) < 1e-5
        with remote.edit(3, edit, positions=[2, length - 1]):
            model(inputs.input_ids[:, :-3], cache=(cache := DynamicCache()))
            assert row_error(model(inputs.input_ids[:, -3:], cache=cache).logits, at_two[:, -3:]) < 1e-5
        assert row_error(model(**inputs).logits, plain) < 1e-5 < row_error(at_two, plain)


def test_silencing_the_one_neuron_of_facts_removes_basketball(examples):
    with hosted(examples / "facts") as server:
        client, x = Client(server.url), [[1, 1, 0, 0], [1, 0, 1, 0]]
        assert client.neurons("facts", x) == ([[0], [0]], [[1], [0]])
        assert client.transform("facts", x, edit={0: 0}) == x
        neuron = client.neuron("facts", 0)
        assert (neuron["reads"], neuron["bias"], neuron["writes"]) == ([1, 1, 0, 0], -1, [0, 0, 0, 1])


def test_batch_mates_do_not_see_each_others_edits_or_choices(busy, pool, modules):
    client, block, x = Client(busy.url), modules["block"], rows(300, 8)
    edits, choices = [{3: 9.0}, {3: -1e20, 5: 2.0}, {0: 0.0}], [{"top_k": 3}, {"neurons": [7, 1]}, {"top_k": 99}]
    edited = [pool.submit(client.transform, "block", x, edit=edit) for edit in edits]
    read = [pool.submit(client.neurons, "block", x, **choice) for choice in choices]
    until(lambda: queued(busy) == 7)
    busy.hold.release()
    for edit, future in zip(edits, edited, strict=True):
        with setting(block.mlp.down_proj, edit):
            assert row_error(future.result(), computed(block, x)) < 1e-5
    ranked = np.argsort(-np.abs(hidden(block, x)))
    for future, expected in zip(read, (ranked[:, :3], np.tile([7, 1], (300, 1)), ranked), strict=True):
        assert np.array_equal(future.result().indices, expected)
        assert np.allclose(future.result().values, np.take_along_axis(hidden(block, x), expected, 1), atol=1e-5)
    assert len(busy.hold.batches) < 1 + 6 * 2


def test_a_neuron_may_be_named_more_times_than_there_are_neurons(server, modules):
    x, named = rows(5, 8), [31, 2, 2] * 20
    found = Client(server.url).neurons("block", x, neurons=named)
    assert np.array_equal(found.indices, np.tile(named, (5, 1)))
    assert np.allclose(found.values, hidden(modules["block"], x)[:, named], atol=1e-5)


def test_the_reply_has_the_requests_layout(server):
    ragged = server.post(f"{LAYER}/neurons", {"embeddings": [rows(2, 8).tolist(), [], rows(1, 8).tolist()]}).json()
    assert [np.shape(sequence) for sequence in ragged["indices"]] == [(2, 10), (0,), (1, 10)]
    padded = server.post(f"{LAYER}/neurons?lengths=1,2&neurons=4&edit=4:7", npy(rows(2, 2, 8)), NPY).json()
    assert padded == {"indices": [[[4], [0]], [[4], [4]]], "values": [[[7], [0]], [[7], [7]]]}
    assert server.post(f"{LAYER}/neurons", b"", RAW).json() == {"indices": [], "values": []}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 1e-2), ("int8", 5e-2)])
def test_one_neurons_weights_and_edits_in_each_precision(lowered, modules, precision, tolerance):
    mlp = modules["block"].mlp
    with hosted(lowered(precision)) as server:
        neuron = (client := Client(server.url)).neuron("block", 31)
        y = client.transform("block", rows(3, 8), part="mlp", edit={2: 5.0})
        spatial = server.get("/v1/models/amlp/layers/1/spatial").json()
    for name, weights in (
        ("reads", mlp.up_proj.weight[31]),
        ("gate_reads", mlp.gate_proj.weight[31]),
        ("writes", mlp.down_proj.weight[:, 31]),
    ):
        assert row_error(neuron[name], weights.detach()) < tolerance
    assert row_error(spatial["weights"], modules["amlp"].blocks[1].mlp.unit.weight.detach()) < tolerance
    with setting(mlp.down_proj, {2: 5.0}):
        assert row_error(y, computed(mlp, rows(3, 8))) < tolerance


@torch.no_grad()
def test_promoted_tokens_are_those_of_the_models_own_head(tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(DISTILGPT2), AutoTokenizer.from_pretrained(DISTILGPT2)
    export_checkpoint(Files(DISTILGPT2), tmp_path / "m", "4", vocab=True)
    with hosted(tmp_path / "m") as server:
        neuron = Client(server.url).neuron("m", 2000, layer=4)
    final = model.transformer.ln_f
    best = model.lm_head(final(model.transformer.h[4].mlp.c_proj.weight[2000]) - final.bias).topk(10).indices
    assert [token["token"] for token in neuron["tokens"]] == [tokenizer.decode(number) for number in best]


@pytest.mark.parametrize(
    ("path", "code", "phrase"),
    [
        ("block/transform?edit=32:0", "bad_option", "0 to 31"),
        ("block/transform?edit=3", "bad_option", "3:0,17:4.5"),
        ("block/transform?edit=3:nan", "bad_option", "edit"),
        ("block/transform?edit=3:0,3:1", "bad_option", "twice"),
        ("block/transform?top_k=3", "bad_option", "top_k"),
        ("block/layers/0/neurons?neurons=32", "bad_option", "0 to 31"),
        ("block/layers/0/neurons?neurons=1&top_k=1", "bad_option", "not both"),
        ("own/layers/0/neurons", "no_hidden_layer", "no single hidden layer"),
        ("amlp/transform?edit=0:0", "no_hidden_layer", "no single hidden layer"),
    ],
)
def test_what_cannot_be_read_or_edited_is_named(server, path, code, phrase):
    server.post(f"/v1/models/{path}", npy(rows(2, 8)), NPY).refused(422, code, phrase)
    server.get(f"{LAYER}/neurons/32").refused(404, "unknown_neuron", "0 to 31")
    server.get(f"{LAYER}/spatial").refused(422, "not_gmlp")
