"""An Explorer's answers, against plain PyTorch on a model that is not offloaded."""

import pytest
import torch
import transformers
from pytest import approx
from tokenizers import Tokenizer, decoders, models

from ffnserve.explore.questions import (
    AttributionsQuestion,
    EffectsQuestion,
    ExpertsQuestion,
    NeuronQuestion,
    OutcomeQuestion,
    PushesQuestion,
    WordQuestion,
)
from ffnserve.explore.words import Words
from ffnserve_models.readers.families.table import FAMILIES
from tests.explore.checkpoints import LETTERS, SENTENCE, explored, save_small
from tests.explore.hooks import Plain

# The page shows two decimals.
CLOSE = {"rel": 1e-3, "abs": 1e-4}


def check_ranking(ranking, probabilities):
    assert [entry["id"] for entry in ranking["likeliest"]] == probabilities.topk(8).indices.tolist()
    for entry in [*ranking["likeliest"], ranking["target"]]:
        assert entry["probability"] == approx(probabilities[entry["id"]].item(), rel=1e-3)


def check_pushes(explorer, plain, text, target):
    answer, expected = explorer.pushes(PushesQuestion(text=text, target=target)), plain.pushes(text, target)
    assert [layer["name"] for layer in answer["layers"]] == list(expected)

    def check_strongest(neurons, pushes):
        best, worst = pushes.topk(10).values, pushes.topk(3, largest=False).values.flip(0)
        shown = [neuron["push"] for neuron in neurons]
        assert shown == approx([*best[best > 0].tolist(), *worst[worst < 0].tolist()], **CLOSE)
        assert shown == approx([expected[each["layer"]][1][each["index"]].item() for each in neurons], **CLOSE)

    for layer in answer["layers"]:
        push, pushes = expected[layer["name"]]
        assert layer["push"] == approx(push, **CLOSE)
        check_strongest(layer["neurons"], pushes)
    check_strongest(answer["neurons"], torch.cat([pushes for _, pushes in expected.values()]))
    return answer


def check_attributions(explorer, plain, text, target):
    """Every cell of the map, and the list for each cell, row and column and for the whole."""
    expected = plain.attributions(text, target)
    layers = explorer.attribution_map(PushesQuestion(text=text, target=target))["layers"]
    assert [layer["name"] for layer in layers] == list(expected)
    for layer in layers:
        values = expected[layer["name"]]
        assert layer["cells"] == approx(values.gather(1, values.abs().topk(12).indices).sum(1).tolist(), **CLOSE)
    for layer in [*expected, None]:
        for position in [*range(len(layers[0]["cells"])), None]:
            question = AttributionsQuestion(text=text, target=target, layer=layer, position=position)
            neurons = explorer.attributions(question)["neurons"]
            place = slice(None) if position is None else position
            values = torch.cat([each[place].flatten() for name, each in expected.items() if layer in (name, None)])
            best = values[values.abs().topk(12).indices].sort(descending=True).values
            shown = [neuron["attribution"] for neuron in neurons]
            assert shown == approx(best[best != 0].tolist(), **CLOSE)
            assert shown == approx([expected[n["layer"]][n["position"], n["index"]].item() for n in neurons], **CLOSE)
    return [{key: neuron[key] for key in ("layer", "index", "position")} for neuron in neurons]


def check_effects(explorer, plain, text, target, neurons):
    for neuron in neurons:
        answer = explorer.effects(EffectsQuestion(text=text, target=target, neurons=[neuron]))
        assert answer["effects"] == approx([plain.effect(text, target, **neuron)], **CLOSE)


def check_outcome(explorer, plain, text, target, neurons):
    scales = [0.0, 0.0, 0.0, -4.0, 2.5]
    edits = [
        {"layer": each["layer"], "index": each["index"], "scale": scale}
        for each, scale in zip(neurons, scales, strict=False)
    ]
    outcome = explorer.outcome(OutcomeQuestion(text=text, target=target, edits=edits))
    for side, applied in (("original", []), ("edited", edits)):
        with plain.scaled(applied):
            check_ranking(outcome[side], plain.probabilities(text))
            assert plain.tokenizer.decode(plain.ids(text)[0]) + outcome[side]["continuation"] == plain.continued(text)
    assert outcome["edited"]["target"] != outcome["original"]["target"]
    return outcome


def check_dense_neuron(explorer, plain, text, neuron, down):
    layer, index = neuron["layer"], neuron["index"]
    answer = explorer.neuron(NeuronQuestion(text=text, layer=layer, index=index))
    hidden, _ = plain.seen_by(plain.layers[layer][3].get_submodule(down), text)
    assert answer["activations"] == approx(hidden[0, :, index].tolist(), **CLOSE)
    logits = plain.promotes(text, layer, index)
    for side, sign in (("promotes", 1), ("suppresses", -1)):
        expected = plain.tokenizer.batch_decode((sign * logits).topk(10).indices[:, None])
        assert [word.strip() for word in answer[side]] == [word.strip() for word in expected]


def check_gpt2(explorer, plain):
    (target,) = plain.tokenizer.encode(" basketball")
    spellings = explorer.word(WordQuestion(text=SENTENCE, word="basketball"))["spellings"]
    assert spellings[0] == {"id": target, "tokens": [" basketball"]}
    prediction = explorer.prediction(PushesQuestion(text=SENTENCE))
    assert prediction["tokens"] == ["Michael", " Jordan", " plays", " the", " sport", " of"]
    assert prediction["target"] == prediction["likeliest"][0]
    check_ranking(prediction, plain.probabilities(SENTENCE))
    neurons = check_pushes(explorer, plain, SENTENCE, target)["neurons"]
    check_dense_neuron(explorer, plain, SENTENCE, neurons[0], "c_proj")
    check_outcome(explorer, plain, SENTENCE, target, neurons)


def test_distilgpt2_matches_hooks(distilgpt2):
    check_gpt2(*distilgpt2)


@pytest.mark.slow
def test_gpt2_matches_hooks():
    with explored("openai-community/gpt2") as explorer:
        plain = Plain("openai-community/gpt2")
        check_gpt2(explorer, plain)
        (target,) = plain.tokenizer.encode(" basketball")
        neurons = check_attributions(explorer, plain, SENTENCE, target)
        check_effects(explorer, plain, SENTENCE, target, neurons)
        assert any(neuron["position"] == 1 for neuron in neurons)  # " Jordan", which no direct push can find


def test_a_mixtures_attributions_match_autograd(mixture):
    check_effects(*mixture, LETTERS, 7, check_attributions(*mixture, LETTERS, 7))


def test_byte_fallback_tokens_name_their_character():
    vocabulary = {token: number for number, token in enumerate(["a", *(f"<0x{byte:02X}>" for byte in range(256))])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    words = Words(transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer), 9)
    ids = words.ids("aé")
    assert [" ".join(each.split()) for each in words.in_context(ids)] == ["a", "⟨C3 of é⟩", "⟨A9 of é⟩"]
    assert (words.text(ids), words.text(ids[:2])) == ("aé", "a⟨C3⟩")


def test_a_mixture_matches_hooks(mixture):
    explorer, plain = mixture
    answer = check_pushes(explorer, plain, LETTERS, 7)
    assert {type(neuron["expert"]) for layer in answer["layers"] for neuron in layer["neurons"]} == {
        int,
        str,
        type(None),
    }
    check_outcome(explorer, plain, LETTERS, 7, answer["neurons"])

    mlp = plain.layers["2"][3]
    x, (_, weights, indices) = plain.seen_by(mlp.gate, LETTERS)
    experts = explorer.experts(ExpertsQuestion(text=LETTERS, layer="2"))
    assert "".join(experts["tokens"]) == f" {LETTERS}"
    assert experts["indices"] == indices.tolist()
    torch.testing.assert_close(torch.tensor(experts["weights"]), weights)

    expert = indices[-1, 0].item()
    gate, up = (x @ mlp.experts.gate_up_proj[expert].T).chunk(2, -1)
    expected = (mlp.experts.act_fn(gate) * up)[:, 5] * (indices == expert).any(1)
    neuron = explorer.neuron(NeuronQuestion(text=LETTERS, layer="2", index=expert * 12 + 5))
    assert neuron["expert"] == expert
    assert neuron["activations"] == approx(expected.tolist(), **CLOSE)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma2", {}), pytest.param("granite", {"logits_scaling": 3.0}, marks=pytest.mark.slow)],
)
def test_norms_and_scales_after_the_mlp_count(model_type, settings, tmp_path):
    with explored(save_small(tmp_path, model_type, **settings)) as explorer:
        plain = Plain(tmp_path)
        neurons = check_pushes(explorer, plain, LETTERS, 7)["neurons"]
        check_dense_neuron(explorer, plain, LETTERS, neurons[0], "down_proj")
        check_attributions(explorer, plain, LETTERS, 7)
        check_outcome(explorer, plain, LETTERS, 7, neurons)


CAUSAL = [
    name
    for name, family in FAMILIES.items()
    if family.final_norm
    and len(family.stacks) == 1
    and name in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*CAUSAL, "gemma3", "llava"])
def test_every_causal_family_matches_hooks(model_type, tmp_path):
    with explored(save_small(tmp_path, model_type)) as explorer:
        plain = Plain(tmp_path)
        check_outcome(explorer, plain, LETTERS, 7, check_pushes(explorer, plain, LETTERS, 7)["neurons"])
        check_attributions(explorer, plain, LETTERS, 7)
