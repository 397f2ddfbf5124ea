"""The query parameters of the inference routes."""

from collections import Counter
from functools import lru_cache
from typing import Annotated, Literal, TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..errors import RequestError, quoted
from ..manifest import Part

Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Commas = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    part: Part = Field("block", description="`block` is the whole layer; `mlp` leaves out norms, scale and residual")
    dtype: Literal["float32", "float16", "bfloat16"] | None = Field(
        None, description="The type of raw bytes; float32 unless given"
    )
    lengths: Annotated[tuple[Count, ...], Commas] | None = Field(
        None, description="Packed rows are these sequences; in a padded rank-3 body, these are the real lengths"
    )
    fingerprint: str | None = Field(None, description="Answer 409 unless the model still has this fingerprint")
    timeout: float | None = Field(None, gt=0, allow_inf_nan=False, description="A deadline in seconds")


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
            message = f"option {name} has {quoted(first['input'])}: {message}" if name else message
        raise RequestError("bad_option", message) from None


@lru_cache(maxsize=256)  # Callers repeat themselves, and validation costs as much as a small request.
def parse_options(kind: type[Options], query: bytes) -> Options:
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise RequestError("bad_option", f"option {quoted(name)} is given {count} times; give it once")
    return validated(kind, dict(pairs))
