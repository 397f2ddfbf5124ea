"""What the page may ask, and the plain words in which a wrong question is refused."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

MAX_CHARACTERS = 4000
MAX_EDITS = 100
MAX_SCALE = 100


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class TextQuestion(Question):
    text: Annotated[str, Field(max_length=MAX_CHARACTERS)]


class WordQuestion(TextQuestion):
    word: Annotated[str, Field(max_length=MAX_CHARACTERS)]


class PushesQuestion(TextQuestion):
    target: NonNegativeInt | None = None  # Without one, it is the likeliest next token.


class ExpertsQuestion(TextQuestion):
    layer: str


class NeuronQuestion(TextQuestion):
    layer: str
    index: NonNegativeInt


class AttributionsQuestion(PushesQuestion):
    layer: str | None = None  # Without one, all layers are ranked together. Likewise the tokens.
    position: NonNegativeInt | None = None


class NeuronAtToken(Question):
    layer: str
    index: NonNegativeInt
    position: NonNegativeInt


class EffectsQuestion(PushesQuestion):
    neurons: list[NeuronAtToken]


class Edit(Question):
    layer: str
    index: NonNegativeInt
    scale: Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE)]
    position: NonNegativeInt | None = None  # Without one, it applies at every token.


class OutcomeQuestion(PushesQuestion):
    edits: Annotated[list[Edit], Field(max_length=MAX_EDITS)] = []
    by: Literal["push", "attribution"] = "push"  # With "attribution", the Python also repeats that ranking.


_RULES = {
    "text": f"The text must have at most {MAX_CHARACTERS} characters.",
    "word": f"The word must have at most {MAX_CHARACTERS} characters.",
    "target": "The token to explain must be given by its id, a whole number from 0.",
    "layer": "A layer must be given by its name.",
    "index": "A neuron must be given by its index, a whole number from 0.",
    "position": "A token's position must be a whole number from 0.",
    "scale": f"A neuron can be scaled by a number from -{MAX_SCALE} to {MAX_SCALE}.",
    "edits": f"A view can have at most {MAX_EDITS} edits. Remove some.",
    "by": 'Neurons are ranked by "push" or by "attribution".',
}


def refusal(error: ValidationError) -> str:
    """The rule that the question's first wrong field breaks."""
    field = next(reversed(error.errors()[0]["loc"]), "")
    return _RULES.get(str(field), "The server cannot read this question. Retype any broken character, or reload.")
