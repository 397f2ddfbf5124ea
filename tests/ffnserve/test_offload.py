import copy
import gc
import re
import shutil
import weakref

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from ffnserve import Client, ModelChangedError, load_offloaded, offload
from ffnserve.offloading.capture import capture
from ffnserve.offloading.swapping import SUPPORTED
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models.readers.sources.files import Files
from tests.judges import SPREAD_MIXTURES, BlocksClient, observe, sample_inputs, small_config, small_model
from tests.quick import command_in_process
from tests.support import DISTILGPT2, GRANITE, MINILM, SMOL, TEXT, hosted, randomised, row_error

MLP = r"\.(mlp|block_sparse_moe)\."


def greedy(model, source, count=64):
    inputs = AutoTokenizer.from_pretrained(source)("The history of basketball began", return_tensors="pt")
    return model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("source", [DISTILGPT2, SMOL, GRANITE])
def test_four_clients_at_once_generate_the_same_64_tokens_as_locally(exported, pool, source):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    local, matrix = (
        greedy(model, source),
        weakref.ref(next(p for n, p in model.named_parameters() if re.search(MLP, n))),
    )
    with hosted(exported(source)) as server:
        offload(model, Client(server.url), "real")
        gc.collect()
        assert matrix() is None
        hollow = load_offloaded(source, Client(server.url), "real", dtype=torch.float32)
        assert type(hollow) is type(model)
        assert not any(re.search(MLP, name) for name in hollow.state_dict())
        assert list(pool.map(greedy, [model, hollow] * 2, [source] * 4)) == [local] * 4


@torch.no_grad()
def test_sentence_embeddings_are_the_same_and_a_bf16_model_is_close(exported):
    inputs = AutoTokenizer.from_pretrained(MINILM)([TEXT, "Short."], padding=True, return_tensors="pt")

    def embed(model):
        return (model(**inputs).last_hidden_state.float() * inputs.attention_mask[..., None]).sum(1).numpy()

    with hosted(exported(MINILM)) as server:
        for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 3e-2)):
            local = embed(model := AutoModel.from_pretrained(MINILM, dtype=dtype))
            assert offload(model, Client(server.url), "real", layers=[0, 2]).layers == ["0", "2"]
            assert len(offload(model, Client(server.url), "real").layers) == 6
            for remote in (model, load_offloaded(MINILM, Client(server.url), "real", "1-4", dtype=dtype)):
                assert row_error(embed(remote), local) < tolerance


@torch.no_grad()
@pytest.mark.parametrize("model_type", SUPPORTED)
def test_every_supported_family_is_swapped_in_the_right_place(tmp_path, model_type):
    (model := small_model(model_type)).save_pretrained(tmp_path)
    inputs, client, size = sample_inputs(model), BlocksClient(tmp_path), model.num_parameters()
    local = model(**inputs)[0].numpy()
    offload(copy.deepcopy(model).bfloat16(), client, "m")  # The live weights must have the checkpoint's digests.
    assert offload(model, client, "m").layers == client.checkpoint.layers
    for remote in (model, load_offloaded(tmp_path, client, "m")):
        assert remote.num_parameters() == model.num_parameters() < size
        assert row_error(remote(**inputs)[0].numpy(), local) < 1e-5


@pytest.mark.parametrize(("model_type", "settings"), SPREAD_MIXTURES, ids=str)
def test_a_mixture_that_is_spread_over_its_layer_is_refused(model_type, settings):
    with pytest.raises(ValueError, match="spreads it over several modules"):
        offload(small_model(model_type, **settings), None, "m")


@torch.no_grad()
def test_a_mixture_moves_whole_and_says_that_it_has_no_router_logits(tmp_path):
    model = randomised(AutoModelForCausalLM.from_config(small_config("gpt_oss")))
    model.save_pretrained(tmp_path / "source")
    export_checkpoint(Files(str(tmp_path / "source")), tmp_path / "m")
    inputs, other = sample_inputs(model), copy.deepcopy(model)
    other.model.layers[1].mlp.experts.down_proj[5] *= 1.05
    local = model.generate(**inputs, do_sample=False, min_new_tokens=8, max_new_tokens=8).tolist()
    with hosted(tmp_path / "m") as server:
        client = Client(server.url)
        with pytest.raises(ModelChangedError, match=r"layer 1 .* probe row"):
            offload(other, client, "m")
        offload(copy.deepcopy(model).bfloat16(), client, "m")  # Its rounded routers choose otherwise for some rows.
        offload(model, client, "m")
        for remote in (model, load_offloaded(tmp_path / "source", client, "m")):
            assert not any(".mlp." in name for name in remote.state_dict())
            assert remote.generate(**inputs, do_sample=False, min_new_tokens=8, max_new_tokens=8).tolist() == local
            with pytest.raises(ValueError, match="no router logits"):
                remote(**inputs, output_router_logits=True)
            remote.config.output_router_logits = True
            with pytest.raises(ValueError, match="no router logits"):
                remote(**inputs)


def test_other_weights_and_a_change_midway_each_fail_clearly(tmp_path):
    model = randomised(transformers.GPT2Model(small_config("gpt2")))
    model.save_pretrained(tmp_path / "source")
    export_checkpoint(Files(str(tmp_path / "source")), tmp_path / "m")
    other = AutoModel.from_pretrained(tmp_path / "source")
    other.h[2].mlp.c_proj.weight.data *= 1.01
    other.save_pretrained(tmp_path / "other")
    with hosted(tmp_path / "m") as server:
        client = Client(server.url)
        with pytest.raises(ModelChangedError, match=r"layer 2 .* probe row"):
            offload(other, client, "m")
        assert other.num_parameters() == model.num_parameters()
        with pytest.raises(ModelChangedError, match="files are not those"):
            load_offloaded(tmp_path / "other", client, "m")
        with pytest.raises(ValueError, match=r"cannot offload a mamba model.*llama"):
            offload(
                transformers.MambaModel(transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)),
                client,
                "m",
            )
        offload(model, client, "m")
        shutil.rmtree(tmp_path / "m")
        export_checkpoint(Files(str(tmp_path / "other")), tmp_path / "m")
        server.service.repository.refresh()
        with pytest.raises(ModelChangedError, match="replaced"):
            model(**sample_inputs(model))


@pytest.mark.parametrize("source", [DISTILGPT2, MINILM])
def test_capture_gives_what_the_layer_receives(source):
    inputs = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt")
    seen = observe(AutoModel.from_pretrained(source), **inputs)
    for part in ("block", "mlp"):
        assert row_error(capture(source, TEXT, "3", part)[1], seen["3", part][0]) < 1e-5
    with pytest.raises(ValueError, match="the model takes 1 to"):
        capture(source, TEXT * 100, "3", "mlp")


def test_the_capture_command_prints_its_tokens(tmp_path):
    done = command_in_process("capture", DISTILGPT2, "Michael Jordan", "--layer", 2, "--out", tmp_path / "x.npy")
    assert done.stdout == "0\t'Michael'\n1\t' Jordan'\n"
    assert np.load(tmp_path / "x.npy").shape == (2, 768)
