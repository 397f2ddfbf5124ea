"""Sequence models of any length: masks, pooling, and what is refused."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from ffnserve import LocalClient
from ffnserve_export import export
from ffnserve_export.sources import open_source
from ffnserve_models import GMLP
from tests.classifiers import LONGEST, WIDTH, AlwaysPadded, ConvBlock, OnOurGmlp, masked_mean
from tests.support import Function, computed, randomised, row_error, rows


def check(folder, alone, engine, shortest=1, pooled=True):
    """Requests of mixed lengths, all at once, on each engine."""
    sequences = [rows(length, WIDTH, seed=length) for length in range(shortest, LONGEST + 1)]
    expected = [computed(alone, x) for x in sequences]
    for choice in ("auto", "onnxruntime") if engine == "kernels" else ("auto",):
        with LocalClient(folder, device="cpu", threads=2, engine=choice) as client, ThreadPoolExecutor(4) as pool:
            info = client.describe(folder.name)
            assert (info["pooled"], info["min_length"], info["max_length"]) == (pooled, shortest, LONGEST)
            assert info["engine"] == (engine if choice == "auto" else choice)
            for answers in pool.map(lambda _: client.transform(folder.name, sequences), range(4)):
                assert max(map(row_error, answers, expected)) < 1e-5


def padded_inside(block, x):
    tokens = x.shape[1]
    return block(x, lambda conv, v: conv(functional.pad(v, (0, 0, 0, LONGEST - tokens)))[:, :tokens])


@pytest.mark.parametrize("name", ["topic", "scratch"])
def test_a_classifier_runs_on_the_kernels_as_it_was_written(classifiers, name):
    check(classifiers[0] / name, classifiers[1][name].alone, "kernels")


@pytest.mark.parametrize(
    "make", [lambda: OnOurGmlp(depth=1, attention_dim=4, causal=True, toeplitz=True), AlwaysPadded]
)
def test_so_does_one_with_attention_or_one_that_is_always_padded(make, tmp_path):
    module = randomised(make())
    check(export(module, tmp_path / "m", d_in=WIDTH, max_len=LONGEST), module.alone, "kernels")


def test_a_row_for_each_token_with_no_mask(tmp_path):
    module = randomised(nn.Sequential(nn.Linear(WIDTH, 8), GMLP(8, 8, 20), Function(padded_inside, ConvBlock())))
    folder = export(module, tmp_path / "m", d_in=WIDTH, max_len=LONGEST)
    check(folder, lambda x: module(x[None])[0], "kernels", pooled=False)


def test_a_module_that_padding_would_reach_is_served_from_its_shortest_length(classifiers):
    check(classifiers[0] / "conv", classifiers[1]["conv"].alone, "onnxruntime", shortest=3)


class Leaky(OnOurGmlp):
    """It masks only its mean, and counts positions from the end, so that no corner of a table gives them."""

    def forward(self, x, mask):
        x = self.embed(x) + torch.arange(x.shape[1]).flip(0)[:, None] / 4
        return self.head(masked_mean(self.gmlp(x), mask))


def test_what_depends_on_the_length_in_another_way_is_not_lifted(tmp_path):
    module = randomised(Leaky(depth=1))
    check(export(module, tmp_path / "m", d_in=WIDTH, max_len=LONGEST), module.alone, "onnxruntime")


@pytest.mark.filterwarnings("ignore")
def test_files_with_a_mask_and_a_dynamic_length(tmp_path):
    module, tokens = randomised(OnOurGmlp(depth=1)), Dim("tokens", max=LONGEST - 1)
    example = torch.zeros(2, 5, WIDTH), torch.ones(2, 5, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "tokens"} for name in ("x", "mask")}
    torch.onnx.export(module, example, tmp_path / "m.onnx", dynamo=False, input_names=[*axes], dynamic_axes=axes)
    with pytest.raises(ValueError, match=r"takes a mask.*--max-len"):
        open_source(str(tmp_path / "m.onnx")).export(tmp_path / "onnx", None, "fp32")
    open_source(str(tmp_path / "m.onnx"), max_len=LONGEST).export(tmp_path / "onnx", None, "fp32")
    check(tmp_path / "onnx", module.alone, "kernels")

    module, tokens = randomised(OnOurGmlp(depth=1, seq_len=LONGEST + 1)), Dim("tokens", max=LONGEST)
    program = torch.export.export(module, example, dynamic_shapes=[{0: Dim("batch"), 1: tokens}] * 2)
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(ValueError, match="saved for 1 to 12 tokens, and not for 13"):
        open_source(str(tmp_path / "m.pt2"), max_len=LONGEST + 1).export(tmp_path / "pt2", None, "fp32")
    open_source(str(tmp_path / "m.pt2")).export(tmp_path / "pt2", None, "fp32")
    check(tmp_path / "pt2", module.alone, "kernels")


class TwoInputs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, other):
        return self.function(x, other)


class Masked(TwoInputs):
    def forward(self, x, mask):
        return self.function(x, mask)


def joined(x, other):
    return torch.cat([x, other], dim=-1)


def fixed(function):
    return Function(function, nn.Conv1d(LONGEST, LONGEST, 1))


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Masked(masked_mean), {}, "takes mask; pass max_len"),
        (TwoInputs(joined), {}, "its input and other.*join them"),
        (TwoInputs(joined), {"max_len": 9}, "its input and other.*join them"),
        (Masked(lambda x, mask: x.mean(1) + mask.sum(1, keepdim=True)), {"max_len": 9}, "does not show whether true"),
        (Masked(lambda x, mask: masked_mean(torch.ones(9, 9) @ x, mask)), {"max_len": 9}, "what the padding holds"),
        (fixed(lambda conv, x: conv(x)), {"max_len": LONGEST}, "no fewer; pass seq_len=12"),
        (fixed(lambda conv, x: conv(x)), {"max_len": 13}, r"fails on input of shape \[1, 13, 6\]"),
        (Function(lambda _, x: x.flatten(1)), {"max_len": 9}, "one row for each token, or one of a fixed width"),
        (Function(lambda _, x: x.mean(1) - x.mean((0, 1))), {"max_len": 9}, "mixes the sequences of a batch"),
        (Function(lambda _, x: x.mean(1) * (2 if x.shape[1] == 4 else 1)), {"max_len": 9}, "at some number of tokens"),
        (Function(lambda _, x: x.mean(1) * (2 if x.shape[1] == 1 else 1)), {"max_len": 9}, "differs from PyTorch"),
        (Function(lambda _, x: x.mean(1)), {}, "pass max_len or seq_len"),
        (Function(lambda _, x: x.mean(1)), {"max_len": 9, "seq_len": 9}, "not both"),
        (Function(lambda _, x: x.mean(1)), {"max_len": 0}, "max_len is 0"),
    ],
)
def test_refusals_say_what_to_do(module, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(module, tmp_path / "m", d_in=WIDTH, **options)


def test_a_fixed_length_may_pool(tmp_path):
    module = randomised(Function(lambda conv, x: conv(x).mean(1, keepdim=True), nn.Conv1d(LONGEST, LONGEST, 1)))
    folder = export(module, tmp_path / "m", d_in=WIDTH, seq_len=LONGEST)
    check(folder, lambda x: module(x[None])[0, 0], "kernels", shortest=LONGEST)


def test_an_overflow_that_a_maximum_would_hide_is_refused(tmp_path):
    module = Function(lambda _, x: (x * -1e10).amax(1))
    x = np.abs(rows(3, WIDTH))
    x[1] = 1e30
    export(module, tmp_path / "m", d_in=WIDTH, max_len=4)
    for engine in ("auto", "onnxruntime"):
        with (
            LocalClient(tmp_path, engine=engine) as client,
            pytest.raises(ValueError, match="sequence 1 is not fin"),
        ):
            client.transform("m", [x[:1], x])
