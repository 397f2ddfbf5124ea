"""The server ships a few small graphs ready made, since it does not import onnx.

After a change to their text, renew them with `python -m tests.cuda.edge_graphs`.
"""

from importlib.resources import files

import onnx.parser

SOURCES = sorted(files("ffnserve_server").glob("engine/cuda/graphs/*.onnxtxt"))


def compiled(source):
    return onnx.parser.parse_model(source.read_text())


if __name__ == "__main__":
    for source in SOURCES:
        onnx.save(compiled(source), source.with_suffix(".onnx"))
