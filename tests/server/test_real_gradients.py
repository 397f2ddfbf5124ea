"""Real checkpoints' gradients, against autograd through transformers' own modules."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ffnserve import LocalClient
from tests.support import GRANITE, SMOL, TEXT, row_error


@pytest.mark.parametrize(
    ("source", "name"), [(SMOL, "mlp"), pytest.param(GRANITE, "block_sparse_moe", marks=pytest.mark.slow)]
)
def test_every_layers_gradient_of_the_loss_on_real_text(exported, source, name):
    model, seen = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False), []

    def keep(_, given, y):
        seen.append((given[0], y))
        given[0].retain_grad()
        y.retain_grad()

    for layer in model.model.layers:
        getattr(layer, name).register_forward_hook(keep)
    model.enable_input_require_grads()
    ids = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    model(ids, labels=ids).loss.backward()
    with LocalClient(exported(source)) as client:
        errors = [
            # The last token predicts nothing, so it has no gradient.
            row_error(client.gradient("real", x, y.grad, layer, "mlp")[0, :-1].numpy(), x.grad[0, :-1].numpy())
            for layer, (x, y) in enumerate(seen)
        ]
    print(f"worst row {max(errors):.1e}")
    assert len(errors) == model.config.num_hidden_layers and max(errors) < 1e-5, errors
