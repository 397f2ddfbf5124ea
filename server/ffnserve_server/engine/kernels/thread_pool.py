"""Runs a program's steps in one native call, and shares each step's tasks among the pool's threads.

The thread that calls is the leader. It posts each step in the shared state, works on it, and waits for its last task.
Helpers sleep between calls. They claim tasks from that state and read nothing else until they hold one, so the leader
never waits for a helper to wake, and one that wakes too late does no harm. None of this needs the GIL.
"""

import ctypes
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from ... import openmp
from .codegen.code import Code
from .codegen.compiler import Compiler
from .codegen.memory import Slot, address_of
from .codegen.step import BLOCK_ROWS, COLUMNS, COUNT, FUNCTION
from .codegen.values import ADDRESS, I64, Pointer, Value

# These are the words of the shared state. Those that threads write often are a cache line apart.
_UNCLAIMED, _UNFINISHED, _RUNNING = 0, 16, 32
_STEP, _TASKS, _THREADS, _FRAME = 48, 49, 50, 51
_ARRIVALS, _STEPS = 52, 53  # These two are for a borrowed team.
_WANTED, _GENERATION = 64, 65  # The mutex guards these two.
_MUTEX, _CONDITION = 80, 96
_STATE_WORDS = 112
# A waiting thread looks this many times before it offers its core to another.
_SPINS = 4000


class NativeThreadPool:
    def __init__(self, compiler: Compiler, frame: np.ndarray[tuple[int, ...], np.dtype[np.int64]]) -> None:
        self._state = np.zeros(_STATE_WORDS, np.int64)
        self._frame, self._state[_FRAME] = frame, address_of(frame)
        self._generation = 0
        state = address_of(self._state)

        def compiled(generator: Callable[[Code], None], count: int) -> Callable[..., None]:
            address = compiler.function(generator, (ADDRESS, *[I64] * count))
            return partial(ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + count))(address), state)

        library = ctypes.CDLL(None)
        library.pthread_mutex_init(ctypes.c_void_p(state + 8 * _MUTEX), None)
        library.pthread_cond_init(ctypes.c_void_p(state + 8 * _CONDITION), None)
        # It takes the address of a list of steps that ends in 0, the tokens, x's and y's addresses, and the helpers.
        self.run = compiled(_lead, 5)
        self._help, self._dismiss = compiled(_help, 1), compiled(_dismiss, 0)
        self._compiler, self._address = compiler, ctypes.c_void_p(state)

    @cached_property
    def _member(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._compiler.function(_team_member, (ADDRESS,)))

    def run_on_team(self, steps: int, tokens: int, x: int, y: int, helpers: int) -> None:
        """Like `run`, on the OpenMP threads that the caller has lent."""
        state, library = self._state, openmp.runtime()
        assert library is not None
        self._frame[: Slot.OUTPUT + 1] = tokens, x, y
        state[_THREADS], state[_RUNNING], state[_ARRIVALS], state[_STEPS] = helpers + 1, 1, 0, steps
        library.GOMP_parallel(self._member, self._address, openmp.loan.threads, 0)

    def worker_loop(self) -> Callable[[], None]:
        """What a thread calls to work for this pool. It returns after the next `dismiss`, even if that came first."""
        generation = self._generation
        return lambda: self._help(generation)

    def dismiss(self) -> None:
        self._generation += 1
        self._dismiss()


def _lead(code: Code) -> None:
    state, steps, tokens, x, y, helpers = code.arguments
    state = state.viewed(I64)
    frame = code.pointer(state[_FRAME], I64)
    frame[Slot.TOKENS], frame[Slot.INPUT], frame[Slot.OUTPUT] = tokens, x, y
    state[_THREADS] = helpers + 1
    with code.when(helpers > 0):
        _exchange(state + _RUNNING, code.constant(1))
        code.call("pthread_mutex_lock", state + _MUTEX)
        state[_WANTED] = helpers
        code.call("pthread_mutex_unlock", state + _MUTEX)
        for _ in code.range(0, helpers):
            code.call("pthread_cond_signal", state + _CONDITION)
    _post_steps(code, state, code.pointer(steps, I64))


def _team_member(code: Code) -> None:
    """The first to arrive leads."""
    state = code.arguments[0].viewed(I64)
    arrival = Value(code.builder, code.builder.atomic_rmw("add", (state + _ARRIVALS).node, I64(1), "seq_cst"))
    with code.when(arrival.equals(0)):
        _post_steps(code, state, code.pointer(state[_STEPS], I64))
    with code.when((arrival > 0) & (arrival < state[_THREADS])):
        _work_while(code, state, state + _RUNNING)


def _post_steps(code: Code, state: Pointer, steps: Pointer) -> None:
    frame, index = code.pointer(state[_FRAME], I64), code.variable(0)
    with code.loop() as finish_if:
        finish_if(steps[index].equals(0))
        step = code.pointer(steps[index], I64)
        tasks = frame[step[COUNT]].ceil_div(step[BLOCK_ROWS]) * step[COLUMNS]
        alone = state[_THREADS].equals(1) | tasks.equals(1)
        with code.when(alone):
            code.call(step[FUNCTION], step, frame, code.constant(0), tasks)
        with code.when(alone.equals(0)):
            state[_STEP], state[_TASKS] = steps[index], tasks
            _exchange(state + _UNFINISHED, tasks)
            _exchange(state + _UNCLAIMED, tasks)
            _work_while(code, state, state + _UNFINISHED)
        index.set(index + 1)
    _exchange(state + _RUNNING, code.constant(0))


def _help(code: Code) -> None:
    state, generation = code.arguments[0].viewed(I64), code.arguments[1]
    code.call("pthread_mutex_lock", state + _MUTEX)
    with code.loop() as leave_if:
        leave_if(state[_GENERATION] > generation)
        wanted = state[_WANTED] > 0
        with code.when(wanted):
            state[_WANTED] = state[_WANTED] - 1
            code.call("pthread_mutex_unlock", state + _MUTEX)
            _work_while(code, state, state + _RUNNING)
            code.call("pthread_mutex_lock", state + _MUTEX)
        with code.when(wanted.equals(0)):
            code.call("pthread_cond_wait", state + _CONDITION, state + _MUTEX)
    code.call("pthread_mutex_unlock", state + _MUTEX)


def _dismiss(code: Code) -> None:
    state = code.arguments[0].viewed(I64)
    code.call("pthread_mutex_lock", state + _MUTEX)
    state[_GENERATION] = state[_GENERATION] + 1
    code.call("pthread_mutex_unlock", state + _MUTEX)
    code.call("pthread_cond_broadcast", state + _CONDITION)


def _work_while(code: Code, state: Pointer, flag: Pointer) -> None:
    """Does whatever tasks are posted, until the word at `flag` is 0."""
    builder, spins = code.builder, code.variable(0)
    with code.loop() as leave_if:
        leave_if(_read(flag).equals(0))
        unclaimed = _read(state + _UNCLAIMED)
        with code.when(unclaimed > 0):
            # Long runs of tasks come first, for the sake of prefetching, and short ones last, to finish together.
            count = unclaimed.ceil_div(_read(state + _THREADS) * 2)
            claim = builder.cmpxchg((state + _UNCLAIMED).node, unclaimed.node, (unclaimed - count).node, "seq_cst")
            with code.when(Value(builder, builder.extract_value(claim, 1))):
                step, first = code.pointer(state[_STEP], I64), state[_TASKS] - unclaimed
                code.call(step[FUNCTION], step, code.pointer(state[_FRAME], I64), first, first + count)
                builder.atomic_rmw("sub", (state + _UNFINISHED).node, count.node, "seq_cst")
                spins.set(0)
        spins.set(spins + 1)
        with code.when(spins > _SPINS):
            code.call("sched_yield")


def _read(word: Pointer) -> Value:
    return Value(word.builder, word.builder.load_atomic(word.node, "seq_cst", 8, typ=I64))


def _exchange(word: Pointer, value: Value) -> None:
    word.builder.atomic_rmw("xchg", word.node, value.node, "seq_cst")
