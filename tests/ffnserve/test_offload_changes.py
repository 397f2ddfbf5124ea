"""An offloaded model computes what the whole one would, or raises: settings, adapters, hooks and batching."""

import copy
import json
import shutil
import threading

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from ffnserve import Client, ModelChangedError, load_offloaded, offload, remote_of
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models.readers.sources.files import Files
from tests.judges import small_config
from tests.support import editing_manifest, hosted, randomised, row_error

IDS = torch.tensor([[5, 6, 7, 8, 5, 6, 7], [3, 4, 5, 6, 8, 9, 2]])
TARGETS = {"all": "all-linear", "ffn": ["down_proj"], "attention": ["q_proj", "v_proj"]}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    for name in ("llama", "opt", "mixtral"):
        randomised(AutoModelForCausalLM.from_config(small_config(name))).save_pretrained(folder / name)
        export_checkpoint(Files(str(folder / name)), folder / "models" / name)
    for name, targets in TARGETS.items():
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        peft.get_peft_model(load(folder), config).save_pretrained(folder / name)
    with pytest.warns(UserWarning, match="not served"):
        export_checkpoint(Files(str(folder / "all")), folder / "models/all")
    export_checkpoint(Files(str(folder / "ffn")), folder / "models/ffn")
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with hosted(folder / "models") as server, Client(server.url) as client:
        yield client


def load(folder, name="llama", **options):
    return AutoModelForCausalLM.from_pretrained(folder / name, **options)


def adapted(folder, name="all", **options):
    return peft.PeftModel.from_pretrained(load(folder, **options), folder / name)


def difference(model, other):
    return row_error(model(IDS).logits, other(IDS).logits)


@pytest.mark.parametrize(
    ("name", "options"),
    [("mixtral", {"num_experts_per_tok": 2}), ("llama", {"hidden_act": "relu"}), ("llama", {"mlp_bias": True})],
)
def test_an_option_that_changes_the_ffns_is_refused_and_any_other_is_obeyed(folder, client, name, options):
    for given in (options, {"config": load(folder, name).config.__class__.from_pretrained(folder / name, **options)}):
        with pytest.raises(ModelChangedError, match="these options make the FFNs'"):
            load_offloaded(folder / name, client, name, **given)
    model = load_offloaded(folder / name, client, name, rms_norm_eps=0.5)
    assert difference(model, load(folder, name, rms_norm_eps=0.5)) < 1e-5 < difference(model, load(folder, name))
    with pytest.raises(ValueError, match="with variant"):
        load_offloaded(folder / name, client, name, variant="fp16")


@pytest.mark.parametrize(
    ("name", "change"), [("mixtral", {"num_experts_per_tok": 2}), ("llama", {"hidden_act": "relu"})]
)
def test_the_same_weights_with_another_config_are_refused(folder, tmp_path, name, change):
    config = json.loads((folder / name / "config.json").read_text())
    source = shutil.copytree(folder / name, tmp_path / "source")
    (source / "config.json").write_text(json.dumps(config | change))
    with editing_manifest(shutil.copytree(folder / "models" / name, tmp_path / "m")) as manifest:
        if name == "mixtral":  # An older folder has no digest of its settings, but does say its top_k.
            manifest["weight_digests"] = {}
    with hosted(tmp_path / "m") as server, Client(server.url) as client:
        load_offloaded(folder / name, client, "m")
        with pytest.raises(ModelChangedError, match="other settings"):
            load_offloaded(source, client, "m")


@pytest.mark.parametrize("name", ["all", "ffn"])
def test_a_served_adapter_cannot_be_disabled_switched_scaled_or_removed(folder, client, name):
    whole, model = adapted(folder, name), adapted(folder, name)
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"]))
    offload(model, client, name)

    def refuses(model):
        with pytest.raises(ValueError, match="served FFNs apply the adapters"):
            model(IDS)

    with model.disable_adapter():
        refuses(model)
    with rescale_adapter_scale(model, 0.5):
        refuses(model)
    model.set_adapter("other")
    refuses(model)
    model.set_adapter("default")
    with pytest.raises(ValueError, match="served FFNs apply the adapters"):
        copy.deepcopy(model).eval()(IDS, adapter_names=["default", "__base__"])
    assert difference(model, whole) < 1e-5
    refuses(copy.deepcopy(model).unload())
    assert difference(model.merge_and_unload(), whole) < 1e-5


def test_half_an_adapter_is_never_saved(folder, client, tmp_path):
    saved = shutil.copytree(folder / "all", tmp_path / "all") / "adapter_model.safetensors"
    before, model = saved.read_bytes(), adapted(folder)
    offload(model, client, "all")
    for each in (model, load_offloaded(folder / "all", client, "all")):
        with pytest.raises(ValueError, match="would not be whole"):
            each.save_pretrained(saved.parent)
    assert saved.read_bytes() == before


def test_an_adapter_that_comes_later_is_whole_or_refused(folder, client):
    def hollow():
        return load_offloaded(folder / "llama", client, "llama")

    for add in (
        lambda model: peft.PeftModel.from_pretrained(model, folder / "all"),
        lambda model: model.load_adapter(str(folder / "all")),
        lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")),
    ):
        with pytest.raises(ValueError, match=r"layers.0.mlp is offloaded"):
            add(hollow())
    model = peft.PeftModel.from_pretrained(hollow(), folder / "attention")
    assert difference(model, adapted(folder, "attention")) < 1e-5
    with model.disable_adapter():
        assert difference(model, load(folder)) < 1e-5


@pytest.mark.parametrize(("name", "layers"), [("all", None), ("all", "1"), ("ffn", None)])
def test_load_offloaded_takes_the_adapter_that_is_served(folder, client, name, layers):
    model = load_offloaded(folder / name, client, name, layers)
    assert difference(model, adapted(folder, name)) < 1e-5 < difference(model, load(folder))
    assert not any("layers.1.mlp" in path for path, _ in model.named_parameters())
    if name == "all":
        model.disable_adapters()
        with pytest.raises(ValueError, match="served FFNs apply the adapters"):
            model(IDS)
    for source, served in ((name, "llama"), ("llama", name), ("attention", name)):
        with pytest.raises(ModelChangedError, match="files are not those"):
            load_offloaded(folder / source, client, served)


def test_a_change_that_rounding_could_hide_is_refused_under_an_adapter(folder, client):
    model = adapted(folder, dtype=torch.bfloat16)
    model.base_model.model.model.layers[0].mlp.down_proj.base_layer.weight[0, 0] += 0.02
    with pytest.raises(ModelChangedError, match="layer 0"):
        offload(model, client, "all")


def test_hooks_on_an_mlp_go_on_running_and_never_see_the_probe(folder, client):
    whole, model, calls = load(folder), load(folder), []
    for each in (whole, model):
        mlp = each.model.layers[0].mlp
        mlp.register_forward_pre_hook(lambda _, given: given[0] + 1)
        handle = mlp.register_forward_hook(lambda _, given, y: calls.append(1) or 2 * y)
    offload(model, client, "llama")
    assert not calls and difference(model, whole) < 1e-5 < difference(model, load(folder))
    handle.remove()
    assert difference(model, whole) > 1e-3


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("llama", "model.layers.0.mlp.down_proj"),
        ("opt", "model.decoder.layers.0.fc1"),
        ("mixtral", "model.layers.0.mlp.gate"),
    ],
)
def test_a_hook_inside_an_mlp_is_refused_before_and_after(folder, client, name, path):
    model = load(folder, name)
    model(IDS, output_hidden_states=True)  # transformers now has hooks of its own.
    with (
        model.get_submodule(path).register_forward_hook(lambda *_: None),
        pytest.raises(ValueError, match="has a hook"),
    ):
        offload(model, client, name)
    offload(model, client, name)
    with pytest.raises(ValueError, match="cannot take this hook"):
        model.get_submodule(path).register_forward_hook(lambda *_: None)
    assert load_offloaded(folder / name, client, name)(IDS, output_hidden_states=True).hidden_states


def test_a_later_change_to_a_replaced_module_is_refused(folder, client):
    model, state = load_offloaded(folder / "mixtral", client, "mixtral"), load(folder, "mixtral").state_dict()
    mlp = model.model.layers[0].mlp
    for change in (
        lambda: setattr(mlp.gate, "top_k", 3),
        lambda: setattr(mlp.experts, "act_fn", torch.nn.ReLU()),
        lambda: model.load_state_dict(state, strict=False),
    ):
        with pytest.raises(ValueError, match="is offloaded"):
            change()


def test_noise_that_the_server_would_leave_out_of_training_is_refused(folder, client):
    model = load_offloaded(folder / "mixtral", client, "mixtral", router_jitter_noise=0.1)
    assert difference(model, load(folder, "mixtral")) < 1e-5
    with pytest.raises(ValueError, match=r"jitter_noise=0\.1 in training"):
        model.train()(IDS)


def test_an_adapter_that_would_be_only_half_trained_is_refused(folder, client):
    model = peft.get_peft_model(load(folder), peft.LoraConfig(target_modules="all-linear"))
    offload(model, client, "llama")
    with pytest.raises(ValueError, match="trainable adapter"):
        model.train()(IDS)


def test_offload_works_in_autocast_and_with_weights_on_disk(folder, client, tmp_path):
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.layers.2", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    for model in (load(folder), load(folder, device_map=places, offload_folder=tmp_path)):
        with torch.autocast("cpu", torch.bfloat16):
            offload(model, client, "llama")
        assert difference(model, load(folder)) < 1e-5


def test_load_offloaded_waits_for_a_server_that_is_loading(folder, monkeypatch):
    pauses, may_load = [], threading.Event()

    def pause(attempt):
        pauses.append(attempt)
        if len(pauses) > 10:
            may_load.set()

    monkeypatch.setattr("ffnserve.client.client._pause", pause)
    with hosted(ready=False, resolve=lambda _: may_load.wait() and [folder / "models/llama"]) as server:
        try:
            with Client(server.url) as client:
                assert difference(load_offloaded(folder / "llama", client, "llama"), load(folder)) < 1e-5
        finally:
            may_load.set()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_edit_reaches_every_prompt_of_generate_batch_or_raises(folder, client):
    model, prompts = load_offloaded(folder / "llama", client, "llama"), IDS.tolist()
    config = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)

    def batched(**options):
        with remote_of(model).edit(0, add={3: 300.0}, **options):
            batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=128)
            results = model.generate_batch(prompts, config, continuous_batching_config=batching, progress_bar=False)
        return [list(result.generated_tokens) for result in results.values()]

    with remote_of(model).edit(0, add={3: 300.0}):
        expected = model.generate(IDS, config)[:, -3:].tolist()
    assert batched(all_threads=True) == expected != model.generate(IDS, config)[:, -3:].tolist()
    with pytest.raises(RuntimeError, match="another thread"):
        batched()
    with pytest.raises(ValueError, match="batch is packed"):
        batched(positions=[-1], all_threads=True)
    with pytest.raises(ValueError, match="batch is packed"), remote_of(model).edit(0, {3: 1}, positions=[0]):
        model(IDS[:1], position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), use_cache=False)


def test_a_recording_leaves_out_the_tokens_that_assisted_decoding_rejected(folder, client):
    model = load_offloaded(folder / "llama", client, "llama")
    with remote_of(model).record([1], neurons=[2, 3]) as seen:
        ids = model.generate(
            IDS[:1],
            prompt_lookup_num_tokens=3,
            max_new_tokens=5,
            stopping_criteria=[lambda ids, *_, **__: torch.tensor([ids.shape[1] > 7 and ids[0, 7] != 8])],
            do_sample=False,
        )
    with remote_of(model).record([1], neurons=[2, 3]) as expected:
        model(ids[:, :-1])
    assert row_error(seen[1].values, expected[1].values) < 1e-5


@pytest.mark.filterwarnings("ignore:target_parameters")
def test_an_adapter_for_the_weights_of_offloaded_experts_is_refused(folder, client):
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(load_offloaded(folder / "mixtral", client, "mixtral"), config)
    with pytest.raises(ValueError, match=r"targets experts\.down_proj, which is offloaded"):
        model(IDS)
