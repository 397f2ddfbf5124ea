import json
import re
from pathlib import Path

import numpy as np

from tests.support import ROOT, row_error, rows

X = rows(50, 8)


def write(name, text):
    Path(name).write_text(text, newline="")
    return name


def write_lines(name, records):
    return write(name, "".join(f"{json.dumps(record)}\n" for record in records))


def lines(path):
    """As strict a reader of JSON as any: it takes no NaN."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_bytes().splitlines()]


def close(cells, expected):
    return row_error(np.array([np.asarray(cell).tolist() for cell in cells]), expected) < 1e-5


def recipe(word, **names):
    """Runs the block of docs/client.md that has this word, on the model `narrow`, and gives its variables."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if word in block]
    exec(block.replace('"adapter"', '"narrow"'), names)
    return names
