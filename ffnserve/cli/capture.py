"""Turn text into a layer's real input, and print its tokens."""

from ..extras import require
from .parser import Parser, path


def run(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a Hugging Face id, ID@REVISION, or a checkpoint folder")
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--layer", required=True, metavar="L")
    parser.add_argument("--part", choices=["block", "mlp"], default="block")
    parser.add_argument("--out", required=True, type=path, metavar="X.npy")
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
