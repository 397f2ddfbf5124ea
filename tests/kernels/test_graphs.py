"""Random graphs and gMLPs on both backends, against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ffnserve_export.frontends.blocks import convert_gmlp
from ffnserve_export.frontends.converter import Options
from ffnserve_ir import operations as ops
from ffnserve_ir.graph import GraphBuilder
from ffnserve_ir.tensors import Tensors
from ffnserve_models import GMLP
from ffnserve_models.blocks.gmlp import GATES
from ffnserve_server.engine import row_errors
from tests.kernels.float64 import FUNCTIONS, evaluate
from tests.kernels.rig import HOST, TARGETS, compiled, in_float64, rigged, run
from tests.support import randomised, rows

BACKENDS = [*(("auto", name) for name in TARGETS), ("onnxruntime", "host")]
UNARY = [name for name, row in ops.FUNCTIONS.items() if row.arguments == 1 and name != "sqrt"]
LENGTH = 9


def random_graph(random, mixes_tokens):
    """Any value may be read again later. Each step keeps values of about size 1, so that fp32 has something to say."""
    builder, tensors = GraphBuilder(width := int(random.choice([3, 16, 33, 70]))), {}
    values, apply = ["x"], builder.apply

    def stored(*shape, scale=1.0, suffix=""):
        name = f"tensor_{len(builder.nodes)}"
        tensors[name + suffix] = (random.standard_normal(shape) * scale).astype("f4")
        return name

    def product(x, outputs, inputs, make):
        name = stored(outputs, inputs, scale=inputs**-0.5, suffix=".weight")
        if random.random() < 0.6:
            stored(outputs, suffix=".bias")
        return builder.add(make(name, outputs), x)

    def linear(x, outputs=None):
        return product(x, outputs or int(random.choice([2, 7, 16, 65])), builder.width(x), ops.Linear)

    def like(x):
        """Another operand: a value of the same width, one of width 1, a vector or a number."""
        fitting = [each for each in values if builder.width(each) == builder.width(x)]
        vector = builder.add(ops.Constant(tensor=stored(builder.width(x)), width=builder.width(x)))
        return [random.choice(fitting), linear(x, builder.width(x)), linear(x, 1), vector, 0.7][random.integers(5)]

    def norm(x):
        name = stored(builder.width(x), suffix=".weight") if random.random() < 0.7 else None
        if name and random.random() < 0.5:
            stored(builder.width(x), suffix=".bias")
        return builder.add(ops.Norm(str(random.choice(["layer", "rms"])), 0.1, name), x)

    def sliced(x):
        start = int(random.integers(builder.width(x)))
        return builder.add(ops.Slice(start, int(random.integers(start, builder.width(x))) + 1), x)

    steps = [
        linear,
        norm,
        sliced,
        lambda x: apply(str(random.choice(UNARY)), x),
        lambda x: apply(str(random.choice(["add", "sub", "mul", "max", "min"])), x, like(x)),
        lambda x: apply("mul", apply("silu", linear(x, 20)), linear(x, 20)),
        lambda x: apply("div", x, apply("sqrt", apply("add", builder.add(ops.Sum(), apply("abs", x)), 1))),
        lambda x: apply("where_above", x, 0, x, apply("mul", x, like(x))),
        lambda x: builder.add(ops.Softmax(bool(random.integers(2))), x),
        lambda x: builder.add(ops.Concat(), x, *map(str, random.choice(values, 2))),
        lambda x: builder.add(ops.TopK(2, 2), linear(x, 14)),
    ]
    if mixes_tokens:
        steps += [
            lambda x: product(x, LENGTH, LENGTH, ops.Spatial),
            lambda x: builder.add(ops.Attention(0.3, bool(random.integers(2))), linear(x, 5), linear(x, 5), x),
        ] * 2
    for _ in range(random.integers(1, 12)):
        values.append(steps[random.integers(len(steps))](str(random.choice(values[-2:]))))
    # The input comes along, so that a row whose result happens to cancel is not judged by its own size.
    output = builder.add(ops.Concat(), values[-1], "x") if random.random() < 0.8 else apply("add", values[-1], 3)
    return builder.finish(output), tensors, width


def check_sequences(layer, expected, lengths, width):
    """The padding is huge, and must reach no real token."""
    x, mask = rows(len(lengths), max(lengths), width), np.arange(max(lengths)) < np.array(lengths)[:, None]
    y = run(layer, np.where(mask[..., None], x, np.float32(1e6)), mask=mask)
    for row, length in enumerate(lengths):
        assert row_errors(y[row, :length], expected(x[row, :length])).max() < 1e-5


@pytest.mark.parametrize(("engine", "target"), BACKENDS)
def test_any_graph_matches_float64(engine, target):
    for seed in range(60 if target == "host" else 12):
        random = np.random.default_rng([seed, list(TARGETS).index(target)])
        graph, tensors, width = random_graph(random, mixes_tokens := seed % 3 == 0)
        with rigged(TARGETS[target], ["first", "last"][seed % 2]):
            layer = compiled(graph, Tensors(tensors), 1 + seed % 4, engine, mixes_tokens)
            if mixes_tokens:
                check_sequences(layer, lambda x, g=graph, t=tensors: evaluate(g, t, x), [LENGTH, 1, 4], width)
            else:
                x = rows(int(random.choice([1, 7, 100])), width)
                assert row_errors(run(layer, x), evaluate(graph, tensors, x)).max() < 1e-5, seed


@pytest.mark.parametrize(("engine", "target"), BACKENDS)
@settings(max_examples=8)
@given(
    st.sampled_from([2, 40, 130]),
    st.lists(st.sampled_from([1, 5, 97, 300, 530]), min_size=1, max_size=3),
    st.sampled_from(GATES),
    st.booleans(),
    st.sampled_from([None, 4, 21]),
    st.integers(1, 3),
)
def test_any_gmlp_matches_float64(engine, target, half, lengths, gate, causal, attention, threads):
    stack = randomised(GMLP(11, 2 * half + 4, max(lengths) + 1, 1, gate, causal, not causal, attention))
    with torch.no_grad(), rigged(TARGETS[target]):
        converted = next(convert_gmlp(stack, Options()))
        layer = compiled(converted.graph, Tensors(converted.converter.tensors), threads, engine, is_sequence=True)
        check_sequences(layer, lambda x: in_float64(stack.double(), x), lengths, 11)


def test_a_sequence_has_the_same_bits_whatever_its_neighbours_its_padding_and_the_threads():
    stack, x = randomised(GMLP(11, 140, 120, attention_dim=8)), rows(3, 120, 11)
    with torch.no_grad(), rigged(HOST):
        converted = next(convert_gmlp(stack, Options()))
        tensors, mask = Tensors(converted.converter.tensors), np.arange(120) < np.array([[120], [99], [3]])
        together = run(
            compiled(converted.graph, tensors, 3, is_sequence=True), np.where(mask[..., None], x, np.nan), mask=mask
        )
        alone = compiled(converted.graph, tensors, is_sequence=True)
        for row, length in enumerate(mask.sum(1)):
            assert np.array_equal(run(alone, x[None, row, :length])[0], together[row, :length])


@pytest.mark.parametrize(("engine", "target"), BACKENDS)
@pytest.mark.parametrize("function", ["sigmoid", "silu", "tanh", "elu", "softplus", "erf"])
def test_each_function_keeps_its_relative_accuracy(engine, target, function):
    sizes = np.concatenate([np.logspace(-12, 0, 200), np.linspace(0, 8, 999), np.arange(8, 80), [1e3]])
    x, builder = np.concatenate([-sizes, sizes]).astype("f4")[:, None], GraphBuilder(1)
    with rigged(TARGETS[target]):
        y = run(compiled(builder.finish(builder.apply(function, "x")), Tensors({}), engine=engine), x)
    np.testing.assert_allclose(y, FUNCTIONS[function](x.astype("f8")), rtol=2e-6, atol=1e-35)


def test_every_function_has_a_form_in_float64():
    assert FUNCTIONS.keys() == ops.FUNCTIONS.keys()


@pytest.mark.parametrize(("engine", "target"), BACKENDS)
def test_pooling_reads_only_real_tokens(engine, target):
    forms = {"sum": np.sum, "mean": np.mean, "max": np.max, "first": lambda x, _: x[0], "last": lambda x, _: x[-1]}
    builder, tensors, lengths = GraphBuilder(21), {"table": rows(9, 21), "head.weight": rows(3, 105)}, [4, 9, 1]
    placed = builder.apply("add", "x", builder.add(ops.Positions("table", 9, 21)))
    pooled = [builder.apply("tanh", builder.add(ops.Pool(kind), placed)) for kind in forms]
    graph = builder.finish(builder.add(ops.Linear("head", 3), builder.add(ops.Concat(), *pooled)))
    x, mask = rows(3, 9, 21, seed=1), np.arange(9) < np.array(lengths)[:, None]
    with rigged(TARGETS[target]):
        y = run(compiled(graph, Tensors(tensors), 3, engine, True), np.where(mask[..., None], x, 1e6), mask=mask)
    real = [(each + tensors["table"])[:length].astype("f8") for each, length in zip(x, lengths, strict=True)]
    expected = np.tanh([np.concatenate([form(each, 0) for form in forms.values()]) for each in real])
    assert y.shape == (3, 1, 3)
    assert row_errors(y, expected @ tensors["head.weight"].T).max() < 1e-5
