"""An adapter is kept beside its base's matrices, which models then share. The judge is PEFT."""

import shutil
import weakref

import numpy as np
import onnxruntime
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from ffnserve import sources
from ffnserve_export.sources import open_source
from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_ir.rewrites import Variant
from ffnserve_ir.weight_formats import TOLERANCES
from ffnserve_server.core.model import Model
from ffnserve_server.engine import open_device
from tests.export.test_quantised import CASES as QUANTISED
from tests.judges import observe, sample_inputs, small_config
from tests.models.lora import adapt, adapted
from tests.support import by_autograd, randomised, row_error, rows

pytestmark = pytest.mark.filterwarnings(
    "ignore:::peft", "ignore:Model with `tie_word", "ignore:`lora_bias=True`", "ignore:.*no part of an FFN"
)
ONE_LAYER = {"num_hidden_layers": 1}
MIXTURE = ONE_LAYER | {"interleave_moe_layer_step": 1}
CASES = {
    "plain": ("llama", ONE_LAYER, {}),
    "rsLoRA on one projection": ("llama", ONE_LAYER, {"use_rslora": True, "target_modules": ["gate_proj"]}),
    "ranks that differ": ("llama", ONE_LAYER, {"rank_pattern": {"up_proj": 1}, "alpha_pattern": {"down_proj": 20}}),
    "DoRA and biases": ("llama", ONE_LAYER | {"mlp_bias": True}, {"use_dora": True, "bias": "lora_only"}),
    "a new bias": ("llama", ONE_LAYER, {"lora_bias": True, "target_modules": ["up_proj"]}),
    "a whole norm": ("llama", ONE_LAYER, {"modules_to_save": ["post_attention_layernorm"]}),
    "fused": ("phi3", ONE_LAYER, {"target_modules": ["gate_up_proj"], "use_dora": True}),
    "transposed": ("gpt2", ONE_LAYER, {"target_modules": ["c_fc"], "fan_in_fan_out": True, "bias": "all"}),
    "shared experts": ("llama4_text", MIXTURE, {}),
}


def exported(folder, precision="fp32", vocab=False):
    """The only layer of the base and of the adapter."""
    return [
        open_source(str(folder / name)).export(folder / "out" / name, None, precision, vocab=vocab).layers[0]
        for name in ("base", "adapter")
    ]


def loaded(folder, engine="auto"):
    return Model(folder, open_device("cpu", 1, engine=engine))


def assert_answers_as(served, model, tolerance=1e-5):
    for (layer, part), (x, y) in observe(model, **sample_inputs(model)).items():
        flat = x.reshape(-1, x.shape[-1])
        assert row_error(served.layers[layer].programs[Variant(part)].run(flat), y.reshape(flat.shape)) < tolerance


def packed(served, expert=0):
    """The kernels' own memory for the base's matrices."""
    weights = served.layers["0"].neuron_weights(expert)
    return [getattr(matrix, "base", matrix).panels for matrix in (weights.up[0], weights.down)]


def are_shared(first, second, expert=0):
    return list(map(np.shares_memory, packed(first, expert), packed(second, expert))) == [True, True]


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_answers_as_peft_does_from_its_bases_file_and_memory(tmp_path, case):
    model_type, settings, options = CASES[case]
    model, (base, adapter) = adapted(tmp_path, model_type, settings, **options), exported(tmp_path)
    assert (adapter.weights[:1], adapter.experts, len(adapter.weights)) == (base.weights, base.experts, 2)
    plain, served = loaded(tmp_path / "out/base"), loaded(tmp_path / "out/adapter")
    assert all(are_shared(plain, served, expert) for expert in (0, len(base.experts)))
    assert_answers_as(served, model)
    assert_answers_as(loaded(tmp_path / "out/adapter", "onnxruntime"), model)
    if adapter.onnx:
        x, y = (each.reshape(-1, base.d_in) for each in observe(model, **sample_inputs(model))["0", "block"])
        session = onnxruntime.InferenceSession(tmp_path / "out/adapter" / adapter.onnx)
        assert row_error(session.run(None, {"x": x})[0], y) < 1e-5


@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_at_a_lower_precision_the_base_is_rounded_as_it_is_alone(tmp_path, precision):
    model = adapted(tmp_path, settings=ONE_LAYER, modules_to_save=["post_attention_layernorm"])
    base, adapter = exported(tmp_path, precision)
    assert (adapter.weights[0], adapter.storage) == (base.weights[0], precision)
    assert_answers_as(loaded(tmp_path / "out/adapter"), model, TOLERANCES[precision])


def test_a_quantised_base_keeps_its_codes(tmp_path):
    torch.manual_seed(0)
    model = QUANTISED["W4A16_ASYM"][1](tmp_path / "base")
    model.name_or_path = str(tmp_path / "base")
    model, (base, adapter) = adapt(model, tmp_path, use_dora=True), exported(tmp_path)
    assert (adapter.weights[0], adapter.storage) == (base.weights[0], "int4")
    assert_answers_as(loaded(tmp_path / "out/adapter"), model)


def test_a_matrix_that_the_adapter_replaces_is_not_taken_for_the_bases(tmp_path):
    model = adapted(tmp_path, settings=ONE_LAYER, target_modules=["up_proj"], modules_to_save=["down_proj"])
    exported(tmp_path)
    plain, served = loaded(tmp_path / "out/base"), loaded(tmp_path / "out/adapter")
    assert not are_shared(plain, served)
    assert_answers_as(served, model)


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
def test_a_neurons_weights_are_the_adapted_ones(tmp_path, engine):
    model = adapted(tmp_path, settings=ONE_LAYER | {"mlp_bias": True}, use_dora=True, bias="lora_only")
    exported(tmp_path)
    served, mlp = loaded(tmp_path / "out/adapter", engine), model.model.layers[0].mlp
    neuron = served.inspector.neuron(served.layers["0"], 5)
    with torch.no_grad():
        for prefix, linear in (("", mlp.up_proj), ("gate_", mlp.gate_proj)):
            bias = linear(torch.zeros(1, linear.in_features))[0, 5]
            assert row_error(neuron[f"{prefix}reads"], linear(torch.eye(linear.in_features))[:, 5] - bias) < 1e-5
            assert neuron[f"{prefix}bias"] == pytest.approx(float(bias), rel=1e-5)
        units = torch.eye(mlp.down_proj.in_features)
        assert row_error(neuron["writes"], mlp.down_proj(units)[5] - mlp.down_proj(0 * units)[5]) < 1e-5


def test_promoted_tokens_are_the_adapted_ones_from_a_shared_output_matrix(tmp_path):
    model = adapted(tmp_path, settings=ONE_LAYER)
    words = tokenizers.models.WordLevel({str(number): number for number in range(model.config.vocab_size)}, "0")
    tokenizers.Tokenizer(words).save(str(tmp_path / "base/tokenizer.json"))
    exported(tmp_path, vocab=True)
    plain, served, down = (
        loaded(tmp_path / "out/base"),
        loaded(tmp_path / "out/adapter"),
        model.model.layers[0].mlp.down_proj,
    )
    best = model.lm_head(down(torch.eye(down.in_features))[5] * model.model.norm.weight).detach().topk(10)
    found = served.inspector.neuron(served.layers["0"], 5)["tokens"]
    assert [token["id"] for token in found] == best.indices.tolist()
    assert row_error([token["score"] for token in found], best.values) < 1e-5
    assert served.inspector._vocabulary._matrix is plain.inspector._vocabulary._matrix


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
def test_its_gradient_is_autograds_through_peft(tmp_path, engine):
    model, (base, _) = adapted(tmp_path, settings=ONE_LAYER, use_dora=True), exported(tmp_path)
    models = [loaded(tmp_path / "out" / name, engine) for name in ("base", "adapter")]
    x, grad_y = rows(5, base.d_in), rows(5, base.d_out, seed=1)
    found = models[1].layers["0"].program(Variant("mlp", gives="gradient")).run(np.concatenate([x, grad_y], axis=1))
    assert row_error(found, by_autograd(model.model.layers[0].mlp, x, grad_y, "f4")) < 1e-5


def test_a_routed_expert_is_merged_and_the_others_keep_their_files(tmp_path):
    """PEFT reaches no single expert of a stack, so the adapter is written here, and merged by hand for the judge."""
    model = randomised(transformers.AutoModelForCausalLM.from_config(small_config("qwen2_moe", **ONE_LAYER)))
    model.save_pretrained(tmp_path / "base")
    weights, name = load_file(tmp_path / "base/model.safetensors"), "model.layers.0.mlp.experts.1.up_proj"
    outputs, inputs = weights[f"{name}.weight"].shape
    first, second = torch.tensor(rows(2, inputs)), torch.tensor(rows(outputs, 2))
    peft.LoraConfig(r=2, target_modules=["up_proj"], base_model_name_or_path=str(tmp_path / "base")).save_pretrained(
        tmp_path / "adapter"
    )
    factors = {f"base_model.model.{name}.lora_{key}.weight": each for key, each in (("A", first), ("B", second))}
    save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    merged = shutil.copytree(tmp_path / "base", tmp_path / "merged")
    save_file(
        weights | {f"{name}.weight": weights[f"{name}.weight"] + 4 * second @ first}, merged / "model.safetensors"
    )
    base, adapter = exported(tmp_path)
    assert [n for n, file in enumerate(adapter.experts) if file != base.experts[n]] == [1]
    models = [loaded(tmp_path / "out" / each) for each in ("base", "adapter")]
    assert_answers_as(models[1], transformers.AutoModelForCausalLM.from_pretrained(merged))


def test_a_shared_matrix_goes_with_its_last_model_and_hides_no_damage(tmp_path):
    model, (base, _) = adapted(tmp_path, "llama4_text", MIXTURE), exported(tmp_path)
    plain, served = loaded(tmp_path / "out/base"), loaded(tmp_path / "out/adapter")
    (tmp_path / "out/base" / base.experts[-1]).write_bytes(b"damaged")
    with pytest.raises(LoadError, match="damaged"):
        loaded(tmp_path / "out/base")
    held = weakref.ref(packed(plain)[0].base)
    del plain
    assert_answers_as(served, model)
    assert held() is not None
    del served
    assert held() is None


@pytest.mark.parametrize("harm", [None, "damaged", "opened"])
def test_the_cache_has_the_bases_file_once_unless_it_has_changed(tmp_path, monkeypatch, harm):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = adapted(tmp_path, settings=ONE_LAYER)
    base = sources._export("checkpoint", str(tmp_path / "base"), "", "fp32")
    file = base / read_manifest(base).layers[0].weights[0]
    if harm == "damaged":
        file.write_bytes(bytes(file.stat().st_size))
    elif harm == "opened":
        file.chmod(0o644)
    adapter = sources._export("checkpoint", str(tmp_path / "adapter"), "", "fp32")
    assert file.samefile(adapter / file.name) == (harm is None)
    assert {path.name for path in adapter.iterdir()} == {"manifest.json", *read_manifest(adapter).files()}
    shutil.rmtree(base)
    assert_answers_as(loaded(shutil.copytree(adapter, tmp_path / "copy", symlinks=True)), model)
