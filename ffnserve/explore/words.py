"""Between text and a model's tokens."""

from collections.abc import Sequence
from typing import Any


class Words:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer, self.max_tokens, self.count = tokenizer, max_tokens, len(tokenizer)
        # Some tokenizers add or drop a space at the start of a text, so words are coded after this one.
        self._anchor = self._encode("a")

    def ids(self, text: str) -> list[int]:
        """The text as the model reads it, with any start token."""
        if not text or not self._encode(text):
            raise ValueError("The text is empty. Type the start of a sentence.")
        ids: list[int] = self._tokenizer(text)["input_ids"]
        if len(ids) > self.max_tokens:
            raise ValueError(f"The text has {len(ids)} tokens, and this page takes {self.max_tokens}. Shorten it.")
        return ids

    def next_word(self, word: str) -> list[int]:
        """The tokens of a word in the middle of a sentence, where a space comes before it."""
        spaced = f" {word}" if word[:1].isalnum() else word
        anchored, start = self._encode(f"a{spaced}"), len(self._anchor)
        ids = anchored[start:] if anchored[:start] == self._anchor else self._encode(spaced)
        if not ids:
            raise ValueError("The word is empty. Type one that could come next.")
        return ids

    def text(self, ids: Sequence[int]) -> str:
        """The tokens as they read in the middle of a sentence."""
        return self._decode([*self._anchor, *ids]).removeprefix(self._decode(self._anchor))

    def each(self, ids: Sequence[int]) -> list[str]:
        return [self.text([number]) for number in ids]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
