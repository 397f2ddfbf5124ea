"""Type a sentence in a browser, and see what a language model's FFNs do with it."""

from ..extras import require
from .parser import Parser


def run(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a causal language model: a Hub id, ID@REVISION or a folder")
    parser.add_argument("--host", default="127.0.0.1", help="the page asks for no key (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--no-browser", action="store_true", help="only print the page's address")
    options = parser.options(arguments)
    if not 0 <= options.port <= 65535:
        parser.error(f"--port is {options.port}: it must be from 0 to 65535")
    require("exploring", "cpu", "export", "transformers")
    from ..explore import command

    command.run(options.source, options.host, options.port, open_browser=not options.no_browser)
