"""Between text and a model's tokens."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

# A byte-level vocabulary writes these bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_STRAY_BYTES = re.compile("[\udc80-\udcff]+")  # What "surrogateescape" makes of bytes that are no whole character.


class Words:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer, self.max_tokens, self.count = tokenizer, max_tokens, len(tokenizer)
        # Some tokenizers add or drop a space at the start of a text, so tokens are decoded after this one.
        self._anchor = self._encode("a")

    def ids(self, text: str) -> list[int]:
        """The text as the model reads it, with any start token."""
        if not text or not self._encode(text):
            raise ValueError("The text is empty. Type the start of a sentence.")
        ids: list[int] = self._tokenizer(text)["input_ids"]
        if len(ids) > self.max_tokens:
            raise ValueError(f"The text has {len(ids)} tokens, and this page takes {self.max_tokens}. Shorten it.")
        return ids

    def spellings(self, text: str, word: str) -> list[list[int]]:
        """The tokens of a word that follows the text: after a space, and joined on. A typed space leaves no choice."""
        forms = [word] if not word or word[0].isspace() else [f" {word}", word]
        found = [ids for form in forms if (ids := self._following(text, form))]
        if not found:
            raise ValueError("The word is empty. Type one that could come next.")
        return found

    def text(self, ids: Sequence[int]) -> str:
        """The tokens as they read in the middle of a sentence. Part of a character is written as its bytes."""
        text = self._after_anchor(ids)
        return _readable(b"".join(map(self._bytes, ids))) if "\N{REPLACEMENT CHARACTER}" in text else text

    def each(self, ids: Sequence[int]) -> list[str]:
        """Tokens that have nothing to do with one another."""
        return [self.text([number]) for number in ids]

    def in_context(self, ids: Sequence[int], relation: str = "of") -> list[str]:
        """Consecutive tokens. One that has part of a character also names that character."""
        pieces = [self._bytes(number) for number in ids]
        characters = b"".join(pieces).decode(errors="surrogateescape")
        owners = [character for character in characters for _ in _raw(character)]
        starts = accumulate(map(len, pieces), initial=0)
        return [
            _readable(piece, owners[start : start + len(piece)], relation)
            for piece, start in zip(pieces, starts, strict=False)
        ]

    def ends_inside_character(self, ids: Sequence[int]) -> bool:
        return bool(_STRAY_BYTES.match(b"".join(map(self._bytes, ids)).decode(errors="surrogateescape")[-1:]))

    def _following(self, text: str, word: str) -> list[int]:
        # The text's tokens are settled. If the word would merge with the last, it is coded after a line end instead.
        for before in (text, "\n"):
            start, whole = self._encode(before), self._encode(before + word)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self._encode(word)

    def _bytes(self, number: int) -> bytes:
        text = self._after_anchor([number])
        if "\N{REPLACEMENT CHARACTER}" in text:
            piece = self._tokenizer.convert_ids_to_tokens(number)
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if set(piece) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def _after_anchor(self, ids: Sequence[int]) -> str:
        return self._decode([*self._anchor, *ids]).removeprefix(self._decode(self._anchor))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _readable(piece: bytes, owners: Sequence[str] = (), relation: str = "of") -> str:
    """Writes stray bytes as ⟨E6 97 of 日⟩. `owners` has the character that each byte belongs to, if that is known."""

    def label(stray: re.Match[str]) -> str:
        start, raw = len(_raw(stray.string[: stray.start()])), _raw(stray[0])
        whole = _STRAY_BYTES.sub("", "".join(dict.fromkeys(owners[start : start + len(raw)])))
        words = raw.hex(" ").upper() + (f" {relation} {whole}" if whole else "")
        return f"⟨{words}⟩".replace(" ", "\N{NO-BREAK SPACE}")  # The page draws a token's own spaces as dots.

    return _STRAY_BYTES.sub(label, piece.decode(errors="surrogateescape"))
