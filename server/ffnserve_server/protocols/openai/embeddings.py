"""POST /v1/embeddings: the upstream service turns texts into vectors, and the named model transforms those."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from ffnserve_ir.errors import quoted

from ...core.plan import Plan
from ...core.service import Service
from ...core.ticket import Steps, Ticket
from ...errors import RequestError, too_large
from ..codecs import JSON
from ..compression import compression_of, inflate
from ..messages import Body, Head, Reply, result_headers
from ..open_inference_models import split_name
from ..options import CommonOptions
from .bodies import EmbeddingsRequest, Inputs, Vectors, parsed_bytes, read_request, reply_bytes, write_reply

# It asks the upstream for these inputs' vectors, which should have this width, and charges its reply to the ticket.
Embed = Callable[[Inputs, int, Ticket], Coroutine[Any, Any, Vectors]]

# The body is parsed in one step, which must not hold up the event loop for long.
MAX_BODY_BYTES = 16 << 20


class EmbeddingsCall:
    model_name = ""  # The body names the model.
    timeout: float | None = None
    is_json = True

    def __init__(self, embed: Embed | None, service: Service, head: Head) -> None:
        if embed is None:
            raise RequestError(
                "unknown_route",
                "this route is off; start the server with --embeddings-url URL, the address of a service "
                "that embeds texts by OpenAI's API, such as TEI, vLLM or Ollama",
            )
        service.check_ready()
        if head.query:
            raise RequestError("bad_option", "this route takes no option in its URL; leave out the query")
        self._embed, self._service, self._compression = embed, service, compression_of(head)

    def expected_bytes(self, size: int, sample: bytes) -> int:
        """The texts as sent, as parsed and as sent on. The room for their vectors is not known until they are read."""
        return 4 * size

    def answer(self, ticket: Ticket, body: Body) -> Steps[Reply]:
        service = self._service
        request = yield from self._read(ticket, body)
        plan, inputs = self._plan(ticket, request), request.inputs()
        # The upstream's work may cost money, so whatever can be refused without it is refused first.
        service.check_reply_size(size := reply_bytes(request, plan.result_width))
        ticket.hold(size + 8 * len(inputs) * plan.d_in)

        asked = monotonic()
        rows, usage = yield from ticket.wait_for(asyncio.create_task(self._embed(inputs, plan.d_in, ticket)))
        timing = b"server-timing: upstream;dur=%.3f\r\n" % ((monotonic() - asked) * 1e3)
        if rows.shape[1] != plan.d_in:
            raise RequestError(
                "wrong_width",
                f"the embeddings service gives vectors of width {rows.shape[1]}; model {quoted(request.model)} takes "
                f"{plan.d_in}. Name a model that was made for that service's vectors",
            )
        result = yield from service.run(ticket, plan, rows, None)
        chunks = yield from write_reply(request, result.rows, usage)
        return Reply(200, result_headers(JSON, result) + timing, chunks)

    def _read(self, ticket: Ticket, body: Body) -> Steps[EmbeddingsRequest]:
        if self._compression:
            body = yield from inflate(body, self._compression, True, self._service.settings, ticket)
        if len(body) > MAX_BODY_BYTES:
            raise too_large("body", len(body), "this route", MAX_BODY_BYTES)
        ticket.hold(len(body) + parsed_bytes(text := bytes(body)))
        return read_request(text)

    def _plan(self, ticket: Ticket, request: EmbeddingsRequest) -> Plan:
        name, layer = split_name(request.model)
        model = self._service.repository.get(name)  # An admitted request is answered even while the server drains.
        ticket.model_name = name
        if layer is None and not model.whole:
            example = quoted(f"{name}/layers/{next(iter(model.layers))}")
            raise RequestError("layer_required", f"name a layer of model {quoted(name)}, such as {example}")
        plan = model.plan(CommonOptions().request(name, layer))
        if plan.is_sequence:
            message = f"model {quoted(name)} takes a sequence of tokens, and this route has one vector for each text"
            raise RequestError("bad_option", f"{message}; name a position-wise model")
        if request.dimensions not in (None, plan.result_width):
            # Cutting a vector short keeps its meaning only if the model was trained for that, which we cannot know.
            message = f"dimensions is {request.dimensions}; model {quoted(name)} gives {plan.result_width}"
            raise RequestError("bad_option", f"{message}. Leave dimensions out")
        return plan
