"""The inference routes of /v1: `transform` and `neurons`."""

from ..core.request import NO_ROWS, Reading, Request, Result
from ..core.service import Service
from ..core.ticket import Steps, Ticket
from ..errors import RequestError, quoted
from . import estimates
from .codecs import (
    JSON,
    NPY,
    RAW,
    RAW_TYPES,
    decode_json,
    decode_npy,
    decode_raw,
    media_type_of,
    npy_header,
    npy_item_size,
    raw_bytes,
)
from .compression import EXPECTED_RATIO, compression_of, inflate
from .embeddings import Embeddings, Expected
from .json_writing import LIST_BYTES, NUMBER_BYTES
from .messages import Body, Head, Reply, result_headers
from .options import NeuronOptions, Options, query_options

_DEFAULT_TOP_K = 10


def transform(service: Service, ticket: Ticket, head: Head, model: str, layer: str | None = None) -> "NativeCall":
    return NativeCall(service, ticket, head, model, layer, query_options(Options, head.query, ticket), None)


def neurons(service: Service, ticket: Ticket, head: Head, model: str, layer: str) -> "NativeCall":
    options = query_options(NeuronOptions, head.query, ticket)
    reading = Reading(options.neurons or (), options.top_k or _DEFAULT_TOP_K)
    return NativeCall(service, ticket, head, model, layer, options, reading)


class NativeCall:
    __slots__ = (
        *("_compression", "_expected", "_media_type", "_raw_type", "_request", "_service", "_ticket", "_width"),
        "is_json",
    )

    def __init__(
        self,
        service: Service,
        ticket: Ticket,
        head: Head,
        model: str,
        layer: str | None,
        options: Options,
        reading: Reading | None,
    ) -> None:
        self._service, self._ticket = service, ticket
        self._request = Request(
            model,
            layer,
            options.part,
            NO_ROWS,
            options.lengths,
            options.edit or (),
            reading,
            options.fingerprint,
            options.timeout,
        )
        program = service.prepare(ticket, self._request).program
        self._expected = Expected(model, program.d_in)
        self._width = reading.width(program.d_hidden) if reading else program.d_out  # of a row of the result
        self._media_type = media_type = media_type_of(head.headers.get(b"content-type", b""))
        self.is_json = media_type == JSON
        self._raw_type = RAW_TYPES[options.dtype]
        if media_type != RAW:
            if options.dtype:
                raise RequestError("bad_option", f"option dtype is only for {RAW.decode()}; leave it out")
        elif program.kind == "sequence" and options.lengths is None:
            raise RequestError("bad_option", f"model {quoted(model)} mixes tokens, so raw bytes need lengths=...")
        self._compression = compression_of(head)

    def expected_bytes(self, size: int, sample: bytes) -> int:
        compressed = 0
        if self._compression:
            compressed, size, sample = size, size * EXPECTED_RATIO, b""
        item_size = npy_item_size(sample) if self._media_type == NPY else self._raw_type.itemsize
        if self._request.reading:
            row_bytes = estimates.reading_row(self._width)
        elif self.is_json:
            row_bytes = estimates.json_row(self._width)
        else:
            row_bytes = estimates.binary_row(self._width, item_size)
        if self.is_json:
            return compressed + estimates.for_json(size, sample, self._expected.width, row_bytes)
        return compressed + estimates.for_binary(size, item_size, self._expected.width, row_bytes)

    def answer(self, body: Body) -> Steps[Reply]:
        service, ticket, request = self._service, self._ticket, self._request
        if self._compression:
            body = yield from inflate(body, self._compression, self.is_json, service.settings, ticket)
        if self._media_type == RAW:
            embeddings = decode_raw(body, self._raw_type, self._expected)
        elif self._media_type == NPY:
            embeddings = decode_npy(body, self._expected)
        else:
            embeddings = yield from decode_json(body, self._expected, ticket)

        text_bytes = self._text_bytes(embeddings) if self.is_json or request.reading else 0
        service.check_reply_size(text_bytes or embeddings.tokens * self._width * embeddings.dtype.itemsize)
        yield from embeddings.fill(request, ticket)
        copied_bytes = embeddings.copied_bytes(self._width)
        if text_bytes or copied_bytes:
            ticket.hold(text_bytes + copied_bytes)
        result = yield from service.infer(ticket, request)

        if request.reading:
            return Reply(200, result_headers(JSON, result), (yield from self._encode_reading(result, embeddings)))
        rows = result.rows
        if copied_bytes or not embeddings.tokens:
            rows = yield from ticket.compute(copied_bytes, embeddings.pack, rows)
        chunks: list[Body]
        if self._media_type == RAW:
            chunks = [raw_bytes(rows)]
        elif self._media_type == NPY:
            chunks = [npy_header((*embeddings.axes, self._width), rows.dtype.str), raw_bytes(rows)]
        else:
            chunks = [b'{"embeddings":']
            yield from embeddings.write_json(rows, chunks)
            chunks.append(b"}")
        return Reply(200, result_headers(self._media_type, result), chunks)

    def _text_bytes(self, embeddings: Embeddings) -> int:
        """The most that the reply takes as JSON. A sequence counts as a number, since even an empty one is written."""
        one_array = (embeddings.tokens * self._width + embeddings.sequences) * NUMBER_BYTES
        # An index is shorter than a number, which leaves room for the brackets of a reading's rows.
        return 2 * one_array if self._request.reading else one_array + embeddings.tokens * LIST_BYTES

    def _encode_reading(self, result: Result, embeddings: Embeddings) -> Steps[list[Body]]:
        assert result.neurons is not None
        chunks: list[Body] = []
        for opening, rows in ((b'{"indices":', result.neurons), (b',"values":', result.rows)):
            chunks.append(opening)
            padded = yield from self._ticket.compute(rows.nbytes, embeddings.with_padding, rows)
            yield from embeddings.write_json(padded, chunks)
        chunks.append(b"}")
        return chunks
