"""Measure a model's latency and throughput on this machine."""

import argparse
import json
import os
import re

from ..extras import require
from .parser import Flag, Parser

_MOST_TOKENS, _MOST_SECONDS = 65536, 3600


def run(parser: Parser, arguments: list[str]) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As in `serve`. NumPy reads it when it is imported.
    from .flags import SERVE

    parser.add_argument("--layer", type=_layers, metavar="L", help="only this layer, or those such as 0-7")
    parser.add_argument("--tokens", type=_tokens, default="1,16,256", help="sizes of a call (default: 1,16,256)")
    parser.add_argument("--seconds", type=_seconds, default=1, help="time for each figure (default: 1)")
    flags = {
        "source": Flag("SOURCE", "anything that serve takes"),
        **{name: SERVE[name] for name in ("device", "threads", "precision", "engine", "tf32")},
        "json": Flag(None, "print JSON"),
    }
    given = parser.flags(flags, arguments)
    require("measuring", "cpu")
    from ffnserve_server.core.settings import ExplicitSettings

    from ..bench.report import bench, report_lines

    tokens, seconds, as_json = given.pop("tokens"), given.pop("seconds"), given.pop("json", False)
    chosen = {"sources": [given.pop("source")], "layers": given.pop("layer", None)}
    settings = parser.validated(ExplicitSettings, given | chosen)
    if "," in settings.device:
        parser.error(f"--device is {settings.device!r}: give one GPU, such as cuda:0")
    report = bench(settings, tokens, seconds)
    print(json.dumps(report, indent=2) if as_json else "\n".join(report_lines(report)))


def _layers(text: str) -> str:
    from ffnserve_ir.selection import parse_selection

    try:
        parse_selection(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _tokens(text: str) -> list[int]:
    sizes = [int(item) if item.strip().isdecimal() else 0 for item in text.split(",")]
    if not all(0 < size <= _MOST_TOKENS for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of counts from 1 to {_MOST_TOKENS}, as in 1,16,256")
    return sizes


def _seconds(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and 0 < float(text) <= _MOST_SECONDS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most {_MOST_SECONDS}")
    return float(text)
