"""The argument parser of every command. No error of its own repeats a secret."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from ..redaction import redacted

S = TypeVar("S")
# Another service's URL may have a token anywhere in it.
_NEVER_SHOWN = ("api_key", "otlp_endpoint", "embeddings_url", "embeddings_api_key")


class Flag(NamedTuple):
    metavar: str | None  # A switch has none.
    help: str


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {redacted(message)} (see --help)\n")

    def options(self, arguments: list[str], intermixed: bool = False) -> argparse.Namespace:
        """Names only the unknown flags in its error, since what follows a mistyped --api-key is a secret."""
        options, unknown = (self.parse_known_intermixed_args if intermixed else self.parse_known_args)(arguments)
        if unknown:
            flags = [text.partition("=")[0].split()[0] for text in unknown if text.startswith("--")]
            self.error(f"unrecognized arguments: {flags[0]}" if flags else "there are more arguments than it takes")
        return options

    def flags(self, flags: dict[str, Flag], arguments: list[str]) -> dict[str, Any]:
        """The settings that the command line gives."""
        for name, (metavar, text) in flags.items():
            if metavar == "SOURCE":
                self.add_argument(name, nargs="*" if name == "sources" else None, metavar=metavar, help=text)
            elif metavar:
                self.add_argument(_flag(name), metavar=metavar, help=text)
            else:
                self.add_argument(_flag(name), action="store_true", help=text)
        parsed = vars(self.options(arguments, intermixed=True))
        return {name: value for name, value in parsed.items() if value or value == ""}

    def validated(self, kind: type[S], given: dict[str, Any]) -> S:
        from pydantic import ValidationError

        try:
            return kind(**given)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else ""
            problem = first["msg"].removeprefix("Value error, ")
            origin = _flag(name) if name in given else f"FFNSERVE_{name.upper()}"
            shown = "not valid" if name in _NEVER_SHOWN and first["input"] else repr(first["input"])
            self.error(f"{origin} is {shown}: {problem}" if name else problem)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def path(text: str) -> Path:
    return Path(text).expanduser()
