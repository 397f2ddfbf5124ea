"""The inference routes of /v1: `transform`, `gradient`, `neurons` and `experts`."""

import numpy as np

from ffnserve_ir.errors import quoted

from ..core.request import FLOAT32, Result
from ..core.service import Service
from ..core.ticket import Steps, Ticket
from ..errors import RequestError, too_large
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
from .options import CommonOptions, ExpertOptions, GradientOptions, NeuronOptions, Options, parse_options


def transform(service: Service, head: Head, model: str, layer: str | None = None) -> "NativeCall":
    return NativeCall(service, head, model, layer, parse_options(Options, head.query))


def gradient(service: Service, head: Head, model: str, layer: str | None = None) -> "NativeCall":
    return NativeCall(service, head, model, layer, parse_options(GradientOptions, head.query))


def neurons(service: Service, head: Head, model: str, layer: str | None = None) -> "NativeCall":
    return NativeCall(service, head, model, layer, parse_options(NeuronOptions, head.query))


def experts(service: Service, head: Head, model: str, layer: str | None = None) -> "NativeCall":
    return NativeCall(service, head, model, layer, parse_options(ExpertOptions, head.query))


class NativeCall:
    def __init__(self, service: Service, head: Head, model: str, layer: str | None, options: CommonOptions) -> None:
        self.model_name, self.timeout = model, options.timeout
        self._service, self._lengths = service, options.lengths
        self._plan = plan = service.model(model).plan(options.request(model, layer))
        self._expected, self._width = Expected(model, plan.d_in), plan.result_width
        self._media_type = media_type = media_type_of(head.headers.get(b"content-type", b""))
        self.is_json = media_type == JSON
        self._raw_type = RAW_TYPES[options.dtype]
        if options.dtype and media_type != RAW:
            raise RequestError("bad_option", f"option dtype is only for {RAW.decode()}; leave it out")
        if media_type == RAW and plan.is_sequence and options.lengths is None:
            raise RequestError("bad_option", f"model {quoted(model)} mixes tokens, so raw bytes need lengths=...")
        self._compression = compression_of(head)
        self._is_plain = media_type == RAW and self._raw_type is FLOAT32 and not (self._compression or plan.reading)

    def expected_bytes(self, size: int, sample: bytes) -> int:
        compressed = 0
        if self._compression:
            compressed, size, sample = size, size * EXPECTED_RATIO, b""
        item_size = npy_item_size(sample) if self._media_type == NPY else self._raw_type.itemsize
        if self._plan.reading:
            row_bytes = estimates.reading_row(self._width)
        elif self.is_json:
            row_bytes = estimates.json_row(self._width)
        else:
            row_bytes = estimates.binary_row(self._width, item_size)
        if self._plan.is_pooled:
            row_bytes //= self._plan.manifest.max_length or 1
        if self.is_json:
            return compressed + estimates.for_json(size, sample, self._expected.width, row_bytes)
        return compressed + estimates.for_binary(size, item_size, self._expected.width, row_bytes)

    def answer(self, ticket: Ticket, body: Body) -> Steps[Reply]:
        return self._answer_plainly(ticket, body) if self._is_plain else self._answer_with_conversions(ticket, body)

    def answer_in_place(self, ticket: Ticket, shared: memoryview, room: memoryview) -> Steps[tuple[Reply, int]]:
        """`answer`, for raw rows in memory that the caller can still write to. The budget counts that memory already.

        A raw result is put in `room`, and not in the reply. This gives the reply, and how many bytes it put there.
        """
        if self._media_type != RAW or self._compression:
            raise RequestError("unsupported_encoding", f"shared memory holds only {RAW.decode()}, uncompressed")
        service, plan = self._service, self._plan
        service.check_body_size(len(shared), is_json=False)
        rows = decode_raw(shared, self._raw_type, self._expected)
        count = plan.result_rows(len(rows), self._lengths)
        size = 0 if plan.reading else count * self._width * rows.itemsize
        service.check_reply_size(size)
        if size > len(room):
            raise too_large("result", size, "the shared memory after the rows", len(room))
        if plan.key.program.needs_private_input_copy:
            ticket.hold(rows.nbytes)
            rows = yield from ticket.compute(rows.nbytes, rows.copy)
        if self._is_plain:
            out = np.ndarray((count, self._width), FLOAT32, room)
            result = yield from service.run(ticket, plan, rows, self._lengths, out)
            return Reply(200, result_headers(RAW, result), (b"",)), size
        reply = yield from self._answer_with_conversions(ticket, raw_bytes(rows))
        if plan.reading:
            return reply, 0
        yield from ticket.compute(size, np.copyto, np.asarray(room[:size]), np.frombuffer(reply.chunks[0], np.uint8))
        return reply._replace(chunks=(b"",)), size

    def _answer_plainly(self, ticket: Ticket, body: Body) -> Steps[Reply]:
        """Raw float32 is what the service takes and gives, so the usual request has nothing to convert."""
        rows = decode_raw(body, FLOAT32, self._expected)
        self._service.check_reply_size(4 * self._plan.result_rows(len(rows), self._lengths) * self._width)
        result = yield from self._service.run(ticket, self._plan, rows, self._lengths)
        return Reply(200, result_headers(RAW, result), (raw_bytes(result.rows),))

    def _answer_with_conversions(self, ticket: Ticket, body: Body) -> Steps[Reply]:
        service = self._service
        if self._compression:
            body = yield from inflate(body, self._compression, self.is_json, service.settings, ticket)
        if self._media_type == RAW:
            rows = decode_raw(body, self._raw_type, self._expected)
            embeddings = Embeddings(rows, (len(rows),), self._raw_type)
        elif self._media_type == NPY:
            embeddings = decode_npy(body, self._expected)
        else:
            embeddings = yield from decode_json(body, self._expected, ticket)

        layout = embeddings.reply(self._plan, self._lengths)
        text_bytes = self._text_bytes(layout) if self.is_json or self._plan.reading else 0
        service.check_reply_size(text_bytes or layout.tokens * self._width * layout.dtype.itemsize)
        rows, lengths = yield from embeddings.unpack(self._lengths, ticket)
        copied_bytes = layout.copied_bytes(self._width)
        ticket.hold(text_bytes + copied_bytes)
        result = yield from service.run(ticket, self._plan, rows, lengths)

        if self._plan.reading:
            key = b"weights" if self._plan.reading.experts else b"values"
            reading = yield from _encode_reading(result, key, layout, ticket)
            return Reply(200, result_headers(JSON, result), reading)
        rows = result.rows
        if copied_bytes or not layout.tokens:
            rows = yield from ticket.compute(copied_bytes, layout.pack, rows)
        chunks: list[Body]
        if self._media_type == RAW:
            chunks = [raw_bytes(rows)]
        elif self._media_type == NPY:
            chunks = [npy_header((*layout.axes, self._width), rows.dtype.str), raw_bytes(rows)]
        else:
            chunks = [b'{"embeddings":']
            yield from layout.write_json(rows, chunks)
            chunks.append(b"}")
        return Reply(200, result_headers(self._media_type, result), chunks)

    def _text_bytes(self, embeddings: Embeddings) -> int:
        """The most that the reply takes as JSON. A sequence counts as a number, since even an empty one is written."""
        one_array = (embeddings.tokens * self._width + embeddings.sequences) * NUMBER_BYTES
        # An index is shorter than a number, which leaves room for the brackets of a reading's rows.
        return 2 * one_array if self._plan.reading else one_array + embeddings.tokens * LIST_BYTES


def _encode_reading(result: Result, key: bytes, embeddings: Embeddings, ticket: Ticket) -> Steps[list[Body]]:
    assert result.neurons is not None
    chunks: list[Body] = []
    for opening, rows in ((b'{"indices":', result.neurons), (b',"%b":' % key, result.rows)):
        chunks.append(opening)
        padded = yield from ticket.compute(rows.nbytes, embeddings.with_padding, rows)
        yield from embeddings.write_json(padded, chunks)
    chunks.append(b"}")
    return chunks
