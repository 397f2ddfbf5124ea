"""Delimited text, as spreadsheets, pandas, NumPy and databases save it, and word vectors as GloVe and word2vec do."""

import csv
import re
from collections.abc import Iterator
from itertools import accumulate, dropwhile, islice, takewhile, tee
from typing import Any

import clevercsv
import pyarrow as pa

from ...client.transports import Info
from ..cells import number_type
from ..chunks import Chunk, Job, Source, in_chunks
from ..places import Place
from ..suffixes import inner_suffix, open_text, writes_table
from ..vectors import numbers_of
from .delimited_layout import Line, find_layout, holds_vector
from .joining import conformed, joined_schema
from .parts import PLAIN_INTEGER, Part

_LONGEST_LINE, _MOST_CELLS = 1 << 27, 1 << 23
_SAMPLE_LINES, _SAMPLE_ROWS, _SAMPLE_CHARACTERS = 2000, 32, 1 << 22
_DELIMITERS, _NO_DELIMITER = ",;\t| ", "\x1f"
_BRACKETED, _NUMBER = re.compile(r"[\[{][-+\w\s.,()]*[\]}]"), r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
_RUN = re.compile(rf"(?<![\w.]){_NUMBER}(,| +)(?:{_NUMBER}(?:,| +)){{2,}}{_NUMBER}(?![\w.])")


class _QuotingError(ValueError):
    """The file may still be right if its quotes are only text."""


class _File:
    """It is read through at once, to count its rows and to see whether its quotes enclose cells or are only text."""

    def __init__(self, part: Part, job: Job, width: int) -> None:
        self.part, self._job, self._width = part, job, width
        lines, copies = tee(islice(self._lines(), _SAMPLE_LINES))
        sizes = accumulate(map(len, copies), initial=0)
        head = [line for line, _ in zip(lines, takewhile(_SAMPLE_CHARACTERS.__gt__, sizes), strict=False)]
        self._has_words = job.delimiter in (None, " ") and _are_word_vectors(head[:_SAMPLE_ROWS], width)
        delimiter, self._skips_spaces = _sniffed(head, "\t" if inner_suffix(part.path) == ".tsv" else "")
        self._delimiter = job.delimiter or (" " if self._has_words else delimiter)
        try:
            self._read_through(csv.QUOTE_NONE if self._has_words else csv.QUOTE_MINIMAL)
        except _QuotingError as error:
            try:
                self._read_through(csv.QUOTE_NONE)
            except ValueError:
                raise error from None

    def rows(self) -> Iterator[Line]:
        """A blank line is no row unless it can be a null, and nor is a spreadsheet's row of empty cells."""
        count, empty = len(self.layout.names), None
        for line, cells in dropwhile(lambda record: record[0] < self.layout.first_line, self._records()):
            if not any(map(str.strip, cells)):
                empty = empty or (line if len(cells) > 1 else None)
                if count == 1:
                    raise ValueError(f"line {line} is blank, which is how a null vector is saved; if not, remove it")
            elif empty and count == self._width:
                raise ValueError(f"line {empty} is empty; remove it, unless it stands for a vector that is missing")
            elif len(cells) < count or any(map(str.strip, cells[count:])):
                found = f"line {line} has {len(cells)} cells, beginning {cells[0][:20]!r}"
                raise ValueError(f"{found}, and the table has {count} columns{self.advice}")
            else:
                yield line, cells[:count]

    @property
    def advice(self) -> str:
        cells = "one column" if self._delimiter == _NO_DELIMITER else f"separated by {self._delimiter!r}"
        header = f"a header on line {self.layout.first_line - 1}"
        header = header if self.layout.has_header else "no header, so its columns are numbered from 0"
        return f". It was read as {cells}, with {header}; --delimiter, --skip-rows and --header change that"

    def _read_through(self, quoting: Any) -> None:
        self._quoting = quoting
        self.layout = find_layout(list(islice(self._records(), _SAMPLE_ROWS)), self._width, self._job)
        self.count = sum(1 for _ in self.rows())
        if (declared := self.layout.declared_rows) not in (None, self.count):
            raise ValueError(f"its first line says that it has {declared} words, and it has {self.count}")

    def _records(self) -> Iterator[Line]:
        (lines, copies), line = tee(self._lines()), 1 + (skipped := self._job.skip_rows or 0)
        options: Any = {"delimiter": self._delimiter, "skipinitialspace": self._skips_spaces or self._delimiter == " "}
        reader = csv.reader(lines, quoting=self._quoting, strict=True, **options)
        try:
            for cells in reader:
                texts = list(islice(copies, 1 + skipped + reader.line_num - line))
                ends = (text.rstrip().split(self._delimiter) for text in (texts[0], texts[-1]))
                if texts[1:] and all(len(end) >= len(cells) > 1 and holds_vector(end, self._width) for end in ends):
                    raise _QuotingError(f"line {line} opens a quote that runs over other rows")
                while self._has_words and len(cells) > self._width + 1 and not number_type(cells[1]):
                    cells[:2] = [f"{cells[0]} {cells[1]}"]  # A few of GloVe's words have spaces.
                yield line, cells
                line += len(texts)
        except csv.Error as error:
            fault = _QuotingError if self._delimiter in "\t| " else ValueError  # Commas need quoting in any text.
            raise fault(f"line {line} has a quote that is not closed, or text after one ({error})") from None

    def _lines(self) -> Iterator[str]:
        with open_text(self.part.path) as file:
            for line in islice(iter(lambda: file.readline(_LONGEST_LINE), ""), self._job.skip_rows, None):
                if len(line) == _LONGEST_LINE or (
                    line[_MOST_CELLS:] and max(map(line.count, _DELIMITERS)) > _MOST_CELLS
                ):
                    raise ValueError(f"it has a line of over {_LONGEST_LINE >> 20} MiB, or {_MOST_CELLS:,} values")
                yield line


def _are_word_vectors(lines: list[str], width: int) -> bool:
    """Whether most are a word and then a vector, with spaces between. Only pandas would quote a word there."""
    rows = [line.rstrip("\r\n ").split(" ", width + 1) for line in lines[1:] or lines]
    fit = [len(cells) == width + 1 and all(map(number_type, cells[1:])) for cells in rows]
    return 2 * sum(fit) > len(fit) and not any(cells[0] == '""""' for cells in rows)


def _sniffed(lines: list[str], likely: str) -> tuple[str, bool]:
    """The delimiter, and whether a space follows each. A vector's own would outvote it, so vectors are shortened."""
    text = _RUN.sub(r"0\g<1>0", _BRACKETED.sub("0", "".join(lines)[:_SAMPLE_CHARACTERS]).replace("\0", ""))
    sample = "\n".join(line[:2000] for line in re.split("\r\n?|\n", text)[:_SAMPLE_ROWS])
    dialect = sample.strip() and clevercsv.Sniffer().sniff(sample, list(_DELIMITERS))
    delimiter = likely if likely and likely in sample else (dialect and dialect.delimiter) or _NO_DELIMITER
    outside = re.sub(r'"[^"]*"', '"', sample)
    return delimiter, f"{delimiter} " in outside and not re.search(rf'{re.escape(delimiter)}[^\s"]', outside)


def read_delimited(parts: list[Part], job: Job, info: Info) -> Source:
    csv.field_size_limit(_LONGEST_LINE)
    files = []
    for part in parts:
        with part.named_in_errors():
            files.append(_File(part, job, info["layers"][0]["d_in"]))
    first = next((file for file in files if file.count), files[0])
    if not first.layout.names and not first.part.label:
        raise ValueError("it is empty")
    examples = [dict(zip(first.layout.names, cells, strict=True)) for _, cells in islice(first.rows(), _SAMPLE_ROWS)]

    def chunks(place: Place) -> Iterator[Chunk]:
        is_whole = writes_table(job.out)
        types = (_number_types(files, place) if is_whole else {}) | dict.fromkeys(place.dimensions, pa.float64())
        schemas = [pa.schema({name: types.get(name, pa.string()) for name in file.layout.names}) for file in files]
        schema = joined_schema(parts, schemas, None)
        for file in [file for file in files if file.count] or [first]:
            if file.count and (missing := set(place.originals).difference(file.layout.names)):
                raise ValueError(f"{file.part.label} has no column {min(missing)!r}")
            rows = (
                (file.part.row_name(f"line {n}"), cells, sum(map(len, cells)) + 8 * len(cells))
                for n, cells in file.rows()
            )
            for names, cells in in_chunks(rows):
                columns = {}
                for name, texts in zip(file.layout.names, zip(*cells, strict=True), strict=False):
                    if name in place.dimensions:
                        columns[name] = numbers_of(pa.array(texts), name, names.__getitem__, file.layout.decimal)
                    else:
                        columns[name] = pa.array(
                            [text or None for text in texts] if name in types else texts, pa.string()
                        )
                yield Chunk(conformed(pa.record_batch(columns), schema, file.part), names.__getitem__, is_text=True)

    return Source(examples, chunks, sum(file.count for file in files), first.layout.has_header, first.advice)


def _number_types(files: list[_File], place: Place) -> dict[str, Any]:
    """A column holds numbers only if each would be written the same way again. Any other stays text, as 007 does."""
    kinds: dict[str, set[type]] = {}
    originals = set(place.originals)
    for file in files:
        others = [(number, name) for number, name in enumerate(file.layout.names) if name not in originals]
        for _, cells in file.rows() if others else ():
            for number, name in others:
                if cells[number] and kinds.setdefault(name, {int, float}):
                    kinds[name] &= _ways_to_read(cells[number])
    return {name: pa.int64() if int in possible else pa.float64() for name, possible in kinds.items() if possible}


def _ways_to_read(cell: str) -> set[type]:
    if PLAIN_INTEGER.fullmatch(cell):
        return {int, float} if float(cell) == int(cell) else {int}
    return {float} if number_type(cell) and cell.isascii() and "," not in cell and repr(float(cell)) == cell else set()
