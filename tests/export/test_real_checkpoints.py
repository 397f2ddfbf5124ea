import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tests.judges import observe
from tests.support import DISTILGPT2, MINILM, SMOL, TEXT, hosted, row_error


@pytest.mark.parametrize(("source", "layers"), [(DISTILGPT2, 6), (MINILM, 6), (SMOL, 30)])
def test_every_layer_and_part_matches_transformers_on_real_text(exported, source, layers):
    model = AutoModel.from_pretrained(source, dtype=torch.float32)
    seen = observe(model, **AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt"))
    assert len(seen) == 2 * layers
    with hosted(exported(source)) as server:
        errors = {
            key: row_error(server.transform("real", x, key[0], f"part={key[1]}"), y) for key, (x, y) in seen.items()
        }
    print(f"{source}: worst row {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-5, errors
