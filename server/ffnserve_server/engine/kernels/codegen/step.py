"""A step is one kernel with its arguments. Its work is cut into tasks, which threads share."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from .code import Code
from .compiler import Compiler
from .memory import Buffer, Slot, address_of
from .values import ADDRESS, F32, F64, I64, Pointer, Value

# A step's record starts with these four words, and its arguments follow.
FUNCTION, BLOCK_ROWS, COLUMNS, COUNT = range(4)
_HEAD_WORDS = 4
ALL_ROWS = 1 << 40  # A step whose blocks are this large is one task.


class Rows(NamedTuple):
    """A Buffer, as a generator sees it."""

    first: Pointer
    width: Value
    stride: Value

    def at(self, token: Value) -> Pointer:
        return self.first + token * self.stride


class Tasks(NamedTuple):
    """The tasks that one call of a kernel must do."""

    first: Value
    last: Value
    frame: Pointer


class Step:
    """`generator(code, tasks, **arguments)` emits the kernel.

    An int, a float, an array or a Buffer is read when the kernel runs, so layers of every shape share its code. The
    generator gets a Value, a Pointer or Rows in its place. Anything else, such as None, a name or a bool, reaches the
    generator as it is, and each distinct one compiles a kernel of its own.

    The frame has the number of rows in the slot `count`. They are cut evenly into blocks of at most `block_rows`, and
    there is a task for each block and column.
    """

    __slots__ = ("_arrays", "buffers", "record")  # A model has thousands of steps.

    def __init__(
        self,
        compiler: Compiler,
        generator: Callable[..., None],
        block_rows: int = 1,
        columns: int = 1,
        count: Slot = Slot.TOKENS,
        **arguments: Any,
    ) -> None:
        kinds: list[tuple[str, Hashable]] = []
        words: list[int] = []
        for name, argument in arguments.items():
            kinds.append((name, np.ndarray if isinstance(argument, np.ndarray) else _kind(argument)))
            words += _words(argument)
        function = compiler.function(_emit, (ADDRESS, ADDRESS, I64, I64), generator, tuple(kinds))
        self.record = np.array([function, block_rows, columns, count, *words], np.int64)
        self.buffers = tuple(argument for argument in arguments.values() if isinstance(argument, Buffer))
        # The record holds only addresses, so this keeps the arrays alive.
        self._arrays = tuple(argument for argument in arguments.values() if isinstance(argument, np.ndarray))


def _kind(argument: Hashable) -> Hashable:
    return type(argument) if type(argument) in (int, float, Buffer) else argument


def _words(argument: Any) -> list[int]:
    if isinstance(argument, np.ndarray):
        return [address_of(argument)]
    if type(argument) is float:
        return [int(np.float64(argument).view(np.int64))]
    if type(argument) is Buffer:
        return [argument.slot, argument.offset, argument.width, argument.stride]
    return [argument] if type(argument) is int else []


def _emit(code: Code, generator: Callable[..., None], kinds: tuple[tuple[str, Hashable], ...]) -> None:
    record, frame, first, last = code.arguments
    record, frame = record.viewed(I64), frame.viewed(I64)
    words = (record[index] for index in range(_HEAD_WORDS, _HEAD_WORDS + 4 * len(kinds)))
    arguments: dict[str, Any] = {}
    for name, kind in kinds:
        if kind is np.ndarray:
            arguments[name] = code.pointer(next(words), F32)
        elif kind is Buffer:
            arguments[name] = Rows(code.pointer(frame[next(words)], F32) + next(words), next(words), next(words))
        elif kind is float:
            arguments[name] = next(words).viewed(F64).to(F32)
        else:
            arguments[name] = next(words) if kind is int else kind
    generator(code, Tasks(first, last, frame), **arguments)
