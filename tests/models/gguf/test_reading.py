import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from ffnserve_models.readers.choice import reader_for
from ffnserve_models.readers.gguf.files import open_files
from ffnserve_models.readers.gguf.header import read_header
from ffnserve_models.readers.gguf.tensors import FLOATS, GgufTensors
from ffnserve_models.readers.gguf.unpacking import UNPACKERS
from ffnserve_models.readers.sources.files import CheckpointError
from tests.models.gguf.samples import DENSE, EXPERTS, MIXTURE, WIDTH, model_tensors, random_tensor, write

FLOAT_MODEL = model_tensors(dict.fromkeys(DENSE, "F16"))
FLOAT_MIXTURE = model_tensors(dict.fromkeys(EXPERTS, "F16"))
VECTOR = random_tensor("F32", WIDTH)


def read(path, layer="0"):
    return reader_for(open_files(str(path))).read(layer)


@pytest.mark.parametrize("kind", [*UNPACKERS, *FLOATS])
def test_every_type_has_the_values_of_gguf_dequantize_at_about_its_size(tmp_path, kind):
    data, number = tensor = random_tensor(kind, 2, 40, 768)
    matrix = GgufTensors(open_files(str(write(tmp_path / "m.gguf", {"w": tensor})))).matrix("w", 1)
    assert np.array_equal(matrix.numpy() if kind in FLOATS else matrix.values(), gguf.dequantize(data, number)[1])
    if kind in UNPACKERS:
        assert sum(each.nbytes for each in matrix.tensors("w").values()) <= 1.05 * data[1].nbytes


@pytest.mark.parametrize(
    ("architecture", "settings", "tensors", "message"),
    [
        (
            "llama",
            {},
            {"blk.1.ffn_up.weight": (np.zeros((WIDTH, 110), "u1"), gguf.GGMLQuantizationType.IQ3_S)},
            "IQ3_S.*Q4_K_M",
        ),
        ("llama", {}, {"blk.0.ffn_up.scale": VECTOR}, "has the tensor blk.0.ffn_up.scale"),
        ("llama", {}, {"blk.0.ffn_latent_up.weight": VECTOR}, "has the tensor blk.0.ffn_latent_up"),
        ("llama", {}, {"blk.0.post_ffw_norm.weight": VECTOR}, "has the tensor blk.0.post_ffw_norm"),
        ("qwen2", {}, {"blk.0.ffn_up.bias": VECTOR}, "has the tensor blk.0.ffn_up.bias"),
        ("llama", {}, {"blk.0.ffn_up.weight": random_tensor("F16", 2, 8, WIDTH)}, "not that of a matrix"),
        ("llama", {"swiglu_clamp_exp": 7.0}, {}, "sets llama.swiglu_clamp_exp"),
        ("llama", {"residual_scale": 0.5}, {}, "sets llama.residual_scale"),
        ("llama", {"block_count": 1 << 30}, {}, "should have 1073741824 layers"),
        ("llama", {"block_count": "two"}, {}, "needs one number.*llama.block_count"),
        ("llama", {"attention.layer_norm_rms_epsilon": None}, {}, "needs one number.*rms_epsilon"),
        ("llama", {"attention.layer_norm_rms_epsilon": [0.1, 0.2]}, {}, "needs one number.*rms_epsilon"),
        ("gemma3n", {}, {}, "architecture 'gemma3n'; supported are.*llama"),
        ("qwen3moe", MIXTURE | {"expert_gating_func": 2}, {}, "scoring is sigmoid; only softmax"),
        ("qwen3moe", MIXTURE | {"expert_weights_scale": 2.0}, {}, "scale is 2.0"),
        ("olmoe", MIXTURE | {"expert_weights_norm": True}, {}, "renormalise is True"),
        ("olmoe", MIXTURE | {"expert_count": 2}, {}, "has 3 experts, and its expert_count is 2"),
        ("olmoe", MIXTURE | {"expert_used_count": None}, {}, "top_k is 0"),
        ("deepseek2", MIXTURE | {"expert_count": 256}, {}, "no deepseek2.expert_group_count"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, architecture, settings, tensors, message):
    tensors = (FLOAT_MIXTURE if "expert_count" in settings else FLOAT_MODEL) | tensors
    with pytest.raises(CheckpointError, match=message):
        read(write(tmp_path / "m.gguf", tensors, architecture, settings))


def test_layers_that_predict_further_tokens_are_left_out(tmp_path):
    path = write(tmp_path / "m.gguf", FLOAT_MODEL, settings={"nextn_predict_layers": 1})
    assert reader_for(open_files(str(path))).layers == ["0"]


def start(tensors=0, keys=1, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(name):
    return struct.pack("<Q", len(name)) + name


def tensor_entry(name, axes, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, offset)


HOSTILE = {
    "not a GGUF file": b"version https",
    "version is 50331648": start(version=3 << 24),
    "claims .* tensors": start(tensors=1 << 60),
    "claims .* keys": start(keys=1 << 60),
    "bytes in a name": start() + struct.pack("<Q", 1 << 62),
    "header runs past": start() + text(b"a") + struct.pack("<IQ", 8, 1 << 29),
    "runs past the end": start() + text(b"a") + struct.pack("<IIQ", 9, 0, 1 << 29),
    "past 64 MiB": start() + text(b"a") + struct.pack("<IIQQ", 9, 8, 2, (1 << 64) - 1),
    "more strings": start() + text(b"a") + struct.pack("<IIQ", 9, 8, 1 << 26),
    "values of type 9": start() + text(b"a") + struct.pack("<IIQ", 9, 9, 1),
    "comes twice": start(keys=2) + (text(b"a") + bytes(5)) * 2,
    "power of two": start() + text(b"general.alignment") + struct.pack("<II", 4, 0),
    "axes in w": start(1, 0) + text(b"w") + struct.pack("<I", 1 << 31),
    "w ends at byte": start(1, 0) + tensor_entry(b"w", [1 << 32, 1 << 32]),
    "not whole blocks of Q4_K": start(1, 0) + tensor_entry(b"w", [32], kind=12),
    "overlaps": start(2, 0) + tensor_entry(b"v", [64]) + tensor_entry(b"w", [64], offset=32),
}


@pytest.mark.parametrize("message", HOSTILE)
def test_a_hostile_header_is_refused_in_little_memory(tmp_path, message):
    with (path := tmp_path / "m.gguf").open("wb") as file:
        file.write(HOSTILE[message])
        file.truncate(1 << 30)  # The file is sparse, and large enough to hold most of what it claims.
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_header_that_is_cut_or_changed_anywhere_is_read_or_refused(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": VECTOR})
    whole, end = path.read_bytes(), read_header(path).tensors["w"].start
    for place in range(end):
        path.write_bytes(whole[:place])
        with pytest.raises(CheckpointError):
            read_header(path)
        path.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        with pytest.raises(CheckpointError):  # At best, it is a model with no layers.
            read(path)


def test_any_part_names_a_split_model_and_all_must_be_there(tmp_path):
    write(tmp_path / "m.gguf", FLOAT_MODEL, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert open_files(str(second)).name == "m"
    assert np.array_equal(read(second).mlp.up_proj.weight.data, FLOAT_MODEL["blk.0.ffn_up.weight"][0])
    third.write_bytes(second.read_bytes())
    with pytest.raises(CheckpointError, match=r"split\.no 1"):
        read(first)
    third.unlink()
    with pytest.raises(CheckpointError, match=f"has no {third.name}"):
        read(first)
    with pytest.raises(CheckpointError, match=r"split\.count 3.*keep the names"):
        read(first.rename(tmp_path / "alone.gguf"))
