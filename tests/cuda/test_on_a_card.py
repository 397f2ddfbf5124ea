"""Numbers on a real card: scripts/test --gpu"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ffnserve import Client
from ffnserve_export import export
from ffnserve_ir.weight_formats import FORMATS, TOLERANCES
from ffnserve_models import Block, FeedForward, MixtureOfExperts, Routing
from ffnserve_models.blocks.feed_forward import ACTIVATIONS, GATED
from tests.cuda.test_server import check_mixed_load
from tests.mixtures import choices, clear_of_ties
from tests.support import NPY, computed, hosted, npy, randomised, row_error, rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATED])
def test_fp32_matches_float64_for_concurrent_requests_of_any_size(tmp_path, activation):
    norm = "rms" if activation in GATED else "layer"
    block = randomised(Block(FeedForward(512, 2048, activation), norm, "sandwich"))
    inputs = [rows(tokens, 512, seed=tokens) for tokens in (1, 2, 17, 300, 9000, 5, 1)]
    with hosted(export(block, tmp_path / "m"), device="cuda") as server, ThreadPoolExecutor() as pool:
        assert server.get("/v1/models/m").json()["device"] == "cuda:0"
        for part, module in (("block", block.double()), ("mlp", block.mlp)):
            outputs = pool.map(lambda x, part=part: server.transform("m", x, query=f"part={part}"), inputs)
            for x, y in zip(inputs, outputs, strict=True):
                assert row_error(y, computed(module, x.astype("float64"))) < 1e-5


@pytest.mark.parametrize("precision", FORMATS)
def test_every_precision_matches_pytorch(lowered, modules, precision):
    with hosted(lowered(precision), device="cuda") as server:
        for name in ("block", "amlp", "own"):
            x = rows(40, 9, 8)
            assert row_error(server.transform(name, x), computed(modules[name], x)) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", FORMATS)
def test_a_mixture_matches_pytorch_whichever_experts_are_idle(tmp_path, precision):
    rule = Routing("sigmoid", choice_bias=True, groups=4, top_groups=2, group_best=2)
    block = randomised(Block(MixtureOfExperts(128, 64, 16, 3, routing=rule, bias=True, d_shared=32), "rms"))
    with hosted(export(block, tmp_path / "m", precision=precision), device="cuda") as server:
        for tokens in (1, 3, 300, 9000):
            x = rows(tokens, 128, seed=tokens)
            x = x[clear_of_ties(block, x)]
            assert row_error(server.transform("m", x), computed(block, x)) < TOLERANCES[precision]
            assert np.array_equal(np.sort(Client(server.url).experts("m", x).indices), np.sort(choices(block, x)[0]))


def test_overlapping_batches_of_every_type_get_pytorchs_numbers(linear):
    folder, modules = linear
    with hosted(folder, device="cuda", max_batch_tokens=1024) as server:
        for _ in range(10):
            check_mixed_load(server, modules)


def test_an_overflow_that_a_norm_would_hide_is_refused(repository):
    with hosted(repository / "block", device="cuda") as server:
        x = rows(3, 8) * np.array([[1], [1e20], [1]], "float32")
        server.post("/v1/models/block/transform", npy(x), NPY).refused(422, "non_finite_result", "token 1 ")


def test_tf32_is_used_only_when_asked_for(tmp_path):
    mlp, x = FeedForward(512, 2048), rows(300, 512)
    with hosted(export(mlp, tmp_path / "m"), device="cuda", tf32=True) as server:
        assert 1e-5 < row_error(server.transform("m", x), computed(mlp, x)) < 1e-2
