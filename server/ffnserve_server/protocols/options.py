"""The query parameters of the inference routes."""

from collections import Counter
from functools import lru_cache
from typing import Annotated, Literal, Self, TypeVar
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

from ..errors import RequestError, quoted
from ..format.manifest import Part

Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Commas = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


def _pairs(value: object) -> object:
    return [item.split(":") for item in value.split(",")] if isinstance(value, str) else value


def _once_each(edit: tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
    if len(dict(edit)) < len(edit):
        raise ValueError("it sets a neuron twice")
    return edit


Edit = Annotated[
    tuple[tuple[Count, Annotated[float, Field(gt=-3.4e38, lt=3.4e38)]], ...],
    Field(min_length=1),
    BeforeValidator(_pairs),
    AfterValidator(_once_each),
    WithJsonSchema({"type": "string"}),
]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    part: Part = Field("block", description="`block` is the whole layer; `mlp` leaves out norms, scale and residual")
    dtype: Literal["float32", "float16", "bfloat16"] | None = Field(
        None, description="The type of raw bytes; float32 unless given"
    )
    lengths: Annotated[tuple[Count, ...], Commas] | None = Field(
        None, description="Packed rows are these sequences; in a padded rank-3 body, these are the real lengths"
    )
    edit: Edit | None = Field(
        None, description="Sets hidden neurons in every token of this request, as in `3:0,17:4.5`"
    )
    fingerprint: str | None = Field(None, description="Answer 409 unless the model still has this fingerprint")
    timeout: float | None = Field(None, gt=0, allow_inf_nan=False, description="A deadline in seconds")


class NeuronOptions(Options):
    top_k: int | None = Field(None, ge=1, description="The largest by absolute value, descending; 10 unless given")
    neurons: Annotated[tuple[Count, ...], Commas] | None = Field(None, description="These neurons, in place of top_k")

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if self.top_k and self.neurons:
            raise ValueError("give either top_k or neurons, not both")
        return self


Kind = TypeVar("Kind", bound=Options)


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
            if first["loc"][:1] == ("edit",):
                message += "; write it as 3:0,17:4.5"
            message = f"option {name} has {quoted(first['input'])}: {message}" if name else message
        raise RequestError("bad_option", message) from None


@lru_cache(maxsize=256)  # Callers repeat themselves, and validation costs as much as a small request.
def parse_options(kind: type[Options], query: bytes) -> Options:
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise RequestError("bad_option", f"option {quoted(name)} is given {count} times; give it once")
    return validated(kind, dict(pairs))
