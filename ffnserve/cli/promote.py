"""Check a version, and point a name at it; rolling back is the same command."""

import os

from ..extras import require
from .parser import Parser, path


def run(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("version", type=path, metavar="REPO/VERSION", help="an exported model in a repository")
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
