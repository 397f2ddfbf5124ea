"""Calls to a service that runs on a thread of this process."""

import os
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ffnserve_server.core.request import Result
from ffnserve_server.core.service import Service
from ffnserve_server.core.settings import Settings
from ffnserve_server.errors import RequestError
from ffnserve_server.protocols.arrays import ArrayCall
from ffnserve_server.protocols.descriptions import ModelInfo, ModelList, Neuron
from ffnserve_server.protocols.options import CommonOptions, ExpertOptions, GradientOptions, NeuronOptions, Options
from ffnserve_server.protocols.status import STATUSES
from ffnserve_server.runtime.embedded import EmbeddedService

from ...errors import BY_STATUS, FfnserveError
from ...sources import resolve
from ..packing import Array
from . import CallOptions, Choice, Info

P = ParamSpec("P")
T = TypeVar("T")

# All the copies of one transport in a process are the same object, so they load their models once.
_by_identity = weakref.WeakValueDictionary[str, "InProcessTransport"]()
# Spark unpickles a copy for each task and drops it afterwards, so the last few stay loaded for the next task.
_last_unpickled = deque["InProcessTransport"](maxlen=4)
_unpickling = threading.Lock()


def _with_client_errors(method: Callable[P, T]) -> Callable[P, T]:
    """Raises what the client would make of the server's refusal."""

    @wraps(method)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        try:
            return method(*arguments, **named)
        except RequestError as error:
            status = STATUSES[error.code]
            raise BY_STATUS.get(status, FfnserveError)(str(error), error.code, status) from None

    return call


class InProcessTransport:
    """Loads its models on first use, and again after it has been closed, forked or unpickled."""

    def __init__(self, settings: Settings, identity: str = "", fingerprints: dict[str, str] | None = None) -> None:
        self._settings, self._identity = settings, identity or secrets.token_hex()
        self._fingerprints = fingerprints or {}  # Each model had this one when it was first loaded, in any process.
        self._embedded: EmbeddedService | None = None
        self._opening = threading.Lock()
        _by_identity[self._identity] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self._settings, self._identity, self._fingerprints)

    def __del__(self) -> None:
        if self._embedded:
            self._embedded.stop()  # The collector may run on the service's own thread, so this cannot wait.

    def open(self) -> EmbeddedService:
        with self._opening:
            if self._embedded is None or not self._embedded.is_open:
                self._embedded = EmbeddedService(self._settings, resolve)
                if not self._settings.watch:
                    loaded = self._embedded.service.repository.models.items()
                    found = {name: model.manifest.fingerprint for name, model in loaded}
                    self._fingerprints = found | self._fingerprints
            return self._embedded

    def close(self) -> None:
        with self._opening:
            embedded, self._embedded = self._embedded, None
        if embedded:
            embedded.close()

    @_with_client_errors
    def models(self) -> list[Info]:
        return [model.model_dump(mode="json") for model in ModelList.of(self.open().service).models]

    @_with_client_errors
    def describe(self, model: str, layer: str | None) -> Info:
        service = self._service_with(model)
        found = service.model(model)
        layers = [] if layer is None else [found.layer(model, layer)]
        return ModelInfo.of(model, found, service, layers).model_dump(mode="json")

    @_with_client_errors
    def neuron(self, model: str, layer: str | None, index: int) -> Info:
        return Neuron.of(model, self._service_with(model).model(model), layer, index).model_dump(mode="json")

    def transform(self, call: CallOptions, rows: Array, lengths: Sequence[int] | None, out: Array) -> None:
        given: dict[str, Any] = call.edits() | ({} if lengths is None else {"lengths": lengths})
        self._infer(call, GradientOptions if call.backward else Options, given, rows, out)

    def neurons(self, call: CallOptions, choice: Choice, rows: Array, indices: Array, values: Array) -> None:
        by = "attribution" if call.backward else "activation"
        result = self._infer(call, NeuronOptions, {**call.edits(), **choice._asdict(), "by": by}, rows)
        _fill_reading(result, indices, values)

    def experts(self, call: CallOptions, rows: Array, indices: Array, weights: Array) -> None:
        _fill_reading(self._infer(call, ExpertOptions, {}, rows), indices, weights)

    @_with_client_errors
    def _infer(
        self, call: CallOptions, kind: type[CommonOptions], given: dict[str, Any], rows: Array, out: Array | None = None
    ) -> Result:
        options = {"part": call.part, "fingerprint": call.fingerprint, **given}
        return self.open().infer(ArrayCall(call.model, call.layer, kind, options, rows, out))

    def _service_with(self, model: str) -> Service:
        """Every call begins with a description, so this keeps one job from mixing versions across its processes."""
        service = self.open().service
        found = service.model(model).manifest.fingerprint
        if (first := self._fingerprints.get(model, found)) != found:
            raise RequestError(
                "wrong_fingerprint",
                f'model "{model}" had fingerprint {first} when this LocalClient was made, and its files now have '
                f"{found}; give every process the same files, or make a new LocalClient",
            )
        return service


def _fill_reading(result: Result, indices: Array, values: Array) -> None:
    assert result.neurons is not None
    np.copyto(indices, result.neurons)
    np.copyto(values, result.rows)


def _unpickle(settings: Settings, identity: str, fingerprints: dict[str, str]) -> InProcessTransport:
    with _unpickling:
        transport = _by_identity.get(identity)
        if transport is None:
            transport = InProcessTransport(settings, identity, fingerprints)
            _last_unpickled.append(transport)
        return transport


def _renew_locks() -> None:
    """Another thread may have held one at the fork, and the child does not have that thread."""
    global _unpickling
    _unpickling = threading.Lock()
    for transport in _by_identity.values():
        transport._opening = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
