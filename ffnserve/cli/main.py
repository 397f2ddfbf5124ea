"""The `ffnserve` command. Each subcommand imports only what it needs."""

import argparse
import os
import secrets
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ..errors import FfnserveError
from ..extras import MissingExtraError, require
from ..redaction import redact_logs, redacted
from ..terminal import show_warnings_plainly

if TYPE_CHECKING:
    from ffnserve_server.core.settings import Settings

    from .flags import Flag

S = TypeVar("S", bound="Settings")
_NEVER_SHOWN = ("api_key", "otlp_endpoint")  # A collector's URL may have a token anywhere in it.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {redacted(message)} (see --help)\n")

    def options(self, arguments: Sequence[str], intermixed: bool = False) -> argparse.Namespace:
        """Names only the unknown flags in its error, since what follows a mistyped --api-key is a secret."""
        options, unknown = (self.parse_known_intermixed_args if intermixed else self.parse_known_args)(arguments)
        if unknown:
            flags = [text.partition("=")[0].split()[0] for text in unknown if text.startswith("--")]
            self.error(f"unrecognized arguments: {flags[0]}" if flags else "there are more arguments than it takes")
        return options


def _serve(parser: _Parser, arguments: list[str]) -> None:
    """serve models over HTTP, gRPC and a same-host socket"""
    # NumPy's own pool would add a thread for each of the host's cores. It reads this when it is imported.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from .flags import SERVE

    parser.epilog = "Each setting is also a variable: FFNSERVE_SOURCES (with commas), FFNSERVE_PORT and so on."
    given = _parse_flags(SERVE, parser, arguments)
    require("serving", "cpu")
    from ffnserve_server.core.settings import Settings
    from ffnserve_server.runtime.serve import serve

    from ..sources import resolve

    settings = _validated(Settings, given, parser)
    if settings.grpc_port is not None:
        require("--grpc-port", "grpc")
    if settings.otlp_endpoint:
        require("--otlp-endpoint", "otlp")
    serve(settings, resolve)


def _cluster(parser: _Parser, arguments: list[str]) -> None:
    """serve exported models in shards and replicas, on Ray Serve"""
    from .flags import CLUSTER

    parser.epilog = "Each option is also a variable: FFNSERVE_SHARDS, FFNSERVE_API_KEY and so on."
    given = _parse_flags(CLUSTER, parser, arguments)
    require("a cluster", "cpu", "ray")
    from ..cluster.settings import ClusterSettings

    settings = _validated(ClusterSettings, given, parser)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not settings.address:  # Ray reads these on import.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Whatever its name says, this keeps Ray on loopback.
        # All but one port of each replica, which would run anyone's code.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    from ..cluster.command import run

    run(settings)


def _parse_flags(flags: dict[str, "Flag"], parser: _Parser, arguments: list[str]) -> dict[str, Any]:
    """The settings that the command line gives."""
    for name, (metavar, text) in flags.items():
        if metavar == "SOURCE":
            parser.add_argument(name, nargs="*" if name == "sources" else None, metavar=metavar, help=text)
        elif metavar:
            parser.add_argument(_flag(name), metavar=metavar, help=text)
        else:
            parser.add_argument(_flag(name), action="store_true", help=text)
    parsed = vars(parser.options(arguments, intermixed=True))
    return {name: value for name, value in parsed.items() if value or value == ""}


def _validated(kind: type[S], given: dict[str, Any], parser: _Parser) -> S:
    from pydantic import ValidationError

    try:
        return kind(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else ""
        problem = first["msg"].removeprefix("Value error, ")
        origin = _flag(name) if name in given else f"FFNSERVE_{name.upper()}"
        shown = "not valid" if name in _NEVER_SHOWN and first["input"] else repr(first["input"])
        parser.error(f"{origin} is {shown}: {problem}" if name else problem)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _export(parser: _Parser, arguments: list[str]) -> None:
    """export a checkpoint's FFN layers, or a .onnx or .pt2 file, to a model folder"""
    from ffnserve_ir.weight_formats import FORMATS

    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a checkpoint or a LoRA adapter (a folder, a Hugging Face id or ID@REVISION), or a .onnx or .pt2 file",
    )
    parser.add_argument("--out", required=True, type=_path, metavar="REPO/NAME", help="the model's folder")
    parser.add_argument("--layers", metavar="L", help="only these layers, such as 0,3-5 or encoder.0-5")
    parser.add_argument("--precision", choices=FORMATS, default="fp32")
    parser.add_argument("--subfolder", metavar="F", help="where the checkpoint is within SOURCE")
    parser.add_argument("--adapter", metavar="LORA", help="a LoRA adapter's folder or Hugging Face id, to merge")
    parser.add_argument(
        "--input-scale", type=float, metavar="F", help="an SAELens coder's norm_scaling_factor, if it is not folded in"
    )
    parser.add_argument("--vocab", action="store_true", help="keep what tells the tokens that each neuron promotes")
    parser.add_argument("--force", action="store_true", help="replace a model that is already there")
    options = parser.options(arguments)
    require("exporting", "cpu", "export")
    from ffnserve_export.sources import open_source

    source = open_source(options.source, options.subfolder, options.adapter, options.input_scale)
    manifest = source.export(options.out, options.layers, options.precision, options.force, options.vocab)
    size = sum((options.out / name).stat().st_size for name in manifest.files())
    error = manifest.measured_error
    print(f"{options.out}: {len(manifest.layers)} layers in {manifest.precision}, {size / 1e6:.1f} MB")
    print(f"relative error of a row: median {error.median:.1e}, max {error.max:.1e} (on {error.verified_on})")
    print(f"the stored answers came from {error.against}")


def _transform(parser: _Parser, arguments: list[str]) -> None:
    """send the vectors in a file through a running server"""
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "input",
        type=_path,
        metavar="INPUT",
        help="Parquet, Arrow, JSON or delimited text, or a folder of one of those; or .npy, .npz, .safetensors or .pt",
    )
    parser.add_argument(
        "--out",
        required=True,
        type=_path,
        metavar="OUTPUT",
        help="a .parquet, .jsonl, .json, .npy or .safetensors file",
    )
    parser.add_argument("--layer", metavar="L")
    parser.add_argument("--part", choices=["block", "mlp", "up", "down"], default="block")
    parser.add_argument("--column", metavar="C", help="where the vectors are: a name, a.path, or columns FIRST..LAST")
    parser.add_argument("--out-column", metavar="C", help="put the results in this new column, and keep the vectors")
    parser.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether delimited text names its columns"
    )
    parser.add_argument("--resume", action="store_true", help="continue a job that was stopped")
    parser.add_argument("--url", help="default: FFNSERVE_URL, or http://127.0.0.1:8000")
    parser.add_argument("--api-key", metavar="KEY", help="default: FFNSERVE_API_KEY")
    options = parser.options(arguments)
    from ..client.client import Client
    from ..files.job import Job, transform_file

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # This lets the partial output be removed.
    info = Client(options.url, options.api_key).describe(options.model, options.layer)
    # A wrong address fails at once, but a job that has begun waits a few minutes for a server that restarts.
    patient = Client(options.url, options.api_key, timeout=info["limits"]["timeout"] + 5, retries=25)
    transform_file(patient, info, Job(**{field.name: getattr(options, field.name) for field in fields(Job)}))


def _promote(parser: _Parser, arguments: list[str]) -> None:
    """check a version, and point a name at it; rolling back is the same command"""
    parser.add_argument("version", type=_path, metavar="REPO/VERSION", help="an exported model in a repository")
    parser.add_argument("--as", required=True, dest="name", metavar="NAME", help="the name that callers use")
    parser.add_argument("--url", help="wait until this server, which runs with --watch, serves it")
    parser.add_argument("--api-key", metavar="KEY", help="default: FFNSERVE_API_KEY")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="how long to wait (default: 300)")
    options = parser.options(arguments)
    if not options.timeout > 0:
        parser.error("--timeout must be more than 0")
    require("checking a version", "cpu")
    from ..client.transports.same_host import transport_for
    from .rollout.promotion import promote

    key = options.api_key or os.environ.get("FFNSERVE_API_KEY")
    server = None if options.url is None else transport_for(options.url, key, timeout=30)
    promote(options.version, options.name, server, options.timeout)


def _capture(parser: _Parser, arguments: list[str]) -> None:
    """turn text into a layer's real input, and print its tokens"""
    parser.add_argument("source", metavar="SOURCE", help="a Hugging Face id, ID@REVISION, or a checkpoint folder")
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--layer", required=True, metavar="L")
    parser.add_argument("--part", choices=["block", "mlp"], default="block")
    parser.add_argument("--out", required=True, type=_path, metavar="X.npy")
    options = parser.options(arguments)
    if options.out.suffix.lower() != ".npy":
        parser.error("--out must end in .npy")
    require("capturing", "transformers")
    import numpy as np

    from ffnserve_models.readers.adapters.base import check_unmerged
    from ffnserve_models.readers.sources.files import Files

    from ..files.output import whole_or_nothing
    from ..offloading.capture import capture

    check_unmerged(Files(options.source))  # transformers would apply a merged adapter a second time.
    tokens, rows = capture(options.source, options.text, options.layer, options.part)
    with whole_or_nothing(options.out) as file:
        np.save(file, rows)
    for number, token in enumerate(tokens):
        print(f"{number}\t{token!r}")


def _explore(parser: _Parser, arguments: list[str]) -> None:
    """type a sentence in a browser, and see what a language model's FFNs do with it"""
    parser.add_argument(
        "source", metavar="SOURCE", help="a causal language model: a Hugging Face id, ID@REVISION, or a folder"
    )
    parser.add_argument("--host", default="127.0.0.1", help="the page asks for no key (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--no-browser", action="store_true", help="only print the page's address")
    options = parser.options(arguments)
    if not 0 <= options.port <= 65535:
        parser.error(f"--port is {options.port}: it must be from 0 to 65535")
    require("exploring", "cpu", "export", "transformers")
    from ..explore.command import run

    run(options.source, options.host, options.port, open_browser=not options.no_browser)


def _path(text: str) -> Path:
    return Path(text).expanduser()


_COMMANDS: dict[str, Callable[[_Parser, list[str]], None]] = {
    "serve": _serve,
    "export": _export,
    "promote": _promote,
    "transform": _transform,
    "capture": _capture,
    "explore": _explore,
    "cluster": _cluster,
}


def main() -> None:
    parser = _Parser(
        prog="ffnserve",
        description="An inference server for the feed-forward and gMLP blocks of real models.",
        epilog="commands:\n" + "".join(f"  {name:<11}{run.__doc__}\n" for name, run in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("ffnserve"))
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see COMMAND --help")
    name = parser.parse_args(sys.argv[1:2]).command
    run = _COMMANDS[name]
    show_warnings_plainly()
    redact_logs()
    try:
        run(_Parser(prog=f"ffnserve {name}", description=run.__doc__, allow_abbrev=False), sys.argv[2:])
    except (ValueError, OSError, MissingExtraError, FfnserveError) as error:
        message = redacted("; ".join([str(error), *getattr(error, "__notes__", ())]))
        sys.exit(f"ffnserve {name}: {' '.join(message.split())}")
    except KeyboardInterrupt:
        sys.exit(130)
