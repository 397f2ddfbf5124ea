"""One function being generated: its loops, branches and calls.

A `for` over `Code.range` runs once in Python, and emits a loop around whatever its body emits. A `for` over Python's
own `range` unrolls. In the same way `with code.when(...)` emits a branch, and a plain `if` chooses what to emit.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from .target import Target
from .values import ADDRESS, I8, I32, I64, VOID, Operand, Pointer, Type, Value, Variable, call, suffix, vector


class Span(NamedTuple):
    """One vector's worth of a row. At the row's end, `mask` keeps loads and stores from passing it."""

    start: Value
    lanes: int
    mask: Value | None

    def load(self, row: Pointer) -> Value:
        """Lanes past the end are zero."""
        if self.mask is None:
            return (row + self.start).load(self.lanes)
        type_ = vector(row.element, self.lanes)
        arguments = (row + self.start).node, I32(1), self.mask.node, ir.Constant(type_, None)
        return Value(row.builder, call(row.builder, f"llvm.masked.load.{suffix(type_)}.p0", type_, *arguments))

    def store(self, row: Pointer, value: Value) -> None:
        if self.mask is None:
            (row + self.start).store(value)
        else:
            arguments = value.node, (row + self.start).node, I32(1), self.mask.node
            call(row.builder, f"llvm.masked.store.{suffix(value.type)}.p0", VOID, *arguments)

    def inside(self, value: Value, outside: float = 0) -> Value:
        """`value`, with `outside` in the lanes past the end."""
        return value if self.mask is None else value.where(self.mask, outside)


class Code:
    """The function returns nothing, and each of its arguments is 64 bits: an integer, or an address."""

    def __init__(self, target: Target, name: str, parameters: Sequence[Type]) -> None:
        self.target, self.lanes = target, target.lanes
        self.module = ir.Module()
        self.module.triple = target.triple
        self._function = ir.Function(self.module, ir.FunctionType(VOID, parameters), name)
        self._function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self._function.append_basic_block())  # LLVM wants all stack space taken here.
        self._body = self._function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self.arguments: list[Any] = [
            Pointer(self.builder, node, I8) if node.type == ADDRESS else Value(self.builder, node)
            for node in self._function.args
        ]

    def finish(self) -> str:
        self._entry.branch(self._body)
        self.builder.ret_void()
        return str(self.module)

    def constant(self, number: Operand, element: Type = I64, lanes: int = 1) -> Value:
        if isinstance(number, Value):
            return number
        return Value(self.builder, ir.Constant(vector(element, lanes), None)).like(number)

    def variable(self, first: Operand) -> Variable:
        value = self.constant(first)
        return Variable(self.builder, self._stack(value.type, None), value)

    def array(self, element: Type, count: int) -> Pointer:
        """Uninitialised space on the running thread's stack."""
        slot = self._stack(element, count)
        slot.align = 64
        return Pointer(self.builder, slot, element)

    def _stack(self, type_: Type, count: int | None) -> Any:
        slot = self._entry.alloca(type_, count)
        slot.type = ADDRESS
        return slot

    def pointer(self, address: Value, element: Type) -> Pointer:
        return Pointer(self.builder, self.builder.inttoptr(address.node, ADDRESS), element)

    def address(self, pointer: Pointer) -> Value:
        return Value(self.builder, self.builder.ptrtoint(pointer.node, I64))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.node):
            yield

    @contextmanager
    def loop(self) -> Iterator[Callable[[Value], None]]:
        """Repeats its body. It gives a function that leaves the loop if a condition holds."""
        top, after = self.builder.append_basic_block(), self.builder.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = self.builder.append_basic_block()
            self.builder.cbranch(condition.node, after, rest)
            self.builder.position_at_end(rest)

        self.builder.branch(top)
        self.builder.position_at_end(top)
        yield leave_if
        self.builder.branch(top)
        self.builder.position_at_end(after)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.loop() as leave_if:
            leave_if(index >= stop)
            yield index.now()
            index.set(index + step)

    def spans(self, width: Value) -> Iterator[Span]:
        """Covers a row. The body is emitted twice: for whole vectors, and with a mask for what is left."""
        whole = width - width % self.lanes
        for start in self.range(0, whole, self.lanes):
            yield Span(start, self.lanes, None)
        with self.when(whole < width):
            yield self.span_at(whole, width)

    def span_at(self, start: Value, width: Value) -> Span:
        """The vector at `start` in a row of this width, which may end before the vector does, or before it starts."""
        lane_numbers = Value(self.builder, ir.Constant(vector(I32, self.lanes), list(range(self.lanes))))
        return Span(start, self.lanes, lane_numbers < (width - start).to(I32))

    def call(self, function: Value | str, *arguments: Value | Pointer) -> None:
        """Calls generated code by its address, or the C library by name."""
        nodes = [argument.node for argument in arguments]
        if isinstance(function, str):
            call(self.builder, function, VOID, *nodes)
        else:
            signature = ir.FunctionType(VOID, [node.type for node in nodes])
            self.builder.call(self.builder.inttoptr(function.node, signature.as_pointer()), nodes)
