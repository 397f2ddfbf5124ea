"""The operations of a graph. Each says what it gives for its inputs, and whether it mixes tokens.

A value has one row of float32 for each token. An operation names its tensors, and a tensor `NAME.bias` applies wherever
it exists. Kernels check no bounds, so `result` must refuse any inputs that do not fit.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from .functions import FUNCTIONS
from .routing import Routing
from .weight_formats import FORMATS, Precision


class Type(NamedTuple):
    """Within a mixture, a value has `pairs` rows for each token: one for each expert that the token chose."""

    width: int
    pairs: int = 0
    experts: int = 0  # This is set for such a value, and for the choices themselves.
    is_constant: bool = False
    is_pooled: bool = False  # It then has one row for each sequence.

    @property
    def token_values(self) -> int:
        return self.width * (self.pairs or 1)


@dataclass(frozen=True)
class Operation:
    # A setting that a reader does not know would change the answer, so a manifest with one is refused.
    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}

    @property
    def mixes_tokens(self) -> bool:
        return False

    @property
    def hides_overflow(self) -> bool:
        return True

    def result(self, *inputs: Type) -> Type:
        """Most operations take one value, and give another like it. Raises ValueError if the inputs do not fit."""
        return Type(_width(*inputs))


@dataclass(frozen=True)
class Constant(Operation):
    """The vector `tensor` or, without one, a number. Only `Elementwise` takes it."""

    value: float = 0.0
    tensor: str | None = None
    width: int = 1
    hides_overflow = False

    def result(self, *inputs: Type) -> Type:
        _require(not inputs and (self.tensor is not None or self.width == 1))
        return Type(self.width, is_constant=True)


@dataclass(frozen=True)
class Elementwise(Operation):
    """One of FUNCTIONS. An argument of width 1 stands for itself in every channel."""

    function: str

    @property
    def hides_overflow(self) -> bool:
        return FUNCTIONS[self.function].hides_overflow

    def result(self, *inputs: Type) -> Type:
        _require(self.function in FUNCTIONS and len(inputs) == FUNCTIONS[self.function].arguments)
        width = max(each.width for each in inputs)
        (kind,) = {each._replace(width=width) for each in inputs if not each.is_constant}
        _require(all(each.width in (1, width) for each in inputs) and bool(kind.pairs) == bool(kind.experts))
        _require(not kind.pairs or all(each.width == (1 if each.is_constant else width) for each in inputs))
        return kind


@dataclass(frozen=True)
class Linear(Operation):
    """x W' + b. Given `Route`'s choices too, it uses each chosen expert's matrix, and gives a row for each pair.

    With `weigh`, x is first multiplied by the expert's weight. A device may multiply in a lower `precision`.
    """

    weight: str
    outputs: int
    precision: Precision = "fp32"
    weigh: bool = False
    transposed: bool = False  # It is then x W, with no bias, and `outputs` counts the matrix's inputs.

    @property
    def hides_overflow(self) -> bool:
        return FORMATS[self.precision].is_quantised  # Its inputs are rounded to integers.

    def result(self, *inputs: Type) -> Type:
        if len(inputs) != 2:
            _require(_width(*inputs) > 0 and not self.weigh)
            return Type(self.outputs)
        x, choices = inputs
        pairs = _pairs(choices, x.width)
        _require(x == Type(x.width) or (x == pairs and not self.weigh))
        return pairs._replace(width=self.outputs)


@dataclass(frozen=True)
class Norm(Operation):
    """LayerNorm or RMSNorm, times the tensor `weight.weight` if it has one."""

    kind: Literal["layer", "rms"]
    eps: float
    weight: str | None = None


@dataclass(frozen=True)
class Sum(Operation):
    """The sum of each row, or of each pair."""

    hides_overflow = False

    def result(self, *inputs: Type) -> Type:
        _require(len(inputs) == 1 and (inputs[0].pairs > 0 or _width(*inputs) > 0))
        return inputs[0]._replace(width=1)


@dataclass(frozen=True)
class Softmax(Operation):
    log: bool = False


@dataclass(frozen=True)
class Slice(Operation):
    start: int
    stop: int

    def result(self, *inputs: Type) -> Type:
        _require(0 <= self.start < self.stop <= _width(*inputs))
        return Type(self.stop - self.start)


@dataclass(frozen=True)
class Concat(Operation):
    hides_overflow = False

    def result(self, *inputs: Type) -> Type:
        return Type(sum(map(_width, inputs)))


@dataclass(frozen=True)
class TopK(Operation):
    """Keeps the `keep` values of greatest size in each of a row's equal groups, and zeroes the rest."""

    keep: int
    groups: int = 1

    def result(self, *inputs: Type) -> Type:
        width = _width(*inputs)
        _require(self.groups > 0 and width % self.groups == 0 and 0 < self.keep <= width // self.groups)
        return Type(width)


@dataclass(frozen=True)
class Route(Operation):
    """From logits to choices: each chosen expert's number and then its weight, heaviest first."""

    top_k: int
    routing: Routing
    choice_bias: str | None = None  # This tensor is there if the rule asks for one.
    hides_overflow = False

    def result(self, *inputs: Type) -> Type:
        self.routing.check(experts := _width(*inputs), self.top_k)
        _require(self.routing.choice_bias == (self.choice_bias is not None))
        return Type(2 * self.top_k, experts=experts)


@dataclass(frozen=True)
class Dispatch(Operation):
    """From rows and choices, each token's row for each of its pairs. With `weigh`, it is times the expert's weight."""

    weigh: bool = False
    hides_overflow = False

    def result(self, *inputs: Type) -> Type:
        x, choices = inputs
        return _pairs(choices, _width(x))


@dataclass(frozen=True)
class Combine(Operation):
    """From pairs and choices, the sum of each token's pairs. With `weigh`, each counts by its expert's weight."""

    weigh: bool = True
    hides_overflow = False

    def result(self, *inputs: Type) -> Type:
        x, choices = inputs
        _require(x == _pairs(choices, x.width))
        return Type(x.width)


@dataclass(frozen=True)
class Spread(Operation):
    """From pairs and choices, a row with a place for every expert. Those that were not chosen have zeros."""

    hides_overflow = False

    def result(self, *inputs: Type) -> Type:
        x, choices = inputs
        _require(x == _pairs(choices, x.width))
        return Type(x.width * x.experts)


@dataclass(frozen=True)
class Spatial(Operation):
    """gMLP's W x + b, where W is [length, length] and mixes tokens. A shorter sequence uses its top-left corner."""

    weight: str
    length: int
    precision: Precision = "fp32"
    mixes_tokens, hides_overflow = True, False


@dataclass(frozen=True)
class Attention(Operation):
    """One head, from its queries, keys and values."""

    scale: float
    causal: bool = False
    mixes_tokens = True

    def result(self, *inputs: Type) -> Type:
        query, key, value = map(_width, inputs)
        _require(query == key)
        return Type(value)


@dataclass(frozen=True)
class Positions(Operation):
    """Each token's row of `tensor`, which is [length, width], by its place in its sequence."""

    tensor: str
    length: int
    width: int
    mixes_tokens, hides_overflow = True, False

    def result(self, *inputs: Type) -> Type:
        _require(not inputs)
        return Type(self.width)


@dataclass(frozen=True)
class Pool(Operation):
    """One row for each sequence, from its real tokens."""

    kind: Literal["sum", "mean", "max", "first", "last"]
    mixes_tokens = True

    def result(self, *inputs: Type) -> Type:
        return Type(_width(*inputs), is_pooled=True)


@dataclass(frozen=True)
class Edit(Operation):
    """Applies a request's edits to these neurons, which begin at `first` of the layer's `total`. Pairs take choices."""

    first: int
    total: int
    offsets: bool = True  # A gradient takes only the factors.
    hides_overflow = False

    def result(self, *inputs: Type) -> Type:
        x, *choices = inputs
        _require(x == (_pairs(choices[0], x.width) if choices else Type(x.width)))
        return x


@dataclass(frozen=True)
class Read(Operation):
    """The neurons that a request chose, each as its index and its value. Nothing can follow it."""


@dataclass(frozen=True)
class Opaque(Operation):
    """An ONNX model from `x`, and perhaps `skip`, to `y`. If it mixes tokens, it may take `mask` too."""

    file: str
    outputs: int
    cpu_file: str | None = None  # A CPU runs this in its place: it has no bf16, and its sigmoid loses small values.
    takes_sequences: bool = False
    equal_lengths: bool = False  # Padding might reach its answers, so a batch's sequences must have one length.
    pools: bool = False

    @property
    def mixes_tokens(self) -> bool:
        return self.takes_sequences

    def result(self, *inputs: Type) -> Type:
        _require(1 <= len(list(map(_width, inputs))) <= 2 and (self.takes_sequences or not self.pools))
        return Type(self.outputs, is_pooled=self.pools)


OPERATIONS = {kind.__name__.lower(): kind for kind in Operation.__subclasses__()}


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("its settings do not fit its inputs")


def _width(*inputs: Type) -> int:
    """The width of the only input, which must be a plain row for each token."""
    _require(len(inputs) == 1 and inputs[0] == Type(inputs[0].width))
    return inputs[0].width


def _pairs(choices: Type, width: int) -> Type:
    _require(choices.experts > 0 and not choices.pairs)
    return Type(width, choices.width // 2, choices.experts)
