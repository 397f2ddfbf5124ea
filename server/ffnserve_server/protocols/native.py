"""The steps that every inference route shares, and the transform route."""

import asyncio
from collections.abc import Callable, Sequence

import numpy as np

from ..core.batch import Job
from ..engine import Array, Program
from ..errors import RequestError, quoted, too_large
from ..transports.http.exchange import Exchange
from .codecs import JSON, JSON_NUMBER_BYTES, RAW, Codec, codec_for
from .embeddings import FLOAT32, Embeddings, Expected
from .json_numbers import Body, parsing_bytes
from .options import Options, parse_options

# Work on more bytes than this leaves the loop, so that probes and small requests are answered meanwhile.
LARGE = 1 << 20


class Call:
    """One request's use of one version of one model."""

    __slots__ = ("exchange", "job", "model", "name", "options")

    def __init__(self, exchange: Exchange, name: str, options: Options) -> None:
        self.exchange, self.name, self.model = exchange, name, exchange.service.model(name)
        exchange.model = name
        self.obey(options)

    def obey(self, options: Options) -> None:
        self.options, exchange = options, self.exchange
        if options.fingerprint is not None and options.fingerprint != self.model.manifest.fingerprint:
            raise RequestError(
                "wrong_fingerprint",
                f"model {quoted(self.name)} has fingerprint {self.model.manifest.fingerprint}, "
                f"not {quoted(options.fingerprint)}; it has been replaced",
            )
        if options.timeout:
            exchange.deadline = min(exchange.deadline, exchange.started + options.timeout)

    def program(self, layer: str | None, reads: bool = False) -> Program:
        part, edit = self.options.part, self.options.edit
        if not edit and not reads:
            return self.model.program(self.name, layer, part)
        program = self.model.hidden_layer(self.name, layer).neuron_programs[part, bool(edit), reads]
        self.check_neurons([index for index, _ in edit or ()], program)
        return program

    def check_neurons(self, indices: Sequence[int], program: Program) -> None:
        if max(indices, default=0) >= program.d_hidden:
            raise RequestError(
                "bad_option", f"there is no neuron {max(indices)}; this layer has 0 to {program.d_hidden - 1}"
            )

    async def read(self, program: Program) -> tuple[Embeddings, Codec]:
        """The body of a /v1 request, and its encoding."""
        exchange, options = self.exchange, self.options
        codec = codec_for(exchange.headers.get(b"content-type", b""), options)
        if codec is RAW and program.kind == "sequence" and options.lengths is None:
            raise RequestError("bad_option", f"model {quoted(self.name)} mixes tokens, so raw bytes need lengths=...")
        body, expected = await exchange.body(codec is JSON), Expected(self.name, program.d_in)
        if len(body) <= LARGE:
            return codec.decode(body, options, expected), codec
        if codec is JSON:
            exchange.hold(await asyncio.to_thread(parsing_bytes, body))
        return await asyncio.to_thread(codec.decode, body, options, expected), codec

    async def compute(
        self, program: Program, embeddings: Embeddings, width: int, number_bytes: int, chosen: Array | None = None
    ) -> Array:
        """Runs the real rows. The reply will have `width` numbers for each token, of `number_bytes` each."""
        exchange, sent = self.exchange, embeddings.rows
        size, limit = len(sent) * width * number_bytes, exchange.service.settings.max_reply_bytes
        if size > limit:
            raise too_large("reply", size, "--max-reply-bytes", limit)
        # The reply, and the float32 copies of input and output if the wire has another form.
        exchange.hold(size + (sent.dtype is not FLOAT32) * 4 * sent.size + (number_bytes != 4) * 4 * len(sent) * width)
        if sent.size <= LARGE:
            rows, lengths = embeddings.unpack(self.options.lengths)
        else:
            rows, lengths = await asyncio.to_thread(embeddings.unpack, self.options.lengths)
        if program.kind == "sequence":
            self.model.check_lengths(self.name, lengths)
        self.job = job = Job(program, rows, lengths if program.kind == "sequence" else None, exchange.deadline)
        if not job.tokens:
            return np.empty((0, width), FLOAT32)
        if self.options.edit:
            job.edit = self.options.edit
        if chosen is not None:
            job.chosen = chosen
        await exchange.run(job)
        return job.output

    async def reply(
        self, output: Array, encode: Callable[[Array], Sequence[Body]], headers: list[tuple[bytes, bytes]]
    ) -> None:
        chunks = encode(output) if output.nbytes <= LARGE else await asyncio.to_thread(encode, output)
        job = self.job
        queue = job.started - job.queued if job.tokens else 0.0
        metrics = self.exchange.service.metrics
        metrics.tokens[self.name] += job.tokens
        metrics.queue_seconds.observe(queue)
        headers.append((b"x-model-fingerprint", self.model.manifest.fingerprint.encode()))
        headers.append(
            (b"server-timing", b"queue;dur=%.3f, compute;dur=%.3f" % (queue * 1e3, job.compute_seconds * 1e3))
        )
        await self.exchange.reply(200, headers, chunks)


async def transform(exchange: Exchange, model: str, layer: str | None = None) -> None:
    call = Call(exchange, model, parse_options(Options, exchange.scope["query_string"]))
    program = call.program(layer)
    embeddings, codec = await call.read(program)
    number_bytes = JSON_NUMBER_BYTES if codec is JSON else embeddings.dtype.itemsize
    output = await call.compute(program, embeddings, program.d_out, number_bytes)
    await call.reply(
        output, lambda rows: codec.encode(embeddings.pack(rows), embeddings), [(b"content-type", codec.media_type)]
    )
