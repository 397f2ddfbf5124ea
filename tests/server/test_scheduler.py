from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from ffnserve_server.core.scheduler import Scheduler


@dataclass(eq=False)
class Job:
    tokens: int
    key: str = "a"
    lengths: list | None = None
    taken: int = 0
    sequences_taken: int = 0
    wanted: bool = True
    takes_padding: bool = True


def filled(budget, jobs):
    scheduler = Scheduler(budget)
    for job in jobs:
        scheduler.add(job.key, job)
    return scheduler


def turn(scheduler):
    return scheduler.next_batch(lambda job: job.wanted)


def batches(scheduler):
    return list(iter(lambda: turn(scheduler), []))


@given(st.integers(1, 64), st.lists(st.builds(Job, st.integers(1, 300), st.sampled_from("ab"), wanted=st.booleans())))
def test_every_wanted_row_runs_once_in_order_within_the_budget(budget, jobs):
    done = dict.fromkeys(jobs, 0)
    for batch in batches(filled(budget, jobs)):
        assert sum(stop - start for _, start, stop in batch) <= budget
        assert len({piece.job.key for piece in batch}) == 1
        for job, start, stop in batch:
            assert done[job] == start < stop
            done[job] = stop
    assert done == {job: job.tokens * job.wanted for job in jobs}


@given(st.integers(1, 64), st.lists(st.lists(st.integers(1, 80), min_size=1, max_size=6)))
def test_sequences_stay_whole_and_padding_counts(budget, requests):
    jobs = [Job(sum(lengths), lengths=lengths) for lengths in requests]
    seen = {job: [] for job in jobs}
    for batch in batches(filled(budget, jobs)):
        assert len(batch) == 1 or len(batch) * max(stop - start for _, start, stop in batch) <= budget
        for job, start, stop in batch:
            assert start == sum(seen[job])
            seen[job].append(stop - start)
    assert list(seen.values()) == requests


def test_one_token_joins_the_very_next_batch_however_many_large_requests_wait():
    scheduler = filled(256, [Job(1_000_000) for _ in range(20)])
    turn(scheduler)
    scheduler.add("a", small := Job(1))
    assert (small, 0, 1) in turn(scheduler)


def test_large_requests_and_layers_take_turns():
    jobs = [Job(10_000), Job(10_000), Job(10_000, "b")]
    scheduler = filled(100, jobs)
    for _ in range(8):
        turn(scheduler)
    assert [job.taken for job in jobs] == [200, 200, 400]


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    scheduler = filled(4, [large := Job(20)])
    for _ in range(200):
        for _ in range(4):
            scheduler.add("a", Job(1))
        turn(scheduler)
    assert large.taken == 20


def test_requests_that_fit_are_not_cut():
    assert [len(batch) for batch in batches(filled(256, [Job(128) for _ in range(8)]))] == [2, 2, 2, 2]


def test_a_key_may_have_a_smaller_budget_but_no_larger():
    scheduler = Scheduler(100)
    scheduler.add("wide", wide := Job(70), max_tokens=30)
    scheduler.add("narrow", Job(150), max_tokens=1000)
    scheduler.add("sequences", Job(80, lengths=[20] * 4), max_tokens=60)
    sizes = [(batch[0].job is wide, sum(stop - start for _, start, stop in batch)) for batch in batches(scheduler)]
    assert sizes == [(True, 30), (False, 100), (False, 60), (True, 30), (False, 50), (False, 20), (True, 10)]


def test_only_tokens_that_could_share_a_batch_add_up():
    scheduler = filled(100, [Job(30), Job(30, "b"), Job(19)])
    assert not scheduler.has_waiting(50)
    scheduler.add("a", Job(1))
    assert scheduler.has_waiting(50)
    assert filled(8, [Job(8)]).has_waiting(50)  # A full batch can gain nothing by waiting.
