"""The options `scale` and `add`, and the parts `up` and `down`, against hooks in PyTorch."""

import numpy as np
import pytest

from ffnserve import Client, InvalidRequestError, LocalClient
from ffnserve_ir.weight_formats import FORMATS, TOLERANCES
from tests.support import RAW, ROOT, computed, hosted, queued, row_error, rows, until

X = rows(40, 8)
CHANGES = {"edit": {1: 3.0, 2: -1.0}, "scale": {2: 2.0, 3: -4.0, 31: 0.0}, "add": {2: 0.5, 3: 1.5, 0: 7.0}}


def changed(hidden, edit=None, scale=None, add=None):
    hidden = hidden * 1
    for index, value in (edit or {}).items():
        hidden[..., index] = value
    for index, factor in (scale or {}).items():
        hidden[..., index] *= factor
    for index, offset in (add or {}).items():
        hidden[..., index] += offset
    return hidden


def changing(block, **changes):
    return block.mlp.down_proj.register_forward_pre_hook(lambda _, given: changed(given[0], **changes))


@pytest.fixture(scope="module", params=["auto", "onnxruntime"])
def client(request, repository):
    mixture = ROOT / "tests/export/format_2/mixture"
    with hosted(repository, mixture, engine=request.param, max_batch_tokens=16) as server, Client(server.url) as client:
        yield client


@pytest.mark.parametrize("names", [["scale"], ["add"], ["edit", "scale", "add"]])
def test_neurons_are_set_then_scaled_then_added_to(client, modules, names):
    block, changes = modules["block"], {name: CHANGES[name] for name in names}
    with changing(block, **changes):
        assert row_error(client.transform("block", X, **changes), computed(block, X)) < 1e-5
    hidden = changed(computed(block.mlp._up, X), **changes)
    assert row_error(client.transform("block", X, part="up", **changes), hidden) < 1e-5
    assert row_error(client.neurons("block", X, part="mlp", neurons=range(32), **changes).values, hidden) < 1e-5


def test_batch_mates_keep_their_own_changes(busy, pool, modules):
    client, block = Client(busy.url), modules["block"]
    options = [
        {"scale": {3: 2.0}},
        {"edit": {3: 1.0}},
        CHANGES,
        {"scale": {4: 1e38, 5: 1e38}, "add": {4: 3e38, 5: 3e38}},
    ]
    calls = [pool.submit(client.transform, "block", X, **changes) for changes in options]
    until(lambda: queued(busy) == 5)
    busy.hold.release()
    assert calls.pop().exception().code == "non_finite_result"
    for changes, call in zip(options, calls, strict=False):
        with changing(block, **changes):
            assert row_error(call.result(), computed(block, X)) < 1e-5


def test_in_a_mixture_only_a_chosen_experts_neurons_change(client):
    layer = client.describe("mixture")["layers"][0]
    x, every, d_ff = rows(40, layer["d_in"]), range(layer["d_hidden"]), layer["d_ff"]
    plain = client.neurons("mixture", x, neurons=every).values
    chose = (client.experts("mixture", x).indices == 1).any(axis=1)
    assert 0 < chose.sum() < len(x)
    changes = {"scale": {d_ff: 3.0}, "add": {d_ff + 1: 2.0}}
    expected = np.where(chose[:, None], changed(plain, **changes), plain)
    assert row_error(client.neurons("mixture", x, neurons=every, **changes).values, expected) < 1e-5


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
@pytest.mark.parametrize("precision", FORMATS)
def test_the_halves_make_up_the_mlp_and_down_takes_any_rows(lowered, modules, engine, precision):
    mlp, tolerance = modules["block"].mlp, TOLERANCES[precision]
    with LocalClient(lowered(precision) / "block", device="cpu", engine=engine) as client:
        hidden, patch = client.transform("block", X, part="up"), rows(9, 32)
        assert hidden.shape == (40, 32) and row_error(hidden, computed(mlp._up, X)) < 2 * tolerance
        whole = client.transform("block", X, part="mlp")
        assert row_error(client.transform("block", hidden, part="down"), whole) < 1e-5
        assert row_error(client.transform("block", patch, part="down"), computed(mlp._down, patch)) < 2 * tolerance


def test_what_has_no_halves_says_so(client):
    assert client.describe("block")["layers"][0]["parts"] == ["block", "mlp"]
    width = client.describe("mixture")["layers"][0]["d_in"]
    for call, code in (
        (lambda: client.transform("mixture", rows(1, width), part="up"), "unknown_part"),
        (lambda: client.transform("own", X, part="down"), "no_hidden_layer"),
        (lambda: client.transform("block", X, part="down"), "wrong_width"),
        (lambda: client.transform("block", rows(1, 32), part="down", add={0: 1}), "bad_option"),
        (lambda: client.neurons("block", X, part="up"), "bad_option"),
        (lambda: client.transform("block", X, scale={32: 1}), "bad_option"),
    ):
        with pytest.raises(InvalidRequestError) as caught:
            call()
        assert caught.value.code == code


def test_the_options_are_query_parameters(server, modules):
    with changing(modules["block"], scale={3: 2}, add={17: 1.5}):
        assert (
            row_error(server.transform("block", X, query="scale=3:2&add=17:1.5"), computed(modules["block"], X)) < 1e-5
        )
    server.post("/v1/models/block/transform?add=3", X.tobytes(), RAW).refused(422, "bad_option", '"add"', "3:0")
