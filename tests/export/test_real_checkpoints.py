import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.sources.files import Files
from tests.judges import observe, sample_inputs
from tests.mixtures import clear_of_ties
from tests.support import DISTILGPT2, GRANITE, MINILM, SMOL, TEXT, hosted, row_error


@pytest.mark.parametrize(("source", "layers"), [(DISTILGPT2, 6), (MINILM, 6), (SMOL, 30)])
def test_every_layer_and_part_matches_transformers_on_real_text(exported, source, layers):
    model = AutoModel.from_pretrained(source, dtype=torch.float32)
    seen = observe(model, **AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt"))
    assert len(seen) == 2 * layers
    assert_served_as_seen(exported(source), seen)
    if source == SMOL:
        assert_served_as_seen(exported(source), seen, "onnxruntime")


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        *("google-t5/t5-small", "google/flan-t5-small", "distilbert/distilbert-base-uncased"),
        *("google-bert/bert-base-uncased", "openai/whisper-tiny", "facebook/dinov2-small"),
    ],
)
def test_other_families_match_too(exported, source):
    model = AutoModel.from_pretrained(source, dtype=torch.float32)
    assert_served_as_seen(exported(source), observe(model, **sample_inputs(model)))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
def test_every_layer_of_a_real_mixture_matches_transformers_on_real_text(exported, engine):
    model = AutoModel.from_pretrained(GRANITE, dtype=torch.float32)
    seen = observe(model, **AutoTokenizer.from_pretrained(GRANITE)(TEXT * 4, return_tensors="pt"))
    del model
    checkpoint, tokens = Checkpoint(Files(GRANITE)), len(seen["0", "mlp"][0])
    kept = {layer: clear_of_ties(checkpoint.read(layer).mlp, seen[layer, "mlp"][0]) for layer in checkpoint.layers}
    seen = {(layer, part): (x[kept[layer]], y[kept[layer]]) for (layer, part), (x, y) in seen.items()}
    print(f"{sum(tokens - len(x) for x, _ in seen.values())} of {tokens * len(seen)} rows are at a tie")
    assert len(seen) == 48
    assert min(len(x) for x, _ in seen.values()) > 0.9 * tokens
    assert_served_as_seen(exported(GRANITE), seen, engine)


def assert_served_as_seen(folder, seen, engine="auto"):
    with hosted(folder, engine=engine) as server:
        errors = {
            key: row_error(server.transform("real", x, key[0], f"part={key[1]}"), y) for key, (x, y) in seen.items()
        }
    print(f"worst row {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-5, errors
