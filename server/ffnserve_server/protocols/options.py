"""The query parameters of the inference routes."""

from collections import Counter
from collections.abc import Sized
from typing import Annotated, Literal, Self, TypeVar, cast
from urllib.parse import parse_qsl

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from ffnserve_ir.errors import quoted

from ..core.request import NO_ROWS, Edits, Reading, Request, RequestPart
from ..core.ticket import Ticket
from ..errors import RequestError

# A list in an option may have this many items. More would hold up the loop while they were checked.
MAX_ITEMS = 1 << 17
_MAX_OPTIONS = 32
_DEFAULT_TOP_K = 10
# Options of up to this length are too small to be worth counting.
SHORT_TEXT_BYTES = 512
# As Python objects, options take about this many times the bytes of their text.
_PARSED_FACTOR = 16


def _items(value: object) -> object:
    items = value.split(",", MAX_ITEMS) if isinstance(value, str) else value
    if isinstance(items, Sized) and len(items) > MAX_ITEMS:
        raise ValueError(f"it has more than {MAX_ITEMS} items")
    return items


def _pairs(value: object) -> object:
    items = _items(value)
    return (item.split(":", 2) for item in cast(list[str], items)) if isinstance(value, str) else items


def _once_each(edit: tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
    if len(dict(edit)) < len(edit):
        raise ValueError("it names a neuron twice")
    return edit


Count = Annotated[int, Field(ge=0, lt=1 << 31)]
# Only the first bad item is reported, so the rest are not looked at.
Counts = Annotated[tuple[Count, ...], Field(fail_fast=True), BeforeValidator(_items)]
Edit = Annotated[
    tuple[tuple[Count, Annotated[float, Field(gt=-3.4e38, lt=3.4e38)]], ...],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_pairs),
    AfterValidator(_once_each),
    WithJsonSchema({"type": "string"}),
]


class CommonOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    part: RequestPart = Field(
        "block",
        description="`block` is the whole layer; `mlp` has no norm, scale or residual, and is `up` and then `down`",
    )
    dtype: Literal["float32", "float16", "bfloat16"] | None = Field(
        None, description="The type of raw bytes; float32 unless given"
    )
    lengths: Counts | None = Field(
        None, description="Packed rows are these sequences; in a padded rank-3 body, these are the real lengths"
    )
    fingerprint: str | None = Field(None, description="Answer 409 unless the model still has this fingerprint")
    timeout: float | None = Field(None, gt=0, allow_inf_nan=False, description="A deadline in seconds")

    def request(self, model: str, layer: str | None) -> Request:
        """What these options ask for. It has no rows yet."""
        return Request(
            model=model,
            layer=layer,
            part=self.part,
            rows=NO_ROWS,
            lengths=self.lengths,
            edits=self._edits(),
            reading=self._reading(),
            fingerprint=self.fingerprint,
            timeout=self.timeout,
            backward=self._is_backward(),
        )

    def _is_backward(self) -> bool:
        return False

    def _edits(self) -> Edits:
        return Edits()

    def _reading(self) -> Reading | None:
        return None


class ExpertOptions(CommonOptions):
    def _reading(self) -> Reading:
        return Reading((), 0, experts=True)


class Options(CommonOptions):
    edit: Edit | None = Field(
        None, description="Sets hidden neurons in every token of this request, as in `3:0,17:4.5`"
    )
    scale: Edit | None = Field(None, description="Then multiplies these neurons, as in `3:2`")
    add: Edit | None = Field(None, description="Then adds to these neurons, as in `17:1.5`")

    def _edits(self) -> Edits:
        return Edits(self.edit or (), self.scale or (), self.add or ())


class GradientOptions(Options):
    def _is_backward(self) -> bool:
        return True


class NeuronOptions(Options):
    by: Literal["activation", "attribution"] = Field(
        "activation",
        description="`attribution` is activation times gradient. Each row is then followed by its output's gradient",
    )
    top_k: int | None = Field(None, ge=1, description="The largest by absolute value, descending; 10 unless given")
    neurons: Counts | None = Field(None, min_length=1, description="These neurons, in place of top_k")

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if self.top_k and self.neurons:
            raise ValueError("give either top_k or neurons, not both")
        return self

    def _is_backward(self) -> bool:
        return self.by == "attribution"

    def _reading(self) -> Reading:
        return Reading(self.neurons or (), self.top_k or _DEFAULT_TOP_K)


Kind = TypeVar("Kind", bound=CommonOptions)


def validated(kind: type[Kind], values: dict[str, object]) -> Kind:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = quoted(first["loc"][0]) if first["loc"] else ""
        if first["type"] == "extra_forbidden":
            message = f"there is no option {name}; the options are {', '.join(kind.model_fields)}"
        else:
            message = first["msg"].removeprefix("Value error, ")
            if first["loc"][:1] in (("edit",), ("scale",), ("add",)):
                message += "; write it as 3:0,17:4.5"
            message = f"option {name} has {quoted(first['input'])}: {message}" if name else message
        raise RequestError("bad_option", message) from None


def parse_options(kind: type[Kind], query: bytes) -> Kind:
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise RequestError("bad_option", f"option {quoted(name)} is given {count} times; give it once")
    # With more than this many, some are unknown, and naming the first is enough.
    return validated(kind, dict(pairs[:_MAX_OPTIONS]))


def hold_parsed(text_bytes: int, ticket: Ticket) -> None:
    """Charges the budget for long options, which stay in memory for as long as their request does."""
    if text_bytes > SHORT_TEXT_BYTES:
        ticket.hold(_PARSED_FACTOR * text_bytes)
