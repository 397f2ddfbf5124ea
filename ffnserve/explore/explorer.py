"""Answers the page's questions about one language model. It takes one question at a time."""

from contextlib import ExitStack
from functools import lru_cache, partial
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ffnserve_ir.selection import describe_layers
from ffnserve_models.readers.families.family import Family

from ..client.local_client import LocalClient
from ..offloading.api import remote_of
from ..offloading.mlp import RemoteMLP
from . import questions
from .attribution import TOP_K, Attributions, Site, silenced_logit
from .readout import Readout
from .script import GREEDY, NEW_TOKENS, Origin, Scales, script
from .served import ServedLayer
from .words import Words

Answer = dict[str, Any]

_LIKELIEST = 8
_NEURONS_FOR, _NEURONS_AGAINST = 10, 3
_PROMOTED = 10
_MEASURING_SECONDS = 1.0  # No other question is answered meanwhile.
_GUESSING_CONTEXT = 16  # This many tokens are read to guess which character a token begins.


class Trace(NamedTuple):
    """What the model did with a text, with no edits."""

    ids: list[int]
    inputs: dict[str, Tensor]  # Each layer's MLP took these: [tokens, d_model].
    final: Tensor  # The final norm took this for the last token: [d_model].
    probabilities: Tensor  # [vocabulary]


class Explorer:
    def __init__(
        self, origin: Origin, fingerprint: str, client: LocalClient, model: Any, family: Family, words: Words
    ) -> None:
        """`model` has all its FFNs on `client`."""
        self.fingerprint = fingerprint
        self._origin, self._model, self._words = origin, model, words
        self._paths = {module.layer: path for path, module in model.named_modules() if isinstance(module, RemoteMLP)}
        self._layers = {layer: ServedLayer(client, origin.name, layer) for layer in self._paths}
        self._readout = Readout(model, family, self._paths)
        # One click asks several questions about the same text.
        self._trace = lru_cache(maxsize=1)(self._run)
        self._original_continuation = lru_cache(maxsize=1)(self._continuation)
        self._attributions = lru_cache(maxsize=1)(self._attribute)
        self._label = lru_cache(maxsize=64)(self._next_token_label)

    def description(self) -> Answer:
        return {
            "name": self._origin.name,
            "fingerprint": self.fingerprint,
            "layers": [
                {"name": name, "neurons": layer.d_hidden, "is_mixture": layer.mixture is not None}
                for name, layer in self._layers.items()
            ],
            "max_tokens": self._words.max_tokens,
            "max_characters": questions.MAX_CHARACTERS,
            "max_edits": questions.MAX_EDITS,
            "top_k": TOP_K,
            "max_scale": questions.MAX_SCALE,
        }

    def word(self, question: questions.WordQuestion) -> Answer:
        """The word's spellings after the text, with a space and without. The one that the model expects is first."""
        spellings = self._words.spellings(question.text, question.word)
        spellings.sort(key=partial(self._log_probability, self._trace(question.text).ids), reverse=True)
        return {"spellings": [{"id": ids[0], "tokens": self._words.in_context(ids)} for ids in spellings]}

    def prediction(self, question: questions.PushesQuestion) -> Answer:
        trace = self._trace(question.text)
        target = self._target(trace, question.target)
        ranking = self._ranking(question.text, trace.probabilities, target)
        return {"tokens": self._words.in_context(trace.ids), **ranking}

    def pushes(self, question: questions.PushesQuestion) -> Answer:
        """What each FFN, and its strongest neurons, add directly to the target's logit at the last token."""
        trace = self._trace(question.text)
        target = self._target(trace, question.target)
        layers = [self._pushes_of(layer, trace, target) for layer in self._layers.values()]
        neurons = [neuron for layer in layers for neuron in layer["neurons"]]
        strongest = [neurons[place] for place in _strongest(torch.tensor([neuron["push"] for neuron in neurons]))]
        return {"token": self._label(question.text, target), "layers": layers, "neurons": strongest}

    def attribution_map(self, question: questions.PushesQuestion) -> Answer:
        """How much each layer's strongest neurons, at each token, matter to the target's logit."""
        text, trace = question.text, self._trace(question.text)
        target = self._target(trace, question.target)
        layers = [{"name": name, "cells": cells} for name, cells in self._attributions(text, target).cells().items()]
        return {"token": self._label(text, target), "tokens": self._words.in_context(trace.ids), "layers": layers}

    def attributions(self, question: questions.AttributionsQuestion) -> Answer:
        """The neurons of largest attribution in one cell, row or column of the map, or in all of it."""
        trace = self._trace(question.text)
        target, tokens = self._target(trace, question.target), self._words.in_context(trace.ids)
        layer = None if question.layer is None else self._layer(question.layer).name
        _check_position(trace, question.position)
        neurons = [
            {
                "layer": site.layer,
                "index": site.neuron,
                "position": site.position,
                "token": tokens[site.position],
                "expert": self._layers[site.layer].expert_of(site.neuron),
                "attribution": value,
            }
            for site, value in self._attributions(question.text, target).strongest(layer, question.position)
        ]
        return {"neurons": neurons}

    def effects(self, question: questions.EffectsQuestion) -> Answer:
        """How far the target's logit really falls when each neuron alone is silenced at its token.

        Each takes a pass through the model, so the answer may cover only the first few. The page asks for the rest.
        """
        trace = self._trace(question.text)
        target = self._target(trace, question.target)
        logit, effects = self._attributions(question.text, target).logit, list[float]()
        deadline = monotonic() + _MEASURING_SECONDS
        for neuron in question.neurons:
            _check_position(trace, neuron.position)
            site = Site(self._layer(neuron.layer, neuron.index).name, neuron.index, neuron.position)
            effects.append(logit - silenced_logit(self._model, trace.ids, target, site))
            if monotonic() > deadline:
                break
        return {"effects": effects}

    def experts(self, question: questions.ExpertsQuestion) -> Answer:
        trace, layer = self._trace(question.text), self._layer(question.layer)
        indices, weights = layer.experts(trace.inputs[layer.name])
        tokens = self._words.in_context(trace.ids)
        return {"layer": layer.name, "tokens": tokens, "indices": indices.tolist(), "weights": weights.tolist()}

    def neuron(self, question: questions.NeuronQuestion) -> Answer:
        trace, layer = self._trace(question.text), self._layer(question.layer, question.index)
        x = trace.inputs[layer.name]
        scalings = self._readout.scalings(layer.name, layer.output(x[-1]), trace.final)
        # The output matrix may be padded with rows that are no token.
        logits = self._readout.logits(scalings, layer.writes(question.index))[: self._words.count]
        count = min(_PROMOTED, len(logits))
        return {
            "layer": layer.name,
            "index": question.index,
            "expert": layer.expert_of(question.index),
            "tokens": self._words.in_context(trace.ids),
            "activations": layer.activations(x, [question.index])[:, 0].tolist(),
            "promotes": self._words.each(logits.topk(count).indices.tolist()),
            "suppresses": self._words.each(logits.topk(count, largest=False).indices.tolist()),
        }

    def outcome(self, question: questions.OutcomeQuestion) -> Answer:
        """The prediction and the continuation, without the edits and with them."""
        text, trace = question.text, self._trace(question.text)
        target = self._target(trace, question.target)
        scales: Scales = {}
        for edit in question.edits:
            _check_position(trace, edit.position)
            scales.setdefault((self._layer(edit.layer, edit.index).name, edit.position), {})[edit.index] = edit.scale
        original = self._ranking(text, trace.probabilities, target)
        original["continuation"] = self._original_continuation(text)
        edited = None
        if scales:
            with ExitStack() as edits:
                for (layer, position), factors in scales.items():
                    positions = None if position is None else [position]
                    edits.enter_context(remote_of(self._model).edit(layer, scale=factors, positions=positions))
                probabilities, continuation = self._probabilities(trace.ids), self._continuation(text)
            edited = {**self._ranking(text, probabilities, target), "continuation": continuation}
        python = script(self._origin, text, target, self._words.text([target]), scales, question.by == "attribution")
        return {"text": text, "original": original, "edited": edited, "python": python}

    def _run(self, text: str) -> Trace:
        ids, taken = self._words.ids(text), dict[str, Tensor]()

        def keep(name: str, _: object, given: tuple[Tensor, ...]) -> None:
            taken[name] = given[0].reshape(len(ids), -1).clone()

        watched = {layer: self._model.get_submodule(path) for layer, path in self._paths.items()}
        with ExitStack() as hooks:
            for name, module in (watched | {"final": self._readout.final_norm}).items():
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, name)))
            probabilities = self._probabilities(ids)
        final = taken.pop("final")[-1]
        return Trace(ids, taken, final, probabilities)

    def _probabilities(self, ids: list[int]) -> Tensor:
        with torch.no_grad():
            logits: Tensor = self._model(input_ids=torch.tensor([ids])).logits
        return logits[0, -1].softmax(-1)

    def _attribute(self, text: str, target: int) -> Attributions:
        return Attributions(self._model, self._trace(text).ids, target)

    def _log_probability(self, ids: list[int], following: list[int]) -> float:
        following = following[:NEW_TOKENS]  # The model's context has room for no more.
        with torch.no_grad():
            logits = self._model(input_ids=torch.tensor([ids + following[:-1]])).logits[0, len(ids) - 1 :]
        return float(logits.log_softmax(-1)[range(len(following)), following].sum())

    def _next_token_label(self, text: str, token: int) -> str:
        """A token that only begins a character is shown with the one that the model would go on to finish."""
        context, ids = self._trace(text).ids[-_GUESSING_CONTEXT:], [token]
        while len(ids) < 4 and self._words.ends_inside_character(ids):  # UTF-8 has up to four bytes a character.
            ids.append(int(self._probabilities(context + ids).argmax()))
        return self._words.in_context(ids, "as in")[0]

    def _continuation(self, text: str) -> str:
        ids = torch.tensor([self._words.ids(text)])
        whole = self._model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **GREEDY)
        return self._words.text(whole[0, ids.shape[1] :].tolist())

    def _ranking(self, text: str, probabilities: Tensor, target: int) -> Answer:
        def entry(number: int) -> Answer:
            return {"id": number, "token": self._label(text, number), "probability": float(probabilities[number])}

        likeliest = probabilities.topk(min(_LIKELIEST, len(probabilities))).indices.tolist()
        return {"target": entry(target), "likeliest": [entry(number) for number in likeliest]}

    def _pushes_of(self, layer: ServedLayer, trace: Trace, target: int) -> Answer:
        x = trace.inputs[layer.name][-1]
        output = layer.output(x)
        direction = self._readout.direction(self._readout.scalings(layer.name, output, trace.final), target)
        indices, activations, pushes = layer.pushes(x, direction)
        neurons = [
            {
                "layer": layer.name,
                "index": indices[place],
                "expert": layer.expert_of(indices[place]),
                "activation": float(activations[place]),
                "push": float(pushes[place]),
            }
            for place in _strongest(pushes)
        ]
        return {"name": layer.name, "push": float(output @ direction), "neurons": neurons}

    def _target(self, trace: Trace, target: int | None) -> int:
        if target is not None and target >= (count := len(trace.probabilities)):
            raise ValueError(f"There is no token {target}. This model has tokens 0 to {count - 1}.")
        return int(trace.probabilities.argmax()) if target is None else target

    def _layer(self, name: str, neuron: int = 0) -> ServedLayer:
        if name not in self._layers:
            raise ValueError(f"There is no layer {name}. This model has layers {describe_layers(list(self._layers))}.")
        if neuron >= (count := self._layers[name].d_hidden):
            raise ValueError(f"There is no neuron {neuron} in layer {name}. It has neurons 0 to {count - 1}.")
        return self._layers[name]


def _check_position(trace: Trace, position: int | None) -> None:
    if position is not None and position >= (count := len(trace.ids)):
        raise ValueError(f"There is no token at position {position}. This text has positions 0 to {count - 1}.")


def _strongest(pushes: Tensor) -> list[int]:
    """The places of the largest positive pushes and then of the largest negative ones, in falling order."""
    order = pushes.argsort(descending=True, stable=True).tolist()
    positive = [place for place in order[:_NEURONS_FOR] if pushes[place] > 0]
    return positive + [place for place in order[-_NEURONS_AGAINST:] if pushes[place] < 0]
