import numpy as np
import pytest
from torch import nn

from ffnserve_export import export
from ffnserve_models import GMLP
from tests.support import NPY, RAW, computed, hosted, npy, queued, randomised, row_error, rows, until

PATH = "/v1/models/amlp/transform"


def test_every_encoding_takes_sequences_of_different_lengths(server, modules):
    sequences = [rows(length, 8, seed=length) for length in (5, 12, 1)]
    expected = np.concatenate([computed(modules["amlp"], x) for x in sequences])
    listed = server.post(PATH, {"embeddings": [x.tolist() for x in sequences]}).json()["embeddings"]
    assert list(map(len, listed)) == [5, 12, 1]
    assert row_error(np.concatenate(listed), expected) < 1e-5
    packed = server.post(f"{PATH}?lengths=5,12,0,1", np.concatenate(sequences).tobytes(), RAW).body
    assert row_error(np.frombuffer(packed, "float32").reshape(-1, 8), expected) < 1e-5
    padded, real = np.full((3, 20, 8), np.nan, "float32"), np.arange(20) < [[5], [12], [1]]
    padded[real] = np.concatenate(sequences)
    y = server.transform("amlp", padded, query="lengths=5,12,1")
    assert row_error(y[real], expected) < 1e-5
    assert not y[~real].any()


def test_layers_run_one_at_a_time_too(server, modules):
    x = rows(7, 8)
    assert row_error(server.transform("amlp", x, layer=1), computed(modules["amlp"].blocks[1], x)) < 1e-5


def test_what_a_sequence_model_cannot_take_is_named(server, repository):
    server.post(PATH, npy(rows(13, 8)), NPY).refused(422, "wrong_length", "13 tokens", "at most 12")
    server.post(PATH, rows(3, 8).tobytes(), RAW).refused(422, "bad_option", "lengths")
    server.post(f"{PATH}?part=mlp", npy(rows(3, 8)), NPY).refused(422, "unknown_part")
    with hosted(repository / "amlp", layers="1") as shard:
        shard.post(PATH, npy(rows(3, 8)), NPY).refused(422, "layer_required")


def test_a_short_sequence_is_the_same_beside_longer_ones_with_huge_values(busy, pool, modules):
    short = pool.submit(busy.transform, "amlp", rows(4, 8))
    loud = [pool.submit(busy.transform, "amlp", rows(length, 8) * 1e12) for length in (12, 9)]
    until(lambda: queued(busy) == 4)
    busy.hold.release()
    assert row_error(short.result(), computed(modules["amlp"], rows(4, 8))) < 1e-5
    assert all(np.isfinite(future.result()).all() for future in loud)
    assert busy.hold.batches[1:] == [(3, 12)]


@pytest.mark.parametrize(("gate", "seq_len"), [("split", 9), ("additive", 3)])
def test_in_a_causal_model_later_tokens_never_change_earlier_ones(tmp_path, gate, seq_len):
    stack = randomised(GMLP(8, 16, seq_len, 2, gate, causal=True, toeplitz=True, attention_dim=4))
    x = rows(seq_len, 8)
    with hosted(export(stack, tmp_path / "m")) as server:
        y = server.transform("m", x)
        assert row_error(y, computed(stack, x)) < 1e-5
        for cut in range(1, seq_len):
            assert np.array_equal(server.transform("m", np.concatenate([x[:cut], x[cut:] * -1e9]))[:cut], y[:cut])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 3e-2)])
def test_a_users_own_mixer_is_a_fixed_length_model(tmp_path, precision, tolerance):
    module = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with hosted(export(module, tmp_path / "m", d_in=8, seq_len=6, precision=precision)) as server:
        assert row_error(server.transform("m", rows(5, 6, 8)), computed(module, rows(5, 6, 8))) < tolerance
        server.post("/v1/models/m/transform", npy(rows(5, 8)), NPY).refused(422, "wrong_length", "exactly 6")
    with pytest.raises(ValueError, match="mixes the sequences"):
        export(nn.TransformerEncoderLayer(8, 2, 16), tmp_path / "n", d_in=8, seq_len=6)
