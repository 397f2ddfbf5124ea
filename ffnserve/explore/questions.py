"""What the page may ask."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

MAX_CHARACTERS = 4000
MAX_EDITS = 100
MAX_SCALE = 100


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class WordQuestion(Question):
    word: Annotated[str, Field(max_length=MAX_CHARACTERS)]


class TextQuestion(Question):
    text: Annotated[str, Field(max_length=MAX_CHARACTERS)]


class PushesQuestion(TextQuestion):
    target: NonNegativeInt | None = None  # Without one, it is the likeliest next token.


class ExpertsQuestion(TextQuestion):
    layer: str


class NeuronQuestion(TextQuestion):
    layer: str
    index: NonNegativeInt


class Edit(Question):
    layer: str
    index: NonNegativeInt
    scale: Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE)]


class OutcomeQuestion(PushesQuestion):
    edits: Annotated[list[Edit], Field(max_length=MAX_EDITS)] = []
