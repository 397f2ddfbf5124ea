"""Which `with` statements apply to the call that this thread is making."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from .passes import is_continuous_batch

T = TypeVar("T")


@dataclass(eq=False)
class Statement:
    scope: "Scope[Any]"
    item: Any
    what: str
    all_threads: bool
    was_used: bool = False
    passed_over: bool = False  # The model ran on a thread to which this does not apply.
    failure: Exception | None = None

    def lost(self) -> RuntimeError:
        return RuntimeError(
            f"{self.what} never applied, because the model ran on another thread; give all_threads=True"
        )


_OPEN: dict[int, Statement] = {}
_numbers, _lock, _eager = itertools.count(), threading.Lock(), ExitStack()
# The numbers of the `with` statements that this thread or task is inside.
_ENTERED: ContextVar[frozenset[int]] = ContextVar("entered", default=frozenset())
# While a checkpointed layer runs, or runs again, these are the statements of its first run.
PINNED: ContextVar[list[Statement] | None] = ContextVar("pinned", default=None)


def statements() -> list[Statement]:
    """Those that apply here, with the outermost first."""
    if (pinned := PINNED.get()) is not None:
        return pinned
    entered = _ENTERED.get()
    return [each for number, each in _OPEN.copy().items() if each.all_threads or number in entered]


class Scope(Generic[T]):
    """Threads that share a model do not see each other's `with` statements, unless one is for all threads."""

    def __init__(self) -> None:
        self.was_entered = False

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()  # A copy of a model is in no `with` statement, since no exit would reach it.

    def active(self) -> list[T]:
        """The outermost comes first."""
        if not self.was_entered:
            return []
        applying = [statement for statement in statements() if statement.scope is self]
        for statement in _OPEN.copy().values():
            if statement.scope is self and statement not in applying:
                statement.passed_over = True
                if is_continuous_batch():  # Its warm-up on the caller's own thread has counted as a use.
                    statement.failure = statement.lost()
        for statement in applying:
            statement.was_used = True
        return [statement.item for statement in applying]

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Hands a refusal to the `with` statements too, since generate_batch's thread would only log it."""
        try:
            yield
        except ValueError as error:
            for statement in statements():
                if statement.scope is self and is_continuous_batch():
                    statement.failure = error
            raise

    @contextmanager
    def holding(self, item: T, all_threads: bool, what: str) -> Iterator[None]:
        number, statement = next(_numbers), Statement(self, item, what, all_threads)
        with _lock:
            if not _OPEN:  # Compiled code knows nothing of edits, positions or hooks that came after it.
                _eager.enter_context(torch.compiler.set_stance("force_eager"))
            _OPEN[number], self.was_entered = statement, True
        _ENTERED.set(_ENTERED.get() | {number})
        try:
            yield
        finally:
            _ENTERED.set(_ENTERED.get() - {number})
            with _lock:
                del _OPEN[number]
                if not _OPEN:
                    _eager.close()
        if statement.failure:
            raise statement.failure
        if statement.passed_over and not statement.was_used:
            raise statement.lost()
