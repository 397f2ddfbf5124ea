"""Backward passes, attribution and torch.compile through remote FFNs, against the whole model."""

import copy
import json
import pickle
from contextlib import nullcontext

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from ffnserve import Client, load_offloaded, remote_of
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models.readers.sources.files import Files
from tests.judges import small_config
from tests.support import ROOT, hosted, randomised, row_error

IDS = torch.tensor([[5, 6, 7, 8, 5], [3, 4, 5, 6, 8]])
WIDTH = small_config("llama").hidden_size


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradients")
    for name in ("llama", "opt", "mixtral", "olmo2"):
        randomised(AutoModelForCausalLM.from_config(small_config(name))).save_pretrained(folder / name)
        export_checkpoint(Files(str(folder / name)), folder / "models" / name)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with hosted(folder / "models") as server, Client(server.url) as client:
        yield client


@pytest.fixture
def pair(folder, client):
    def load(name="llama", **options):
        whole = AutoModelForCausalLM.from_pretrained(folder / name, **options)
        return whole, load_offloaded(folder / name, client, name, **options)

    return load


def embeddings():
    return torch.randn(*IDS.shape, WIDTH, generator=torch.Generator().manual_seed(0)).requires_grad_()


def loss(model, x):
    return model(inputs_embeds=x, use_cache=False).logits.float().square().mean()


def gradient(model, during_forward=None):
    x = embeddings()
    with during_forward or nullcontext():
        value = loss(model, x)
    value.backward()
    return x.grad


def scaling(model):
    """What `edit(1, scale={2: 30}, positions=[1])` does."""

    def hook(_, given):
        factors = torch.ones_like(given[0])
        factors[:, 1, 2] = 30
        return given[0] * factors

    return model.model.layers[1].mlp.down_proj.register_forward_pre_hook(hook)


def checkpointed(model, reentrant):
    if reentrant is not None:
        model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize("name", ["llama", "opt", "mixtral"])
def test_gradients_are_the_whole_models(pair, name):
    whole, model = pair(name)
    expected = gradient(whole)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert row_error(gradient(each), expected) < 1e-5


def test_gradients_in_autocast_are_within_its_rounding(pair):
    whole, model = pair()
    rounded = [gradient(each, torch.autocast("cpu", torch.bfloat16)) for each in (whole, model)]
    assert row_error(rounded[1], gradient(whole)) < 2 * row_error(rounded[0], gradient(whole))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_backward_pass_has_the_edits_of_its_own_forward_pass(pair, reentrant):
    whole, model = pair("olmo2")  # A norm follows its MLP, so the output of a second run matters too.
    remote, plain, expected = (
        remote_of(checkpointed(model, reentrant)),
        gradient(whole),
        gradient(whole, scaling(whole)),
    )
    assert row_error(gradient(model, remote.edit(1, scale={2: 30}, positions=[1])), expected) < 1e-5
    x = embeddings()
    value = loss(model, x)
    with remote.edit(1, scale={2: 30}):
        value.backward()
        model(IDS, use_cache=False)
    assert row_error(x.grad, plain) < 1e-5 < row_error(plain, expected)


def test_a_checkpoint_that_would_lose_an_edit_raises(pair):
    _, model = pair("olmo2")
    with remote_of(model).edit(1, scale={2: 30}):
        value = checkpoint(loss, model, embeddings(), use_reentrant=False)
    with pytest.raises(RuntimeError, match="activation_checkpointing_enable"):
        value.backward()


def test_steering_is_differentiated_with_its_coder(pair, tmp_path):
    (whole, model), generator = pair(), torch.Generator().manual_seed(0)
    config = json.loads((ROOT / "tests/export/sparse_coders/standard/cfg.json").read_text())
    (tmp_path / "cfg.json").write_text(json.dumps(config | {"d_in": WIDTH}))
    shapes = {"W_enc": (WIDTH, 24), "b_enc": (24,), "W_dec": (24, WIDTH), "b_dec": (WIDTH,)}
    weights = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    save_file(weights, tmp_path / "sae_weights.safetensors")
    export_checkpoint(Files(str(tmp_path)), tmp_path / "sae")

    def steer(_, given, x):
        return x + 2 * torch.relu(x @ weights["W_enc"] + weights["b_enc"])[..., 7:8] * weights["W_dec"][7]

    expected = gradient(whole, whole.model.layers[1].mlp.register_forward_hook(steer))
    with hosted(tmp_path / "sae") as server, Client(server.url) as client:
        for reentrant in (None, True):
            steering = remote_of(checkpointed(model, reentrant)).steer(
                "sae", scale={7: 3}, client=client, hook_point="blocks.1.hook_mlp_out", centred=False
            )
            assert row_error(gradient(model, steering), expected) < 1e-5 < row_error(gradient(whole), expected)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_attribution_is_activation_times_gradient(pair, reentrant):
    (whole, model), hidden = pair(), []
    down = whole.model.layers[1].mlp.down_proj
    with scaling(whole), down.register_forward_pre_hook(lambda _, given: hidden.append(given[0])):
        value = whole(IDS).logits.square().mean()
    expected = (hidden[0] * torch.autograd.grad(value, hidden[0])[0]).detach()
    remote = remote_of(checkpointed(model.requires_grad_(False), reentrant))
    with remote.edit(1, scale={2: 30}, positions=[1]), remote.record([1], top_k=3, by="attribution") as seen:
        model(IDS, use_cache=False).logits.square().mean().backward()
    assert torch.equal(seen[1].indices, expected.abs().topk(3).indices)
    assert row_error(seen[1].values, expected.gather(-1, seen[1].indices)) < 1e-5
    with pytest.raises(RuntimeError, match="needs a backward pass"), remote.record(by="attribution"):
        model(IDS, use_cache=False)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_and_second_derivatives_raise(pair):
    _, model = pair(attn_implementation="eager")
    x = embeddings()
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        loss(model, forward_ad.make_dual(x.detach(), torch.ones_like(x)))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: loss(model, x), (x,), (torch.ones_like(x),))
    (first,) = torch.autograd.grad(loss(model, x), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()


def test_a_model_compiles_whole_with_a_static_cache_and_still_takes_edits(pair):
    model, graphs = copy.deepcopy(pair(dtype=torch.bfloat16)[1]), []
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}

    def generations():
        plain = model.generate(IDS, **options).tolist()
        with remote_of(model).edit(1, {2: 300}, positions=[-1]):
            return plain, model.generate(IDS, **options).tolist()

    def noting(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    expected = generations()
    model.forward = torch.compile(model.forward, backend=noting, fullgraph=True)
    assert generations() == expected and expected[0] != expected[1]
    assert graphs and all(graph.count("ops.ffnserve.transform") == len(model.model.layers) for graph in graphs)


def test_a_compiled_model_has_the_whole_models_gradients(pair):
    whole, model = pair()
    assert row_error(gradient(torch.compile(model, backend="aot_eager", fullgraph=True)), gradient(whole)) < 1e-5


def test_twenty_steps_of_lora_under_trainer_have_the_whole_models_losses(pair, tmp_path):
    rows = torch.randint(1, 10, (8, 6), generator=torch.Generator().manual_seed(0))
    arguments = {"max_steps": 20, "learning_rate": 0.03, "logging_steps": 1, "save_steps": 20, "use_cpu": True}

    def losses(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
        settings = TrainingArguments(tmp_path, activation_checkpointing=True, disable_tqdm=True, **arguments)
        trainer = Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected, found = map(losses, pair())
    assert len(found) == 20 and found == pytest.approx(expected, abs=1e-3) and found[-1] < found[0] - 0.1
