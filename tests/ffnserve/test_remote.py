"""Edits, recordings and steering against hooks on a whole model, and what offloading must not lose."""

import copy
import json
import pickle
import shutil
import threading

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from ffnserve import Client, InvalidRequestError, ModelChangedError, load_offloaded, offload, remote_of
from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models import FeedForward
from ffnserve_models.readers.choice import reader_for
from ffnserve_models.readers.sources.files import Files
from tests.judges import small_config
from tests.support import ROOT, editing_manifest, free_port, hosted, randomised, row_error, until

IDS = torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 6, 8]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
GREEDY = {"do_sample": False, "min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0}
LAYERS = {"llama": ("model.layers.1", "mlp.down_proj"), "opt": ("model.decoder.layers.1", "fc2")}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    for name in LAYERS:
        randomised(AutoModelForCausalLM.from_config(small_config(name))).save_pretrained(folder / "sources" / name)
        export_checkpoint(Files(str(folder / "sources" / name)), folder / "models" / name)
    export_checkpoint(Files(str(folder / "sources/llama")), folder / "models/int8", precision="int8")
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with hosted(folder / "models") as server, Client(server.url) as client:
        yield client


def load(folder, name="llama", **options):
    return AutoModelForCausalLM.from_pretrained(folder / "sources" / name, **options)


@pytest.fixture
def pair(request, folder, client):
    """A whole model, its down projection in layer 1, an offloaded copy, and the copy's remote layers."""
    name = getattr(request, "param", "llama")
    whole, model = load(folder, name), load_offloaded(folder / "sources" / name, client, name)
    return whole, whole.get_submodule(".".join(LAYERS[name])), model, remote_of(model)


def changing(down, change, where=...):
    """`where` picks tokens of [batch, tokens], and `change` edits their hidden rows."""

    def hook(_, given):
        hidden = given[0].clone().reshape(len(IDS), -1, given[0].shape[-1])
        hidden[where] = change(hidden[where])
        return hidden.reshape(given[0].shape)

    return down.register_forward_pre_hook(hook)


def logits(model):
    return model(**INPUTS).logits[IDS > 0]


def neuron_2(function):
    return lambda hidden: hidden.index_copy(-1, torch.tensor([2]), function(hidden[..., 2:3]))


@pytest.mark.parametrize("pair", LAYERS, indirect=True)
@pytest.mark.parametrize(("position", "columns"), [(1, [3, 1]), (-2, [3, 3]), (0, [2, 0])])
def test_positions_count_the_real_tokens_of_a_padded_batch(pair, position, columns):
    whole, down, model, remote = pair
    with changing(down, neuron_2(lambda value: 3 * value + 9), ([0, 1], columns)):
        expected = logits(whole)
    with remote.edit(1, scale={2: 3}, add={2: 9}, positions=[position]):
        assert row_error(logits(model), expected) < 1e-5 < row_error(logits(whole), expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_positions_and_recordings_follow_generation(pair, cache):
    _, _, model, remote = pair
    with remote.edit(1, {2: 77}, positions=[1, 4]), remote.record([1], neurons=[2]) as seen:
        model.generate(**INPUTS, **GREEDY, cache_implementation=cache, disable_compile=True)
    assert (seen[1].values[..., 0] == 77).nonzero().tolist() == [[0, 3], [0, 6], [1, 1], [1, 4]]


def test_an_inner_edit_acts_after_an_outer_one(pair):
    whole, down, model, remote = pair
    with changing(down, neuron_2(lambda value: (2 * value + 1) * 3 + 5)):
        expected = logits(whole)
    with remote.edit(1, scale={2: 2}, add={2: 1}), remote.edit(1, scale={2: 3}, add={2: 5}):
        assert row_error(logits(model), expected) < 1e-5


def test_an_edit_that_lands_nowhere_says_so_and_all_threads_reaches_a_streaming_thread(pair, pool):
    whole, down, model, remote = pair
    with pytest.warns(UserWarning, match=r"never reached the positions \[-6, 5\]") as caught:  # noqa: SIM117
        with remote.edit(1, {2: 9}, positions=[4, 5, -6]):
            logits(model)
    assert caught[0].filename == __file__
    with pytest.raises(RuntimeError, match="another thread; give all_threads=True"), remote.edit(1, {2: 9}):
        assert row_error(pool.submit(logits, model).result().detach(), logits(whole)) < 1e-5
    with pytest.warns(UserWarning, match="never used"), remote.edit(1, {2: 9}):
        pass
    with changing(down, neuron_2(lambda value: value * 0 + 9)), remote.edit(1, {2: 9}, all_threads=True):
        assert row_error(pool.submit(logits, model).result().detach(), logits(whole)) < 1e-5
    assert row_error(logits(model), logits(whole)) < 1e-5


@pytest.mark.parametrize("pair", LAYERS, indirect=True)
def test_a_recording_has_each_tokens_largest_activations(pair):
    whole, down, model, remote = pair
    hidden = []
    with down.register_forward_pre_hook(lambda _, given: hidden.append(given[0].reshape(2, 5, -1))):
        logits(whole)
    with remote.record(layers=[0, 1], top_k=2) as seen:
        model(IDS[:1])
        logits(model)
    (indices, values), real = seen[1], IDS > 0
    assert list(seen) == [0, 1] and indices.shape == (2, 5, 2) and 2 not in seen
    assert torch.equal(indices[real], hidden[0].abs().topk(2).indices[real])
    assert row_error(values[real], hidden[0].gather(-1, indices)[real]) < 1e-5


@pytest.fixture(scope="module")
def coders(tmp_path_factory, folder):
    """A client of a coder with SAELens's own config and the model's width, and its weights."""
    source, width = tmp_path_factory.mktemp("coder") / "source", small_config("llama").hidden_size
    source.mkdir()
    config = json.loads((ROOT / "tests/export/sparse_coders/standard/cfg.json").read_text())
    config["metadata"]["hook_name"] = "blocks.1.hook_resid_pre"
    (source / "cfg.json").write_text(json.dumps(config | {"d_in": width}))
    shapes = {"W_enc": (width, 24), "b_enc": (24,), "W_dec": (24, width), "b_dec": (width,)}
    weights = {
        name: torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 4 for name, shape in shapes.items()
    }
    save_file(weights, source / "sae_weights.safetensors")
    export_checkpoint(Files(str(source)), source.parent / "sae")
    with hosted(source.parent / "sae") as server, Client(server.url) as client:
        yield client, weights


@pytest.mark.parametrize(
    ("hook_point", "path"),
    [
        (None, "layers.0"),
        ("blocks.1.hook_resid_post", "layers.1"),
        ("blocks.1.hook_mlp_out", "layers.1.mlp"),
        ("layers.2", "layers.2"),
    ],
)
def test_steering_moves_the_activations_along_a_feature_and_keeps_the_rest(pair, coders, hook_point, path):
    (whole, _, model, remote), (client, weights) = pair, coders

    def steer(_, given, x):
        feature = torch.relu((x - x.mean(-1, keepdim=True)) @ weights["W_enc"] + weights["b_enc"])[:, -1, 7:8]
        return torch.cat([x[:, :-1], (x[:, -1] + (2 * feature + 4) * weights["W_dec"][7])[:, None]], dim=1)

    with whole.model.get_submodule(path).register_forward_hook(steer):
        expected = logits(whole)
    with remote.steer("sae", scale={7: 3}, add={7: 4}, positions=[-1], client=client, hook_point=hook_point):
        assert row_error(logits(model), expected) < 1e-5
    with remote.steer("sae", scale={7: 1}, client=client):
        assert row_error(logits(model), logits(whole)) < 1e-5 < row_error(logits(whole), expected)
    with pytest.raises(ValueError, match="does not name one place"):  # noqa: SIM117
        with remote.steer("sae", {7: 1}, client=client, hook_point="blocks.1.attn.hook_z"):
            pass


def test_transcoders_are_told_from_autoencoders():
    coders = (ROOT / "tests/export/sparse_coders").iterdir()
    marked = {path.name for path in coders if reader_for(Files(str(path)), None).notes["transcoder"]}
    assert {"transcoder", "skip", "scope-2-transcoder", "layers.1.mlp"} <= marked
    assert not {"standard", "gated", "top-k", "scope", "layers.0"} & marked


@pytest.mark.parametrize(
    ("served", "dtype"),
    [("llama", torch.bfloat16), ("llama", torch.float16), ("int8", torch.float32), ("llama", torch.float32)],
)
def test_a_rank_one_edit_is_never_lost_in_rounding(folder, client, served, dtype):
    model = load(folder, dtype=dtype)
    offload(copy.deepcopy(model), client, served)
    weight = model.model.layers[1].mlp.down_proj.weight
    weight += (torch.randn(len(weight), 1) * torch.randn(weight.shape[1]) * 0.002 * weight.std()).to(dtype)
    with pytest.raises(ModelChangedError, match="layer 1"):
        offload(model, client, served)


def test_a_folder_with_no_digests_is_refused_where_rounding_could_hide_a_change(folder, tmp_path):
    with editing_manifest(shutil.copytree(folder / "models/llama", tmp_path / "old")) as manifest:
        manifest["weight_digests"] = {}
    with hosted(tmp_path / "old") as server, Client(server.url) as client:
        offload(load(folder), client, "old")
        with pytest.raises(ModelChangedError, match=r"no digests.*load_offloaded"):
            offload(load(folder, dtype=torch.bfloat16), client, "old")


def test_an_offloaded_model_cannot_be_saved_over_its_checkpoint_but_its_adapter_can(folder, client, tmp_path):
    source = shutil.copytree(folder / "sources/llama", tmp_path / "source")
    before = {path: path.read_bytes() for path in source.iterdir()}
    model, owner = load(folder), load(folder)
    offload(model, client, "llama")
    offload(owner.model, client, "llama")
    hollow = load_offloaded(source, client, "llama")
    for each in (model, model.model, hollow, pickle.loads(pickle.dumps(hollow)), owner):
        with pytest.raises(ValueError, match="FFNs are offloaded"):
            each.save_pretrained(source)
        assert {path: path.read_bytes() for path in source.iterdir()} == before
    lora = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    hollow.add_adapter(lora)
    hollow.save_pretrained(tmp_path / "own")
    assert all((tmp_path / name / "adapter_model.safetensors").exists() for name in ("peft", "own"))


def test_as_many_neurons_as_gpt2_has_can_be_edited_and_more_are_told_the_way(tmp_path):
    mlp, values = FeedForward(8, 3072), torch.randn(3072, dtype=torch.float64)
    with hosted(export(mlp, tmp_path / "wide")) as server, Client(server.url) as client:
        x, every = torch.ones(1, 8), dict(enumerate(values.tolist()))
        assert row_error(client.transform("wide", x, 0, "mlp", edit=every), mlp.down_proj(values.float()[None])) < 1e-5
        with pytest.raises(InvalidRequestError, match=r'65535.*part="down"'):
            client.transform("wide", x, 0, "mlp", edit=every, add=every)


def test_generation_waits_for_a_server_that_restarts(folder, pool, monkeypatch):
    pauses, may_load, port = [], threading.Event(), free_port()
    monkeypatch.setattr("ffnserve.client.client._pause", lambda attempt: (pauses.append(attempt), may_load.wait(0.005)))
    model, expected = load(folder), logits(load(folder))
    with Client(f"127.0.0.1:{port}") as client:
        with hosted(folder / "models/llama", port=port):
            offload(model, client, "llama")
        waiting = pool.submit(logits, model)
        until(lambda: len(pauses) > 10 or waiting.done())
        with hosted(ready=False, resolve=lambda _: may_load.wait() and [folder / "models/llama"], port=port):
            until(lambda: len(pauses) > 40 or waiting.done())
            may_load.set()
            assert row_error(waiting.result().detach(), expected) < 1e-5
        client._timeout = 0.05
        assert "no answer from" in str(pool.submit(logits, model).exception())
