"""What plain PyTorch says of a whole transformers model, by hooks and autograd. None of ffnserve computes here."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tests.judges import judged_layers

_DOWN = ("down_proj", "c_proj", "fc2", "fc_out", "dense_4h_to_h", "w2", "output_linear")


class Plain:
    def __init__(self, source):
        kind = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
        self.model = kind.from_pretrained(source, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.layers = judged_layers(self.model)
        self.model.requires_grad_(False)
        for *_, mlp_end in self.layers.values():
            mlp_end.requires_grad_(True)

    def ids(self, text):
        return self.tokenizer(text, return_tensors="pt")["input_ids"]

    @torch.no_grad()
    def probabilities(self, text):
        return self.model(self.ids(text)).logits[0, -1].softmax(-1)

    @torch.no_grad()
    def continued(self, text):
        """The text and its next twelve tokens, each the likeliest, with no cache."""
        ids, ends = self.ids(text), self.model.generation_config.eos_token_id
        for _ in range(12):
            ids = torch.cat([ids, self.model(ids).logits[:, -1:].argmax(-1)], 1)
            if ids[0, -1] in torch.tensor(ends or []):
                break
        return self.tokenizer.decode(ids[0], clean_up_tokenization_spaces=False)

    def downs(self, layer, of=lambda weight: weight.data):
        """Views of the layer's down projections, [neurons, d_model] each, in the order of the neurons."""
        found, mlp_end = [], self.layers[layer][3]
        is_projection = isinstance(mlp_end, torch.nn.Linear)
        for name, weight in sorted(mlp_end.named_parameters(), key=lambda named: "shared" in named[0]):
            if name == "experts.down_proj":
                is_transposed = self.model.config.get_text_config().model_type in ("gpt_oss", "llama4_text")
                found += list(of(weight) if is_transposed else of(weight).mT)
            elif name.endswith("weight") and (is_projection or name.split(".")[-2] in _DOWN):
                owner = mlp_end.get_submodule(name.rpartition(".")[0])
                found.append(of(weight) if isinstance(owner, Conv1D) else of(weight).T)
        return found

    def writes(self, layer, index):
        for down in self.downs(layer):
            if index < len(down):
                return down[index]
            index -= len(down)
        raise IndexError(index)

    @contextmanager
    def scaled(self, edits):
        """Scaling a neuron is scaling what it writes."""
        rows = [self.writes(edit["layer"], edit["index"]) for edit in edits]
        kept = [row.clone() for row in rows]
        for row, edit in zip(rows, edits, strict=True):
            row *= edit["scale"]
        try:
            yield
        finally:
            for row, before in zip(rows, kept, strict=True):
                row.copy_(before)

    @torch.no_grad()
    def seen_by(self, module, text):
        """Its first input and its output."""
        seen = []
        with module.register_forward_hook(lambda _, given, output: seen.extend([given[0], output])):
            self.model(self.ids(text))
        return seen

    def pushes(self, text, target):
        """{layer: (its push, each neuron's)}, as value times gradient where only the residual stream has one."""
        outputs = {}

        def keep(layer, output):
            outputs[layer] = output[0] if isinstance(output, tuple) else output
            outputs[layer].retain_grad()
            return None if isinstance(output, tuple) else output.clone()  # Falcon adds to it in place.

        self.model.zero_grad()
        with self._direct_way_only() as hooks:
            for layer, (*_, mlp_end) in self.layers.items():
                hooks.enter_context(mlp_end.register_forward_hook(lambda *seen, layer=layer: keep(layer, seen[2])))
            logits = self.model(self.ids(text)).logits[0, -1]
            (logits[target] - logits.mean()).backward()
        neurons = {layer: torch.cat(self.downs(layer, lambda w: w.data * w.grad)).sum(1) for layer in self.layers}
        return {layer: ((y.data * y.grad).sum().item(), neurons[layer]) for layer, y in outputs.items()}

    def attributions(self, text, target):
        """{layer: [tokens, neurons]}: activation times gradient, by autograd through the whole model.

        What a neuron writes, times that vector's gradient, is the same product, and is found alike for any expert.
        """
        outputs, found = {}, {}

        def keep(layer, output):
            outputs[layer] = output[0] if isinstance(output, tuple) else output
            return None if isinstance(output, tuple) else output.clone()  # Falcon adds to it in place.

        with ExitStack() as hooks:
            for layer, (*_, mlp_end) in self.layers.items():
                hooks.enter_context(mlp_end.register_forward_hook(lambda *seen, layer=layer: keep(layer, seen[2])))
            logit = self.centred_logit(text, target)
        gradients = torch.autograd.grad(logit, list(outputs.values()), retain_graph=True)
        for (layer, y), gradient in zip(outputs.items(), gradients, strict=True):
            weights, rows = list(self.layers[layer][3].parameters()), []
            for share in (y * gradient).sum(-1).flatten():
                self.model.zero_grad()
                share.backward(inputs=weights, retain_graph=True)
                downs = self.downs(layer, lambda w: w.data * (0 if w.grad is None else w.grad))
                rows.append(torch.cat(downs).sum(1))
            found[layer] = torch.stack(rows)
        return found

    def centred_logit(self, text, target):
        logits = self.model(self.ids(text)).logits[0, -1]
        return logits[target] - logits.mean()

    @torch.no_grad()
    def effect(self, text, target, layer, index, position):
        """How far the centred logit falls when one token gets the output of the MLP without that neuron."""
        mlp_end = self.layers[layer][3]
        with self.scaled([{"layer": layer, "index": index, "scale": 0}]):
            _, without = self.seen_by(mlp_end, text)

        def patch(_, __, output):
            output[0, position] = without[0, position]

        before = self.centred_logit(text, target)
        with mlp_end.register_forward_hook(patch):
            return (before - self.centred_logit(text, target)).item()

    @torch.no_grad()
    def promotes(self, text, layer, index):
        """[vocabulary]: how the logits move when the layer adds this neuron's vector, on the direct way."""
        amount = torch.zeros((), requires_grad=True)

        def add(_, __, output):
            return output + amount * self.writes(layer, index)

        with torch.enable_grad(), self._direct_way_only(), self.layers[layer][3].register_forward_hook(add):
            logits = self.model(self.ids(text)).logits[0, -1]
            # The gradient with respect to `amount` is linear in `dual`, so a second pass gives the whole derivative.
            dual = torch.zeros_like(logits, requires_grad=True)
            (along,) = torch.autograd.grad(logits, amount, dual, create_graph=True)
            return torch.autograd.grad(along, dual)[0][: len(self.tokenizer)]

    @contextmanager
    def _direct_way_only(self):
        """No gradient enters attention or an MLP, passes through a norm's divisor, or meets a cap on the logits."""
        with ExitStack() as hooks:
            config = self.model.config.get_text_config()
            if getattr(config, "final_logit_softcapping", None):
                hooks.enter_context(mock.patch.object(config, "final_logit_softcapping", None))
            for layer, *_ in self.layers.values():
                for child in layer.children():
                    if any(True for _ in child.parameters()) and not _is_norm(child):
                        hooks.enter_context(child.register_forward_pre_hook(_detached, with_kwargs=True))
            for module in filter(_is_norm, self.model.modules()):
                hooks.enter_context(module.register_forward_hook(_with_fixed_divisor))
            yield hooks


def _is_norm(module):
    return "Norm" in type(module).__name__ and "Gated" not in type(module).__name__


def _detached(_, given, named):
    if given:
        return (given[0].detach(), *given[1:]), named
    return given, named | {"hidden_states": named["hidden_states"].detach()}


def _with_fixed_divisor(norm, given, output):
    x, bias = given[0], norm.forward(torch.zeros_like(given[0])).detach()
    x = x if "RMS" in type(norm).__name__ else x - x.mean(-1, keepdim=True)
    eps = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    divisor = (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return (output - bias) * divisor / divisor.detach() + bias
