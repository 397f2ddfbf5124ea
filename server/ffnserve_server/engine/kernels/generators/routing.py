"""Chooses each token's experts from its logits, by the layer's rule. A task is one token."""

import math

from ffnserve_ir.routing import Routing

from ..activations import exp, sigmoid
from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.values import F32, Pointer, Value
from .rows import softmax_row

# A token's scratch space has this many rows, each with a value for every expert.
SCRATCH_ROWS = 4


def choose_experts(
    code: Code, tasks: Tasks, logits: Rows, scratch: Rows, choices: Rows, rule: Routing, choice_bias: Pointer | None
) -> None:
    """Writes each chosen expert's number and then its weight, heaviest first.

    If a logit has overflowed, the weights are NaN, and the numbers are still those of experts that exist.
    """
    experts, top_k = logits.width, choices.width // 2
    for token in code.range(tasks.first, tasks.last):
        row = logits.at(token)
        scores, merits, first_spare, second_spare = (scratch.at(token) + experts * n for n in range(SCRATCH_ROWS))
        _score(code, rule, row, scores, experts)
        overflow = code.variable(code.constant(0, F32, code.lanes))
        for span in code.spans(experts):
            overflow.set(span.load(row).fma(0, overflow))
            # Where only the order counts, logits serve: they do not saturate into ties.
            merit = span.load(row if choice_bias is None and rule.group_best == 1 else scores)
            span.store(merits, merit if choice_bias is None else merit + span.load(choice_bias))
        if rule.top_groups < rule.groups:
            _drop_groups(code, rule, merits, experts, first_spare, second_spare)

        numbers, weights, total = first_spare, second_spare, code.variable(code.constant(1e-20, F32))
        for slot in code.range(0, top_k):
            expert, merit = _take_largest(code, merits, experts)
            is_mixer = rule.scoring == "sparse_mixer"
            weight = _mixer_weight(code, rule, merit, merits, experts) if is_mixer else scores[expert]
            numbers[slot], weights[slot] = expert.to(F32), weight
            total.set(total + weight)
        for slot in code.range(0, top_k):
            weights[slot] = (weights[slot] / total if rule.renormalise else weights[slot]) * rule.scale
        for place in code.range(0, top_k):
            slot, weight = _take_largest(code, weights, top_k)
            choices.at(token)[place * 2] = numbers[slot]
            choices.at(token)[place * 2 + 1] = weight + overflow.fold("add")


def _score(code: Code, rule: Routing, logits: Pointer, scores: Pointer, experts: Value) -> None:
    if rule.scoring == "softmax":
        return softmax_row(code, logits, scores, experts)
    for span in code.spans(experts):
        span.store(scores, sigmoid(span.load(logits)))


def _drop_groups(code: Code, rule: Routing, merits: Pointer, experts: Value, members: Pointer, totals: Pointer) -> None:
    """Gives minus infinity to the members of all but the best groups. `members` and `totals` are scratch space."""
    size = experts // rule.groups
    for group in code.range(0, rule.groups):
        for span in code.spans(size):
            span.store(members, span.load(merits + group * size))
        totals[group] = 0.0
        for _ in code.range(0, rule.group_best):
            totals[group] = _take_largest(code, members, size)[1] + totals[group]
    for _ in code.range(0, rule.top_groups):
        _take_largest(code, totals, code.constant(rule.groups))
    for expert in code.range(0, experts):
        with code.when(totals[expert // size] > -math.inf):
            merits[expert] = -math.inf


def _mixer_weight(code: Code, rule: Routing, winner: Value, rivals: Pointer, experts: Value) -> Value:
    """The winner's softmax share among itself and the logits just below it. Those that have won are minus infinity."""
    total = code.variable(code.constant(0, F32, code.lanes))
    for span in code.spans(experts):
        rival = span.load(rivals)
        is_far = rival.like(winner) - rival > rival.apply("fabs").apply("maxnum", winner) * (2 * rule.jitter)
        total.set(total + span.inside(rival.like(0).where(is_far, exp(rival - winner))))
    return code.constant(1, F32) / (total.fold("add") + 1)


def _largest(code: Code, values: Pointer, count: Value) -> Value:
    """The place of the largest value. Of equal ones it is the first."""
    place, largest = code.variable(0), code.variable(values[0])
    for index in code.range(1, count):
        is_larger = values[index] > largest
        place.set(index.where(is_larger, place))
        largest.set(values[index].where(is_larger, largest))
    return place.now()


def _take_largest(code: Code, values: Pointer, count: Value) -> tuple[Value, Value]:
    """The place of the largest value, and that value. It leaves minus infinity there."""
    place = _largest(code, values, count)
    value = values[place]
    values[place] = -math.inf
    return place, value
