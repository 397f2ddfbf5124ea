"""Send the vectors in a file through a running server."""

import signal
import sys
from argparse import ArgumentTypeError, BooleanOptionalAction
from dataclasses import fields

from .parser import Parser, path


def run(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL")
    inputs = "Parquet, Arrow, JSON or delimited text, or a folder of one of those; or .npy, .npz, .safetensors or .pt"
    parser.add_argument("input", type=path, metavar="INPUT", help=inputs)
    outputs = "a .parquet, .jsonl, .json, .npy or .safetensors file"
    parser.add_argument("--out", required=True, type=path, metavar="OUTPUT", help=outputs)
    parser.add_argument("--layer", metavar="L")
    parser.add_argument("--part", choices=["block", "mlp", "up", "down"], default="block")
    parser.add_argument("--column", metavar="C", help="where the vectors are: a name, a.path, or columns FIRST..LAST")
    parser.add_argument("--out-column", metavar="C", help="put the results in this new column, and keep the vectors")
    parser.add_argument("--header", action=BooleanOptionalAction, help="whether delimited text names its columns")
    parser.add_argument(
        "--delimiter", type=_character, metavar="D", help="what separates its cells, such as ';' or tab"
    )
    parser.add_argument("--skip-rows", type=_count, metavar="N", help="the lines above its header or its first row")
    parser.add_argument("--decimal", choices=[".", ","], metavar="C", help="its decimal mark, . or ,")
    parser.add_argument("--resume", action="store_true", help="continue a job that was stopped")
    parser.add_argument("--url", help="default: FFNSERVE_URL, or http://127.0.0.1:8000")
    parser.add_argument("--api-key", metavar="KEY", help="default: FFNSERVE_API_KEY")
    options = parser.options(arguments)
    from ..client.client import Client
    from ..files.chunks import Job
    from ..files.job import transform_file

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # This lets the partial output be removed.
    info = Client(options.url, options.api_key).describe(options.model, options.layer)
    # A wrong address fails at once, but a job that has begun waits a few minutes for a server that restarts.
    client = Client(options.url, options.api_key, timeout=info["limits"]["timeout"] + 5, retries=25)
    transform_file(client, info, Job(**{field.name: getattr(options, field.name) for field in fields(Job)}))


def _character(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(text) != 1 or text in '"\r\n':
        raise ArgumentTypeError("it must be one character, or tab or space")
    return text


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError("it must be a whole number, 0 or more")
    return int(text)
