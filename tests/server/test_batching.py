import numpy as np

from tests.support import NPY, RAW, computed, npy, queued, row_error, rows, until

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
