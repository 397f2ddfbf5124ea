"""Which `with` statements apply to the call that this thread is making."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")
_numbers = itertools.count()
# The numbers of the `with` statements that this thread or task is inside.
_ENTERED: ContextVar[frozenset[int]] = ContextVar("entered", default=frozenset())


class Scope(Generic[T]):
    """Threads that share a model do not see each other's `with` statements, unless one is for all threads."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[T, bool]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()  # A copy of a model is in no `with` statement, since no exit would reach it.

    def active(self) -> list[T]:
        """The outermost comes first."""
        if not self._open:
            return []
        entered = _ENTERED.get()
        return [item for number, (item, for_all) in self._open.copy().items() if for_all or number in entered]

    @contextmanager
    def holding(self, item: T, all_threads: bool) -> Iterator[None]:
        number = next(_numbers)
        self._open[number] = item, all_threads
        _ENTERED.set(_ENTERED.get() | {number})
        try:
            yield
        finally:
            del self._open[number]
            _ENTERED.set(_ENTERED.get() - {number})
