"""The CUDA engine's streams and memory, on the stand-in card."""

import pytest
from torch import nn

from ffnserve_export import export
from tests.cuda import scenarios

pytestmark = pytest.mark.stand_in
SLOW_CARD = {"STAND_IN_DELAY_MICROSECONDS": "1000"}


@pytest.fixture
def square(linear):
    return linear[0] / "square"


def test_a_steady_one_token_batch_waits_once_and_allocates_nothing(play, square, repository):
    play(scenarios.run_one_token_steadily, square, repository / "block")


def test_streams_and_handles_do_not_grow_with_stages_that_have_no_weights(play, repository, square):
    play(scenarios.load_many_layers, repository / "block", square)


def test_weights_take_their_exact_size_and_give_it_back(play, tmp_path):
    play(scenarios.load_large_weights, export(nn.Linear(1100, 1300, bias=False), tmp_path / "m", d_in=1100))


def test_stages_hand_on_their_rows_while_other_batches_are_in_flight(play, square):
    play(scenarios.chain_stages, square, **SLOW_CARD)


def test_rows_of_16_bits_cross_the_bus_in_16_bits(play, square):
    play(scenarios.send_halves, square)


def test_the_card_marks_exactly_the_rows_that_overflow(play, square):
    play(scenarios.overflow, square)


@pytest.mark.parametrize(("card_bytes", "max_bytes"), [(16 << 30, 12 << 20), (24 << 20, 0)], ids=["arena", "card"])
def test_running_out_of_memory_fails_one_batch(play, square, card_bytes, max_bytes):
    play(scenarios.run_out_of_memory, square, max_bytes, STAND_IN_BYTES=str(card_bytes), **SLOW_CARD)


def test_loading_replays_different_batches_at_once(play, square):
    play(scenarios.share_one_buffer_among_lanes, square)


def test_a_model_loads_while_another_computes(play, square):
    play(scenarios.load_beside_batches, square, **SLOW_CARD)


def test_a_card_that_has_died_says_so(play, square):
    play(scenarios.break_the_card, square)
