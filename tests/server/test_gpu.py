"""Numbers on a real card: scripts/test --gpu"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ffnserve_export import export
from ffnserve_models import Block, FeedForward
from ffnserve_models.feed_forward import ACTIVATIONS, GATED
from tests.support import computed, hosted, randomised, row_error, rows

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
