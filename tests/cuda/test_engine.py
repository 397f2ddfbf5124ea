"""The CUDA engine's streams and memory, on the stand-in card."""

import shutil

import pytest
from torch import nn

from ffnserve_export import export
from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts
from tests.cuda import scenarios
from tests.support import editing_manifest, randomised

pytestmark = pytest.mark.stand_in
SLOW_CARD = {"STAND_IN_DELAY_MICROSECONDS": "1000"}


@pytest.fixture
def square(linear):
    return linear[0] / "square"


def test_a_steady_one_token_batch_waits_once_and_allocates_nothing(play, square, repository):
    play(scenarios.run_one_token_steadily, square, repository / "block")


def three_layers(folder, make):
    """A folder with the layers of three exports."""
    layers = []
    for number in range(3):
        part = export(randomised(make(), seed=number), folder.with_name(f"{folder.name}{number}"))
        with editing_manifest(shutil.copytree(part, folder, dirs_exist_ok=True)) as fields:
            layers.append(fields["layers"][0] | {"name": str(number)})
            fields.update(layers=layers, source_layers=len(layers))
    return folder


def test_streams_and_handles_do_not_grow_with_the_layers(play, tmp_path):
    dense = three_layers(tmp_path / "dense", lambda: Block(FeedForward(8, 32, "swiglu"), "rms"))
    mixture = three_layers(tmp_path / "mixture", lambda: Block(MixtureOfExperts(8, 8, 4, 2, d_shared=8), "layer"))
    gmlp = export(randomised(GMLP(8, 16, 6, depth=3, attention_dim=4)), tmp_path / "gmlp")
    play(scenarios.load_many_layers, dense, mixture, gmlp)


def test_layers_that_share_sessions_keep_their_own_weights(play, two_stages):
    play(scenarios.share_sessions, *two_stages, **SLOW_CARD)


def test_weights_take_their_exact_size_and_give_it_back(play, tmp_path):
    play(scenarios.load_large_weights, export(nn.Linear(1024, 1536, bias=False), tmp_path / "m", d_in=1024), 6 << 20)


def test_a_layers_experts_are_allocated_together(play, tmp_path):
    """Apart, each of these six matrices of 3 MiB would take 4 MiB. The router takes them past 18 MiB."""
    play(scenarios.load_large_weights, export(MixtureOfExperts(1024, 768, 2, 1), tmp_path / "m"), 20 << 20)


def test_dropping_a_layer_leaves_its_thread_as_it_was(play, square):
    assert "Traceback" not in play(scenarios.drop_layers_anywhere, square)


def test_stages_hand_on_their_rows_while_other_batches_are_in_flight(play, two_stages):
    play(scenarios.chain_stages, two_stages[0], **SLOW_CARD)


@pytest.mark.parametrize(("name", "watched"), [("square", 0), ("opaque", 1)])
def test_rows_of_16_bits_cross_the_bus_in_16_bits(play, linear, name, watched):
    play(scenarios.send_halves, linear[0] / name, watched)


def test_the_card_marks_exactly_the_rows_that_overflow(play, linear, square, repository):
    play(scenarios.overflow, linear[0] / "opaque")
    play(scenarios.overflow_in_our_own_stages, square, repository / "block")


def test_a_batch_whose_attention_scores_pass_32_bits_is_refused(play, repository):
    play(scenarios.refuse_too_many_scores, repository / "amlp")


@pytest.mark.parametrize(("card_bytes", "max_bytes"), [(16 << 30, 12 << 20), (24 << 20, 0)], ids=["arena", "card"])
def test_running_out_of_memory_fails_one_batch(play, square, card_bytes, max_bytes):
    play(scenarios.run_out_of_memory, square, max_bytes, STAND_IN_BYTES=str(card_bytes), **SLOW_CARD)


def test_loading_replays_different_batches_at_once(play, square):
    play(scenarios.share_one_buffer_among_lanes, square)


@pytest.mark.parametrize("name", ["square", "opaque"])
def test_a_model_loads_while_another_computes(play, linear, name):
    play(scenarios.load_beside_batches, linear[0] / name, **SLOW_CARD)


def test_a_card_that_has_died_says_so(play, square):
    play(scenarios.break_the_card, square)
