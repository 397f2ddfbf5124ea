"""Files that llama.cpp's own tools made.

LLAMA_CPP names its source folder. llama-quantize must be on PATH, and its converter needs `pip install sentencepiece`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from ffnserve import Client, load_offloaded
from ffnserve.offloading.gguf.config import READ_AS
from ffnserve_export.sources import open_source
from ffnserve_models.readers.choice import reader_for
from ffnserve_models.readers.families.table import FAMILIES
from ffnserve_models.readers.gguf.files import open_files
from tests.judges import (
    SPREAD_MIXTURES,
    BlocksClient,
    assert_matches,
    observe,
    sample_inputs,
    small_config,
    small_model,
)
from tests.mixtures import clear_of_ties
from tests.models.gguf.samples import with_dequantised_weights
from tests.support import GRANITE, SMOL, TEXT, hosted, randomised, row_error

SOURCE = os.environ.get("LLAMA_CPP")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP is not set")]

_GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 4}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 3.0}
_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 8}
# GGUF has no place for some settings, so these take the values that all published models have.
PUBLISHED = {
    "mixtral": {"hidden_act": "silu"},
    "qwen2_moe": {"norm_topk_prob": False, "mlp_only_layers": []},
    "qwen3_moe": {"decoder_sparse_step": 1},
    "qwen3_vl_moe_text": {"decoder_sparse_step": 1},
    "olmoe": {"norm_topk_prob": False},
    "qwen3_next": {"norm_topk_prob": True},
    "deepseek_v2": {"mlp_bias": False},
    "gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "sliding_window": 4},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6},
    "gemma4_text": _GEMMA4,
    "qwen3": {"head_dim": 12},
    "lfm2": {"full_attn_idxs": [1]},
}
# The converter reads keys that published configs have, and that transformers does not write.
FOR_THE_CONVERTER = {
    "gpt2": {"n_ctx": 1024},
    "falcon": {"num_kv_heads": 1},
    "t5": {"decoder_start_token_id": 1},
    "minimax_m2": {"rotary_dim": 8},
    **{name: {"full_attention_interval": 2} for name in ("qwen3_5_text", "qwen3_5_moe_text")},
}
CASES = [
    *((name, {}) for name, family in FAMILIES.items() if family.gguf),
    *SPREAD_MIXTURES,
    ("t5", {"feed_forward_proj": "gated-gelu"}),
    ("stablelm", {"use_parallel_residual": True}),
    ("glm4_moe_lite", {}),
    ("llama", {"mlp_bias": True, "attention_bias": True, "num_key_value_heads": 1}),
    ("llama", {"rope_parameters": _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    ("qwen2", {"rope_parameters": _YARN, "max_position_embeddings": 32}),
    ("phi3", {"sliding_window": 4, "partial_rotary_factor": 0.5}),
    (
        "phi3",
        {
            "original_max_position_embeddings": 8,
            "max_position_embeddings": 32,
            "rope_parameters": {
                "rope_type": "longrope",
                "long_factor": [1.0, 2.0, 3.0, 4.0],
                "short_factor": [1.5] * 4,
            },
        },
    ),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 4,
            "num_hidden_layers": 12,
            "num_kv_shared_layers": 6,
            "use_double_wide_mlp": True,
        },
    ),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
]


def small_language_model(model_type, settings):
    config = small_config(model_type, **PUBLISHED.get(model_type, {}) | settings)
    if model_type == "qwen3_vl_moe_text":
        return small_model("qwen3_vl_moe", text_config=config.to_dict())
    auto = transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
    return randomised(auto.from_config(config))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    top = tmp_path_factory.mktemp("converted")
    for number, case in enumerate(CASES):
        model, folder = small_language_model(*case), top / str(number)
        if case[0] == "qwen3_vl_moe_text":  # Its experts are published with their inputs first.
            for name, weight in model.named_parameters():
                weight.data = weight.data.mT.contiguous() if ".experts." in name else weight.data
        model.save_pretrained(folder, save_original_format=case[0] != "qwen3_vl_moe_text")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | FOR_THE_CONVERTER.get(case[0], {})))
        vocabulary = {"model": {"vocab": dict.fromkeys(range(50))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    subprocess.run(
        [sys.executable, Path(__file__).with_name("convert_small.py"), SOURCE, *top.iterdir()],
        check=True,
        capture_output=True,
    )
    return top


@torch.no_grad()
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_architecture_is_the_model_that_was_converted(converted, case):
    folder, model = converted / str(CASES.index(case)), small_language_model(*case)
    assert not (error := folder / "error.txt").exists(), error.read_text()[-400:]
    checkpoint = reader_for(open_files(str(folder / "model.gguf")))
    assert_matches(checkpoint, model)
    if checkpoint.architecture in READ_AS and case not in SPREAD_MIXTURES:
        remote, inputs = (
            load_offloaded(folder / "model.gguf", BlocksClient(folder / "model.gguf"), "m"),
            sample_inputs(model),
        )
        assert row_error(remote(**inputs).logits.numpy(), model(**inputs).logits.numpy()) < 1e-5


@torch.no_grad()
@pytest.mark.timeout(1200)
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not on PATH")
@pytest.mark.parametrize("source", [SMOL, GRANITE])
def test_a_real_q4_k_m_model_in_split_files_is_served_and_offloaded_exactly(tmp_path, source):
    judge = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer, whole = transformers.AutoTokenizer.from_pretrained(source), tmp_path / "whole.gguf"
    folder = Path(hf_hub_download(source, "config.json")).parent
    for command in (
        [
            sys.executable,
            Path(SOURCE, "convert_hf_to_gguf.py"),
            folder,
            "--outtype",
            "bf16",
            "--outfile",
            tmp_path / "bf16.gguf",
        ],
        ["llama-quantize", tmp_path / "bf16.gguf", whole, "Q4_K_M"],
        ["llama-gguf-split", "--split-max-tensors", "100", whole, tmp_path / "model"],
    ):
        subprocess.run(command, check=True, capture_output=True)
    judge, first = with_dequantised_weights(judge, whole), min(tmp_path.glob("model-*.gguf"))
    manifest = open_source(str(first)).export(tmp_path / "m", None, "fp32")
    checkpoint, text = reader_for(open_files(str(first))), f"{TEXT}  In 1891,  12 of them."
    stored = sum(
        checkpoint.tensors.infos[name].size for layer in checkpoint.layers for name in checkpoint.mlp_tensors(layer)
    )
    weights = [name for layer in manifest.layers for name in (*layer.weights, *layer.experts)]
    assert sum((tmp_path / "m" / name).stat().st_size for name in weights) < 1.05 * stored
    with hosted(tmp_path / "m") as server:
        errors = []
        for (layer, part), (x, y) in observe(judge, **tokenizer(text, return_tensors="pt")).items():
            block = checkpoint.read(layer)
            kept = clear_of_ties(block if part == "block" else block.mlp, x)
            assert kept.mean() > 0.9
            errors.append(row_error(server.transform("m", x, layer, f"part={part}")[kept], y[kept]))
        print(f"largest error: {max(errors):.1e}")
        assert max(errors) < 1e-5
        remote = load_offloaded(first, Client(server.url), "m")
        assert type(remote) is type(judge)
        assert remote.tokenizer(text).input_ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
        inputs = remote.tokenizer("The history of basketball began", return_tensors="pt")
        ours, theirs = (
            each.generate(**inputs, do_sample=False, min_new_tokens=64, max_new_tokens=64) for each in (remote, judge)
        )
        assert ours.tolist() == theirs.tolist()
