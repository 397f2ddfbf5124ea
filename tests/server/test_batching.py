import threading

import numpy as np
import pytest

from ffnserve_server.engine.cpu import Cpu
from ffnserve_server.engine.kernels.program import KernelProgram
from tests.support import NPY, RAW, Hold, computed, hosted, npy, queued, row_error, rows, until

PATH = "/v1/models/narrow/transform"


def test_mixed_requests_share_batches_and_each_gets_its_own_answer(busy, pool, modules):
    inputs = [rows(1 + 37 * index % 97, 8, seed=index) for index in range(64)]
    futures = [pool.submit(busy.transform, "narrow", x) for x in inputs]
    until(lambda: queued(busy) == 65)
    busy.hold.release()
    together = [future.result() for future in futures]
    full, rest = divmod(sum(map(len, inputs)), 256)
    assert busy.hold.batches == [(1,), *[(256,)] * full, (rest,)]
    for x, y in zip(inputs, together, strict=True):
        assert row_error(y, busy.transform("narrow", x)) < 1e-5
        assert row_error(y, computed(modules["narrow"], x)) < 1e-5


def test_a_large_request_is_cut_and_small_ones_are_answered_meanwhile(held, pool, modules):
    x = rows(20_000, 8)
    large = pool.submit(held.transform, "block", x)
    for turn in range(3):
        until(lambda turn=turn: len(held.hold.batches) == 2 * turn + 1)
        small = pool.submit(held.transform, "block", x[turn])
        until(lambda: queued(held) == 2)
        held.hold.step()
        held.hold.step()
        assert row_error(small.result(), computed(modules["block"], x[turn])) < 1e-5
        assert not large.done()
    held.hold.release()
    assert row_error(large.result(), computed(modules["block"], x)) < 1e-5
    assert max(held.hold.batches) == (256,)


def test_only_the_request_at_fault_fails(busy, pool, modules):
    busy.hold.fail_on = 77
    good = [pool.submit(busy.transform, "narrow", rows(3, 8, seed=seed)) for seed in range(5)]
    raising, overflowing, nan, wide = (
        pool.submit(busy.post, PATH, npy(np.full((2, width), value, "float32")), NPY)
        for width, value in ((8, 77), (8, 3.4e38), (8, np.nan), (9, 1))
    )
    until(lambda: queued(busy) == 8)
    busy.hold.release()
    raising.result().refused(500, "internal")
    assert b"secret" not in raising.result().body
    overflowing.result().refused(422, "non_finite_result")
    nan.result().refused(422, "non_finite_input")
    wide.result().refused(422, "wrong_width")
    for seed, future in enumerate(good):
        assert row_error(future.result(), computed(modules["narrow"], rows(3, 8, seed=seed))) < 1e-5
    assert busy.hold.batches[1] == (19,)


def test_nothing_is_spent_on_callers_who_left_or_whose_deadline_passed(busy):
    sockets = [busy.open(PATH, rows(tokens, 8).tobytes()) for tokens in (5, 50, 50_000)]
    until(lambda: queued(busy) == 4)
    for connection in sockets:
        connection.close()
    busy.post(f"{PATH}?timeout=0.05", rows(7, 8).tobytes(), RAW).refused(504, "deadline")
    until(lambda: queued(busy) == 1)
    busy.hold.release()
    busy.transform("narrow", rows(2, 8))
    assert busy.hold.batches == [(1,), (2,)]
    until(lambda: busy.service.ledger.held == 0)


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
def test_a_batch_is_bounded_by_its_tokens_times_its_hidden_width(repository, modules, monkeypatch, engine):
    widths = {
        name: max(side for weight in modules[name].parameters() if weight.ndim > 1 for side in weight.shape)
        for name in ("block", "own")
    }
    assert min(widths.values()) > 8
    monkeypatch.setattr("ffnserve_server.engine.cpu.Cpu.batch_values", 1000)
    with hosted(repository / "block", repository / "own", engine=engine, max_batch_tokens=10_000) as server:
        hold, x = Hold(monkeypatch), rows(500, 8)
        hold.release()
        for name, width in widths.items():
            hold.batches.clear()
            assert row_error(server.transform(name, x), computed(modules[name], x)) < 1e-5
            assert max(hold.batches) == (1000 // width,)


@pytest.fixture
def overlapping(repository, monkeypatch):
    """A server whose device takes three batches at once. Each ends when the test sets the event of its first value."""
    monkeypatch.setattr(Cpu, "lanes", 3)
    monkeypatch.setattr("ffnserve_server.core.dispatcher.QUICK_SECONDS", 0)
    with hosted(repository / "narrow", max_batch_tokens=256) as server:
        server.batches, run = [], KernelProgram.run
        events = {}
        server.end_of = lambda value: events.setdefault(float(value), threading.Event())

        def gated(program, pieces, **extras):
            server.batches.append(sum(map(len, pieces)))
            assert server.end_of(pieces[0][0, 0]).wait(60)
            return run(program, pieces, **extras)

        monkeypatch.setattr(KernelProgram, "run", gated)
        yield server


def test_a_request_is_answered_only_when_all_its_batches_have_ended_in_any_order(overlapping, pool, modules):
    x = rows(1024, 8)
    answer = pool.submit(overlapping.transform, "narrow", x)
    until(lambda: len(overlapping.batches) == 3)
    for first in (512, 768, 256):
        overlapping.end_of(x[first, 0]).set()
    until(lambda: overlapping.service.metrics.batch_tokens.sum == 768)
    assert not answer.done()
    overlapping.end_of(x[0, 0]).set()
    assert row_error(answer.result(), computed(modules["narrow"], x)) < 1e-5


def test_small_requests_gather_while_a_batch_is_in_flight_and_a_large_batch_overlaps_it(overlapping, pool):
    def send(tokens, value):
        return pool.submit(overlapping.transform, "narrow", np.full((tokens, 8), value, "float32"))

    answers = [send(1, 1)]
    until(lambda: overlapping.batches)
    answers += [send(5, 2) for _ in range(20)]
    until(lambda: len(overlapping.service.ledger.tickets) == 21)
    answers.append(send(156, 2))
    until(lambda: len(overlapping.batches) > 1)
    for value in (1, 2):
        overlapping.end_of(value).set()
    assert sum(len(answer.result()) for answer in answers) == 257
    assert overlapping.batches == [1, 256]
