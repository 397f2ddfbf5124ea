"""Show what a model folder holds, and check its files."""

import json

from ..extras import require
from ..terminal import escaped
from .parser import Parser, path


def run(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("folder", type=path, metavar="FOLDER", help="an exported model, or a repository of them")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.options(arguments)
    require("inspecting", "cpu")
    from ..inspecting.report import inspect_folder, report_lines

    reports = inspect_folder(options.folder)
    if options.json:
        print(json.dumps({"models": reports}, indent=2))
    else:
        print(*("\n".join(report_lines(report)) for report in reports), sep="\n\n")
    if damaged := [f"{report['folder']}: {report['damage'][0]}" for report in reports if report["damage"]]:
        message = "; ".join(damaged)
        raise ValueError(escaped(message if "again" in message else f"{message}; copy or export the model again"))
