import json
import os

import numpy as np
import pytest
import torch
import transformers

from ffnserve import Client, ModelChangedError, load_offloaded
from ffnserve_export.sources import open_source
from ffnserve_models.readers.choice import reader_for
from ffnserve_models.readers.digests import rounded_digests
from ffnserve_models.readers.gguf.files import open_files
from ffnserve_models.readers.gguf.tensors import GgufTensors
from tests.judges import BlocksClient, observe
from tests.models.gguf.samples import (
    DENSE,
    EXPERTS,
    MIXTURE,
    TOKENS,
    WIDTH,
    model_tensors,
    random_tensor,
    values,
    with_dequantised_weights,
    write,
)
from tests.support import hosted, row_error

SIZES = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": len(TOKENS), "rms_norm_eps": 0.01, "tie_word_embeddings": True}
GRANITE = {"residual_scale": 0.5, "attention.scale": 0.1, "embedding_scale": 3.0, "logit_scale": 2.0}
MULTIPLIERS = {
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
}


@torch.no_grad()
@pytest.mark.parametrize(
    ("architecture", "ffn", "settings", "config"),
    [("llama", DENSE, {}, {}), ("granitemoe", EXPERTS, MIXTURE | GRANITE, MULTIPLIERS | {"num_local_experts": 3})],
    ids=["llama", "granitemoe"],
)
def test_split_files_are_served_and_offloaded_as_the_judge_computes(
    tmp_path, monkeypatch, architecture, ffn, settings, config
):
    tensors, ids = model_tensors(ffn), torch.tensor([[0, 3, 1, 6, 2]])
    judge = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **SIZES, **config)
    )
    with_dequantised_weights(judge.eval(), write(tmp_path / "whole.gguf", tensors, architecture, settings))
    first = write(tmp_path / "split.gguf", tensors, architecture, settings, split_max_tensors=8)
    manifest = open_source(str(first)).export(tmp_path / "m", None, "fp32")
    stored = sum(data.nbytes for name, (data, _) in tensors.items() if ".ffn_" in name)
    files = [name for layer in manifest.layers for name in (*layer.weights, *layer.experts)]
    assert sum((tmp_path / "m" / name).stat().st_size for name in files) < 1.05 * stored
    with hosted(tmp_path / "m") as server:
        for (layer, part), (x, y) in observe(judge, input_ids=ids).items():
            assert row_error(server.transform("m", x, layer, f"part={part}"), y) < 1e-5
        read, as_bytes = [], GgufTensors.as_bytes
        monkeypatch.setattr(GgufTensors, "as_bytes", lambda self, name: read.append(name) or as_bytes(self, name))
        remote = load_offloaded(first, Client(server.url), "m")
        assert {name.split(".")[2] for name in read if ".ffn_" in name} == {"ffn_norm"}
        assert type(remote) is type(judge)
        assert row_error(remote(ids).logits.numpy(), judge(ids).logits.numpy()) < 1e-5
        assert remote.tokenizer(" ab12").input_ids == [0, 1, 4, 5]
        with pytest.raises(ModelChangedError, match="files are not those"):
            load_offloaded(tmp_path / "whole.gguf", Client(server.url), "m")


@pytest.mark.parametrize(
    ("architecture", "ffn", "settings", "more", "layers", "message"),
    [
        ("olmoe", EXPERTS, MIXTURE, {}, None, "cannot load the attention of olmoe"),
        ("llama", DENSE, {"rope.scaling.yarn_log_multiplier": 0.1}, {}, None, "sets rope.scaling.yarn_log"),
        ("llama", DENSE, {}, {"blk.0.attn_q_norm.weight": random_tensor("F32", 64)}, None, "takes .* of their"),
        ("granitemoe", EXPERTS, MIXTURE, {}, [0], "finds no model.layers.1.* leave out `layers`"),
    ],
    ids=["architecture", "setting", "tensor", "experts"],
)
def test_what_transformers_would_not_load_whole_is_refused(
    tmp_path, architecture, ffn, settings, more, layers, message
):
    path = write(tmp_path / "m.gguf", model_tensors(ffn) | more, architecture, settings)
    with pytest.raises(ValueError, match=message):
        load_offloaded(path, BlocksClient(path), "m", layers)


def test_the_fingerprint_follows_the_contents_and_the_revision_the_file(tmp_path):
    tensors = model_tensors(dict.fromkeys(DENSE, "F16"))
    paths = [
        write(tmp_path / f"{name}.gguf", tensors, settings={"context_length": size})
        for name, size in zip("abc", (8, 8, 9), strict=True)
    ]
    a, b, c = (open_source(str(path)).export(tmp_path / path.stem, "0", "fp32", vocab=True) for path in paths)
    assert a.fingerprint == b.fingerprint != c.fingerprint
    before = open_source(str(paths[0])).revision()
    paths[1].unlink()
    assert open_source(str(paths[0])).revision() == before
    os.utime(paths[0], ns=(0, 0))
    assert open_source(str(paths[0])).revision() != before
    assert json.loads((tmp_path / "a" / a.vocabulary).read_text()) == [" a", "b", " ", "a", "1", "2", "12"]
    assert np.array_equal(np.load(tmp_path / "a" / a.layers[0].readout.gains)[0], tensors["output_norm.weight"][0])
    digests = rounded_digests(values(tensors[f"blk.0.{name}.weight"]) for name in DENSE)
    assert digests.items() < a.weight_digests["0"].items()
    with pytest.raises(ValueError, match="--adapter is only for"):
        open_source(str(paths[0]), adapter=str(tmp_path)).layers()


def test_gemma_4s_experts_keep_their_codes_under_their_scales(tmp_path):
    tensors = model_tensors(DENSE | EXPERTS | {"ffn_down_exps": "Q5_1"})
    sizes = dict.fromkeys(("post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2", "pre_ffw_norm_2"), WIDTH)
    sizes = {f"{name}.weight": size for name, size in (sizes | {"layer_output_scale": 1}).items()}
    sizes |= {"ffn_gate_inp.scale": WIDTH, "ffn_down_exps.scale": 3}
    tensors |= {f"blk.0.{name}": random_tensor("F32", size) for name, size in sizes.items()}
    source = open_source(str(path := write(tmp_path / "m.gguf", tensors, "gemma4", MIXTURE)))
    down = reader_for(open_files(str(path))).read("0").mlp.experts[2].down_proj.weight.data
    expected = values(tensors["blk.0.ffn_down_exps.weight"])[2] * values(tensors["blk.0.ffn_down_exps.scale"])[2]
    assert row_error(down.numpy(), expected.numpy()) < 1e-6
    assert source.export(tmp_path / "m", "0", "fp32").layers[0].storage == "int5"
    with pytest.raises(ValueError, match="--vocab needs neurons that share one way"):
        source.export(tmp_path / "other", "0", "fp32", vocab=True)
