"""Inference for a caller in this process, whose rows are an array already."""

from typing import NamedTuple

import numpy as np

from ..core.request import FLOAT32, Result
from ..core.service import Service
from ..core.ticket import Steps, Ticket
from ..engine import Array
from .embeddings import Embeddings
from .options import CommonOptions, validated


class ArrayCall(NamedTuple):
    model: str
    layer: str | None
    kind: type[CommonOptions]  # This says which of the routes it stands for.
    options: dict[str, object]
    rows: Array  # [tokens, d_in]
    out: Array | None  # [tokens, d_out] in the type of the rows, unless the call reads neurons or experts

    def answer(self, service: Service, ticket: Ticket) -> Steps[Result]:
        """The limits count the rows as a body, and `out` as a reply."""
        model = service.model(self.model)
        ticket.model_name = self.model
        request = validated(self.kind, self.options).request(self.model, self.layer)
        plan, rows, out, lengths = model.plan(request), self.rows, self.out, request.lengths
        service.check_body_size(rows.nbytes, is_json=False)
        out_bytes = 0 if out is None else out.nbytes
        service.check_reply_size(out_bytes)
        ticket.hold(rows.nbytes + out_bytes)
        if out is None or out.dtype is FLOAT32:
            return (yield from service.run(ticket, plan, rows, lengths, out))
        result = yield from service.run(ticket, plan, rows, lengths)
        narrowed = yield from ticket.compute(out_bytes, Embeddings(rows, (len(rows),), out.dtype).pack, result.rows)
        yield from ticket.compute(out_bytes, np.copyto, out, narrowed)
        return result
