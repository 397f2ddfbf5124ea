"""What must hold on every transport: the answers, errors, limits, key, batching, metrics and draining."""

import gc
import math
import tracemalloc
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from time import monotonic

import numpy as np
import pytest
import torch

from ffnserve import FfnserveError
from tests.support import Hold, by_autograd, computed, queued, row_error, rows, until
from tests.transports.ways import REMOTE, WAYS, WIRED, opened

every_way = pytest.mark.parametrize("name", WAYS)
every_wire = pytest.mark.parametrize("name", WIRED)
MIB = 1 << 20
TICKET, TRANSPORTS = "ffnserve_server.core.ticket", "ffnserve_server.transports"


@pytest.fixture(scope="module", params=WAYS)
def way(request, repository):
    with opened(request.param, repository, max_batch_tokens=64) as way:
        yield way


@pytest.fixture
def paused(name, repository, monkeypatch, pool, request):
    """Its engine is inside a first request, `first`, and runs on only when the test lets it."""
    with opened(name, repository / "block", **getattr(request, "param", {})) as way:
        way.hold = Hold(monkeypatch)
        way.first = pool.submit(way.send, "block", rows(1, 8))
        until(lambda: way.hold.batches)
        yield way
        way.hold.release()
        way.first.exception()


def refusal(call, *arguments, **named):
    with pytest.raises(FfnserveError) as caught:
        call.result() if isinstance(call, Future) else call(*arguments, **named)
    return caught.value


@pytest.mark.parametrize("tokens", [1, 7, 3000])
@pytest.mark.parametrize("model", ["block", "narrow", "own"])
def test_the_answer_is_pytorchs(way, modules, model, tokens):
    x = rows(tokens, 8, seed=tokens)
    assert row_error(way.send(model, x), computed(modules[model], x)) < 1e-5


def test_sequences_stay_apart(way, modules):
    x, lengths = rows(19, 8), [12, 2, 5]
    expected = [computed(modules["amlp"], sequence[None])[0] for sequence in np.split(x, np.cumsum(lengths)[:-1])]
    assert row_error(way.send("amlp", x, lengths=lengths), np.concatenate(expected)) < 1e-5


def test_a_layer_a_part_and_an_edit_are_obeyed(way, modules):
    x, mlp = rows(5, 8), modules["block"].mlp
    assert row_error(way.send("block", x, layer="0", part="mlp"), computed(mlp, x)) < 1e-5
    with mlp.down_proj.register_forward_pre_hook(lambda _, given: given[0].index_fill(-1, torch.tensor([3]), 4.5)):
        assert row_error(way.send("block", x, part="mlp", edit=((3, 4.5),)), computed(mlp, x)) < 1e-5


def test_a_gradient_is_autograds(way, modules):
    x, grad_y = rows(70, 8), rows(70, 8, seed=1)
    grad_x = way.send("block", np.concatenate([x, grad_y], axis=1), gradient=True)
    assert row_error(grad_x, by_autograd(modules["block"], x, grad_y, "f4")) < 1e-5


def test_float16_comes_back_as_float16_or_is_refused(way):
    x = rows(5, 8).astype("float16")
    y = way.send("block", x)
    assert y.dtype == x.dtype and (y == way.send("block", x.astype("float32")).astype("float16")).all()
    assert refusal(way.send, "block", x, edit=((3, 1e9),)).code == "non_finite_result"


@pytest.mark.parametrize(
    ("model", "options", "code", "phrase"),
    [
        ("absent", {}, "unknown_model", "the models are"),
        ("block", {"layer": "4"}, "unknown_layer", 'no layer "4"'),
        ("block", {"fingerprint": "old"}, "wrong_fingerprint", "has been replaced"),
        ("block", {"part": "middle"}, "bad_option", '"part"'),
        ("block", {"edit": ((32, 0.0),)}, "bad_option", "no neuron 32"),
        ("block", {"edit": ((3, np.nan),)}, "bad_option", '"edit"'),
        ("own", {"edit": ((0, 0.0),)}, "no_hidden_layer", "no single hidden layer"),
        ("amlp", {"lengths": [13]}, "wrong_length", "at most 12"),
        ("amlp", {"lengths": [3, 4]}, "wrong_length", "add up to 7"),
    ],
)
def test_a_mistake_has_the_same_code_and_words_and_is_counted(way, model, options, code, phrase):
    before = way.count(code)
    error = refusal(way.send, model, rows(13, 8), **options)
    assert error.code == code and phrase in str(error)
    assert (way.count(code), way.held()) == (before + 1, 0)
    assert way.send("block", rows(1, 8)).shape == (1, 8)


def test_a_value_that_is_not_finite_is_named(way):
    x = rows(9, 8)
    x[6, 2] = np.inf
    error = refusal(way.send, "block", x)
    assert error.code == "non_finite_input" and "token 6 has inf at index 2" in str(error)


@every_way
def test_requests_tokens_and_latency_are_counted_and_observed(name, repository):
    with opened(name, repository / "block") as way:
        records, metrics = [], way.service.metrics
        way.service.observers.append(records.append)
        for tokens in (3, 40):
            way.send("block", rows(tokens, 8))
        until(lambda: metrics.tokens["block"] == 43)
        assert metrics.requests["block", "ok"] == 2 and way.held() == 0
        assert ("request_seconds", "_count", {"model": "block"}, 2) in list(metrics.samples())
        seen = [(each.transport, each.model, each.tokens, each.outcome) for each in records if each.is_inference]
        transport = {"socket": "unix", "shared memory": "unix", "grpc stream": "grpc"}.get(name, name)
        # A LocalClient has neither an access log nor traces.
        assert seen == ([] if name == "local" else [(transport, "block", 3, "ok"), (transport, "block", 40, "ok")])
        assert bool(way.service.ledger.shared) == (name == "shared memory")


@pytest.mark.parametrize("name", REMOTE)
def test_the_key_is_asked_for(name, repository):
    for key in (None, "wrong"):
        with opened(name, repository / "block", key, api_key="right") as way:
            assert refusal(way.send, "block", rows(2, 8)).code == "unauthorized"
            assert way.count("unauthorized") == 1 and way.service.ledger.held == 0
    with opened(name, repository / "block", "right", api_key="right") as way:
        assert way.send("block", rows(2, 8)).shape == (2, 8)


@every_way
@pytest.mark.parametrize("limit", ["max_body_bytes", "max_reply_bytes"])
def test_a_limit_admits_its_own_size_and_names_its_flag_beyond(name, repository, limit):
    with opened(name, repository / "block", **{limit: 100 * 32}) as way:
        assert len(way.send("block", rows(99, 8))) == 99
        error = refusal(way.send, "block", rows(101, 8))
        assert error.code == "too_large" and f"--{limit.replace('_', '-')}" in str(error)


@every_way
def test_a_request_that_can_never_fit_the_budget_is_too_large(name, repository):
    with opened(name, repository / "block", max_pending_bytes=1 << 20) as way:
        error = refusal(way.send, "block", rows(20_000, 8))
        assert error.code == "too_large" and "--max-pending-bytes" in str(error)
        assert way.held() == 0


@every_way
@pytest.mark.parametrize("paused", [{"max_pending_bytes": 4 << 20}], indirect=True)
def test_a_full_server_turns_callers_away_and_answers_those_it_took(paused, pool, modules):
    x, calls = rows(10_000, 8), []
    while not (calls and calls[-1].done()):
        calls.append(pool.submit(paused.send, "block", x))
        until(lambda: calls[-1].done() or queued(paused) == 1 + len(calls))
        assert paused.service.ledger.held <= 4 << 20
    assert refusal(calls.pop()).code == "overloaded" and len(calls) >= 3
    paused.hold.release()
    for call in calls:
        assert row_error(call.result(), computed(modules["block"], x)) < 1e-5


@every_way
@pytest.mark.parametrize("paused", [{"timeout": 0.3}], indirect=True)
def test_a_request_that_passes_its_deadline_is_told_so_and_never_runs(paused):
    assert refusal(paused.send, "block", rows(5, 8)).code == "deadline"
    paused.hold.release()
    paused.send("block", rows(2, 8))
    assert paused.hold.batches == [(1,), (2,)]


@every_way
def test_callers_share_a_batch_and_only_the_one_at_fault_fails(paused, pool, modules):
    inputs = [rows(tokens, 8, seed=tokens) for tokens in (2, 3, 4, 5)]
    paused.hold.fail_on = inputs[2][0, 0]
    calls = [pool.submit(paused.send, "block", x) for x in inputs]
    until(lambda: queued(paused) == 5)
    paused.hold.release()
    error = refusal(calls.pop(2))
    assert error.code == "internal" and "secret" not in str(error)
    for call, x in zip(calls, inputs[:2] + inputs[3:], strict=True):
        assert row_error(call.result(), computed(modules["block"], x)) < 1e-5
    assert paused.hold.batches[1] == (14,)


@every_way
def test_stopping_answers_what_was_admitted_and_turns_newcomers_away(name, paused, pool, modules):
    x = rows(6, 8)
    waiting = pool.submit(paused.send, "block", x)
    until(lambda: queued(paused) == 2)
    paused.stop()
    until(lambda: paused.service.state == "draining")
    if name != "local":  # A LocalClient that is used again loads again.
        assert refusal(paused.send, "block", x).code == "draining"
    paused.hold.release()
    assert row_error(waiting.result(), computed(modules["block"], x)) < 1e-5
    assert paused.first.result().shape == (1, 8)


@contextmanager
def traced():
    """Gives a function for the bytes allocated since, and still alive. The collector is off, so a cycle shows."""
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


def end_stalls(monkeypatch):
    for module in ("http.connection", "grpc.rpc", "grpc.connection"):
        monkeypatch.setattr(f"{TRANSPORTS}.{module}.STALL_SECONDS", 0.1)


@every_wire
def test_an_inflated_size_has_its_own_limit(name, repository):
    with opened(name, repository / "block", max_inflated_bytes=MIB) as way:
        for tokens, code in ((30_000, "ok"), (40_000, "too_large")):
            call = way.by_hand(np.zeros((tokens, 8), "float32"), compressed=True)
            call.send(call.wire)
            assert call.code() == code


@every_wire
def test_an_upload_is_counted_as_it_comes_and_reserves_room_for_its_reply(name, repository, monkeypatch):
    monkeypatch.setattr(f"{TICKET}._REVIEW_SECONDS", math.inf)
    x = rows(MIB // 32, 8)
    with opened(name, repository / "block", max_pending_bytes=3 * MIB) as way:
        first = way.by_hand(x)
        first.send(first.wire[: MIB // 4])
        until(lambda: way.held() > MIB // 5, 10)
        second = way.by_hand(x)
        second.send(second.wire[:1000])
        assert second.code() == "overloaded"
        first.send(first.wire[MIB // 4 :])
        assert first.code() == "ok"


@every_wire
def test_a_stalled_upload_keeps_only_the_memory_that_it_has_sent_and_can_still_finish(name, repository):
    with opened(name, repository / "block") as way:
        call, ledger = way.by_hand(rows(4 * MIB // 32, 8)), way.service.ledger
        with traced() as alive:
            call.send(call.wire[:1000])
            until(lambda: ledger.held and not ledger.reserved and alive() < MIB, 10)
        call.send(call.wire[1000:])
        assert call.code() == "ok"


@every_wire
def test_a_stalled_upload_gives_way_to_a_caller_that_needs_its_room(name, repository, monkeypatch):
    monkeypatch.setattr(f"{TICKET}._PREEMPT_SECONDS", 0)
    with opened(name, repository / "block", max_pending_bytes=4 * MIB) as way:
        stalled = way.by_hand(rows(4 * MIB // 32 - 100, 8))
        stalled.send(stalled.wire[:-1])
        until(lambda: way.held() > 4 * MIB - 4000 and way.service.ledger.stalled, 10)
        assert len(way.send("block", rows(1000, 8))) == 1000
        assert stalled.code() == "overloaded"


@every_wire
@pytest.mark.parametrize("end", [-1, None], ids=["upload", "reply"])
def test_a_caller_that_stops_sending_or_reading_is_dropped_and_its_memory_freed(name, repository, monkeypatch, end):
    with opened(name, repository / "block", max_batch_tokens=1 << 14) as way:
        way.send("block", rows(1 << 14, 8))
        call = way.by_hand(rows(8 * MIB // 32, 8))
        with traced() as alive:
            call.send(memoryview(call.wire)[:end])
            until(lambda: way.held() > 7 * MIB, 10)
            end_stalls(monkeypatch)
            until(lambda: way.count("disconnected") == 1 and way.held() == 0, 10)
            until(lambda: alive() < 2 * MIB, 10)


@every_wire
def test_in_a_crowd_of_refused_uploads_each_waits_for_its_answer(name, repository, monkeypatch):
    """Callers that retry at once would otherwise take the machine from those that were admitted."""
    monkeypatch.setattr(f"{TICKET}._PROMPT_REFUSALS", 2)
    monkeypatch.setattr(f"{TICKET}._CROWD_SECONDS", math.inf)
    with opened(name, repository / "block") as way:
        way.service.ledger.held += way.service.ledger.limit
        for number in range(3):
            call, began = way.by_hand(rows(4000, 8)), monotonic()
            call.send(call.wire[:1000])
            assert call.code() == "overloaded"
            assert number < 2 or monotonic() - began > 0.45


def test_nothing_of_a_request_outlives_it_whether_it_is_answered_or_refused(way):
    x, edits = rows(2 * MIB // 32, 8), [((number % 32, float(number)),) for number in range(60)]
    broken = np.concatenate([x, np.full((1, 8), np.nan, "float32")])
    way.send("block", x[:100], edit=edits[0])
    with traced() as alive:
        way.send("block", x)
        for model, sent, options in (("block", broken, {}), ("block", x, {"part": "none"}), ("absent", x, {})):
            with suppress(FfnserveError):
                way.send(model, sent, **options)
        for number, edit in enumerate(edits):
            way.send("block", x[:1], edit=edit)
            with suppress(FfnserveError):
                way.send(f"absent{number}", x[:1])
        gc.collect()  # The clients have cycles of their own.
        until(lambda: alive() < MIB and way.held() == 0, 10)
    assert {model for model, _ in way.service.metrics.requests} <= {"", *way.service.repository.models}


def test_an_option_has_only_so_many_items(way):
    lengths = [0] * (1 << 17) + [1]
    assert refusal(way.send, "amlp", rows(1, 8), lengths=lengths).code in ("bad_option", "too_large", "undecodable")
