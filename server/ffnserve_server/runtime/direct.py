"""Runs a lone, quick call on its caller's thread. Handing it to the loop and back would take as long as computing it.

Only a call that the service has answered before, with as many rows or more, runs so. That one passed every check on
its options and its size. If anything else is amiss, the call goes to the service after all, which says what.
"""

import threading
from collections.abc import Hashable
from time import monotonic
from weakref import WeakKeyDictionary

import numpy as np

from ..core.model import Model
from ..core.request import FLOAT32, Result
from ..core.service import Service
from ..core.validation import all_finite
from ..engine import Program
from ..protocols.arrays import ArrayCall
from ..protocols.options import validated

# Neither a deadline nor Ctrl-C can end such a call, so it must be short.
_QUICK_SECONDS = 0.05


class DirectCalls:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.running = threading.Lock()
        # For each kind of call, this has its program and the most rows that were answered quickly.
        self._known = WeakKeyDictionary[Model, dict[Hashable, tuple[Program, int]]]()

    def learn(self, call: ArrayCall, result: Result) -> None:
        """Notes a call that the service has just answered."""
        service, key = self._service, _key(call)
        model = service.repository.models.get(call.model)
        is_quick = result.compute_seconds < min(_QUICK_SECONDS, service.settings.timeout / 10)
        if key and is_quick and model and model.manifest.fingerprint == result.fingerprint:
            plan = model.plan(validated(call.kind, call.options).request(call.model, call.layer))
            known, tokens = self._known.setdefault(model, {}), len(call.rows)
            is_one_batch = 0 < tokens <= min(service.batch_tokens, plan.max_tokens)
            if is_one_batch and model.device.name == "cpu" and not plan.is_sequence:
                known[key] = plan.key.program, max(tokens, known[key][1] if key in known else 0)

    def answer(self, call: ArrayCall) -> Result | None:
        """None if the service must answer it. Calls that come together go there too, and share batches."""
        service, rows, out = self._service, call.rows, call.out
        model = service.repository.models.get(call.model)
        if model is None or out is None or service.ledger.tickets or service.state != "ready":
            return None
        program, most = self._known.get(model, {}).get(_key(call), (None, 0))
        if program is None or not 0 < len(rows) <= most or not self.running.acquire(blocking=False):
            return None
        try:
            started = monotonic()
            if not all_finite(x := np.require(rows, FLOAT32, ["C", "A"])):
                return None
            if out.dtype is FLOAT32 and program.takes_out:
                program.run(x, out=out)
            else:
                with np.errstate(over="ignore"):
                    out[:] = program.run(x)
            if not all_finite(out if out.dtype is FLOAT32 else out.astype(FLOAT32)):
                return None
        except Exception:  # The service will meet it too, and log it.
            return None
        finally:
            self.running.release()
        service.metrics.requests[call.model, "ok"] += 1
        service.metrics.tokens[call.model] += len(rows)
        return Result(out, None, model.manifest.fingerprint, 0, monotonic() - started)


def _key(call: ArrayCall) -> Hashable:
    """None for a call with edits, lengths or a reading, of which there could be no end of kinds."""
    options = call.options
    if call.out is None or options.keys() != {"part", "fingerprint"}:
        return None
    return call.layer, call.kind, options["part"], options["fingerprint"], call.rows.dtype, call.rows.shape[1]
