"""Finds a GGUF model's row of the family table, and gives that row the file's settings and names."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ffnserve_ir.routing import Routing

from ..families.family import Config, Family, Gguf, Projections, Setting, setting
from ..families.table import FAMILIES, family_of
from ..sources.files import CheckpointError

# Keys are named here without the architecture in front. These give sizes, which are taken from the tensors.
_SIZES = r"(expert_(shared_)?)?feed_forward_length|embedding_length|leading_dense_block_count|interleave_moe_layer_step"
# And these concern other parts of the model.
_ELSEWHERE = (
    r"(attention|rope|ssm|shortconv|classifier)\..*|context_length|vocab_size|embedding_scale|embedding_length_out"
    r"|(attn_|final_)logit_softcapping|logit_scale|full_attention_interval|pooling_type|tensor_data_layout"
    r"|n_deepstack_layers|deepstack_mapping|decoder_start_token_id|use_parallel_residual"
)
_ROUTING = {
    "scoring": "expert_gating_func",
    "renormalise": "expert_weights_norm",
    "scale": "expert_weights_scale",
    "groups": "expert_group_count",
    "top_groups": "expert_group_used_count",
}
_SCORINGS = {1: "softmax", 2: "sigmoid"}
# DeepSeek-V2 and V3 choose among their experts in groups, which converters once left out.
_GROUPED = (("deepseek2", 160), ("deepseek2", 256))
_GEMMA4_NORMS = {
    "router_input": "ffn_gate_inp.scale",
    "routed_input": "pre_ffw_norm_2.weight",
    "routed_output": "post_ffw_norm_2.weight",
    "shared_input": "ffn_norm.weight",
    "shared_output": "post_ffw_norm_1.weight",
}


class _Settings:
    """An architecture's keys. Each is taken once, so that those which are left can be refused."""

    def __init__(self, settings: Config, architecture: str, label: str) -> None:
        self.left, self._start, self._label = dict(settings), f"{architecture}.", label

    def take(self, key: str, default: float | None = None) -> Any:
        value = self.left.pop(key, default)
        if not isinstance(value, float | int) or not 0 <= value < 1 << 32:
            raise CheckpointError(f"{self._label} needs one number, not below 0, for {self._start}{key}")
        return value

    def refusal(self, key: str, why: str) -> CheckpointError:
        return CheckpointError(f"{self._label} sets {self._start}{key}, {why}")


def describe(architecture: str, keys: Config, tensors: Collection[str], label: str) -> tuple[dict[str, Any], Family]:
    """A transformers config with every setting of the FFNs, and its row under GGUF's names."""
    within_layers = {re.sub(r".*blk\.\d+\.", "", name) for name in tensors}
    model_type, column = _row(architecture, within_layers, label)
    settings, row = _Settings(keys, architecture, label), FAMILIES[model_type]
    config: dict[str, Any] = {"model_type": model_type}
    depth = settings.take("block_count") - settings.take("nextn_predict_layers", 0)
    if not isinstance(depth, int) or depth < 1:
        raise settings.refusal("block_count", "which leaves it no layers")
    for stack in row.stacks:  # A family's own key for the depth, where it has one, is the default of the usual one.
        own = (
            stack.depth.default if stack.name != "decoder" and isinstance(stack.depth.default, Setting) else stack.depth
        )
        config[str(own.key)] = settings.take("decoder_block_count", depth) if stack.name == "decoder" else depth
    epsilons = [f"attention.layer_norm_{kind}epsilon" for kind in (("rms_", "") if row.norm == "rms" else ("", "rms_"))]
    config[str(row.eps.key)] = settings.take(next((key for key in epsilons if key in settings.left), epsilons[0]))
    if isinstance(row.bias, Setting):
        config[str(row.bias.key)] = "ffn_up.bias" in within_layers
    if isinstance(row.residual_scale, Setting):
        config[str(row.residual_scale.key)] = settings.take("residual_scale", 0) or 1.0
    config |= {key: settings.take(theirs, 0) for key, theirs in column.keys.items()}
    config |= {key: setting(dict.fromkeys(within_layers, True), value) for key, value in column.fixed.items()}
    experts = settings.take("expert_count", 0)
    config["num_local_experts"] = experts or None
    family = family_of(config, label)
    if (architecture, experts) in _GROUPED and _ROUTING["groups"] not in settings.left:
        raise CheckpointError(
            f"{label} has no {architecture}.{_ROUTING['groups']}, though DeepSeek routes its {experts} experts in "
            "groups; take a file from a newer converter"
        )
    config |= _routing(settings, family, config, experts)
    for key in settings.left:
        if not re.fullmatch(f"{_SIZES}|{_ELSEWHERE}", key):
            raise settings.refusal(key, "which may change what its FFNs compute and is not implemented")
    return config, _renamed(family, column, within_layers)


def _row(architecture: str, tensors: set[str], label: str) -> tuple[str, Gguf]:
    columns = {name: row.gguf for name, row in FAMILIES.items() if row.gguf}
    found = [
        name for name, each in columns.items() if each.architecture == architecture and each.sign in {None, *tensors}
    ]
    if not found:
        supported = ", ".join(dict.fromkeys(each.architecture for each in columns.values()))
        raise CheckpointError(f"{label} has the architecture {architecture!r}; supported are {supported}")
    model_type = max(found, key=lambda name: bool(columns[name].sign))
    return model_type, columns[model_type]


def _routing(settings: _Settings, family: Family, config: Config, experts: int) -> dict[str, Any]:
    """The config's keys for routing. What the row or the architecture fixes, the file must not contradict."""
    stated = {field: settings.take(key) for field, key in _ROUTING.items() if key in settings.left}
    stated = {field: value for field, value in stated.items() if value or field == "renormalise"}  # 0 means unset.
    top_k, shared = settings.take("expert_used_count", 0), settings.left.get("expert_shared_count")
    found = {} if shared is None else {"n_shared_experts": settings.take("expert_shared_count")}
    if not (mixture := family.mixture) or not experts:
        return {}
    if "scoring" in stated:
        stated["scoring"] = _SCORINGS.get(stated["scoring"], f"number {stated['scoring']}")
    found[str(mixture.top_k.key)], unset = top_k, Routing(renormalise=False)
    rule = {**mixture.routing, **mixture.methods.get(str(setting(config, mixture.method)), {})}
    for field, key in _ROUTING.items():
        value = rule.get(field, getattr(Routing(), field))
        if isinstance(value, Setting) and value.key not in config:
            found[str(value.key)] = stated.get(field, getattr(unset, field))
        elif stated.get(field, own := setting(config, value)) != own:
            raise settings.refusal(key, f"so its {field} is {stated[field]}; only {own} is implemented for it")
    return found


def _renamed(family: Family, column: Gguf, tensors: set[str]) -> Family:
    """The converter has put outputs first, split what was interleaved, and added any 1 to the norms' weights."""

    def projections(ending: str) -> Projections:
        return Projections(*(f"ffn_{role}{ending}" for role in Projections._fields))

    dense = projections("")
    if family.projections and not family.projections[0].gate:
        dense = dense._replace(gate=None)
    elif column.is_fused:
        dense = dense._replace(gate=dense.up)
    if mixture := family.mixture:
        fused = Projections("ffn_gate_up_exps", "ffn_down_exps", gate="ffn_gate_up_exps")
        mixture = replace(
            mixture,
            routers=("ffn_gate_inp",),
            experts=(projections("_exps"), fused),
            choice_bias=mixture.choice_bias and "exp_probs_b.bias",
            shared=mixture.shared and projections("" if mixture.norms else "_shexp"),
            shared_gate=mixture.shared_gate and "ffn_gate_inp_shexp",
            has_module=False,
            norms={place: _GEMMA4_NORMS[place] for place in mixture.norms},
            expert_scales=mixture.expert_scales and "ffn_down_exps.scale",
            transposed=False,
            interleaved=False,
        )
    input_norm = next((name for name in column.input_norms if f"{name}.weight" in tensors), column.input_norms[0])
    return replace(
        family,
        stacks=tuple(stack._replace(path=f"{stack.name[:3]}.blk.{{}}".lstrip(".")) for stack in family.stacks),
        projections=(dense,) if family.projections else (),
        mixture=mixture,
        input_norm=family.input_norm and input_norm,
        output_norm=family.output_norm and "post_ffw_norm",
        final_norm=column.final_norm,
        output_scale=family.output_scale and "layer_output_scale.weight",
        transposed=False,
        norm_offset=0.0,
    )
