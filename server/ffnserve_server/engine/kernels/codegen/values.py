"""Numbers and addresses of the code being generated. Arithmetic on them computes nothing now: it emits LLVM IR."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any  # llvmlite has no type annotations.
BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
ADDRESS, VOID = ir.PointerType(), ir.VoidType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}

Operand: TypeAlias = "Value | float"


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes) if lanes > 1 else element


def bits_of(element: Type) -> int:
    return _FLOAT_BITS.get(element) or int(element.width)


def suffix(type_: Type) -> str:
    """How an intrinsic's name spells this type, such as v16f32."""
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{suffix(type_.element)}"
    return f"{'f' if type_ in _FLOAT_BITS else 'i'}{bits_of(type_)}"


def call(builder: Any, name: str, result: Type, *arguments: Any) -> Any:
    """Calls one of LLVM's intrinsics, or a function of the C library."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments)


class Value:
    """A scalar or a vector. Integers are signed. A Python number or a scalar stands for itself in every lane."""

    def __init__(self, builder: Any, node: Any) -> None:
        self.builder, self._node = builder, node
        self.type: Type = node.type

    @property
    def node(self) -> Any:
        return self._node

    @property
    def lanes(self) -> int:
        return int(self.type.count) if isinstance(self.type, ir.VectorType) else 1

    @property
    def element(self) -> Type:
        return self.type.element if self.lanes > 1 else self.type

    def like(self, other: Operand) -> "Value":
        """`other`, with as many lanes as this has."""
        if not isinstance(other, Value):
            number = float(other) if self.element in _FLOAT_BITS else other
            return Value(self.builder, ir.Constant(self.type, number))
        return other.spread(self.lanes) if other.lanes < self.lanes else other

    def spread(self, lanes: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.type, lanes), ir.Undefined)
        return Value(self.builder, self.builder.insert_element(empty, self.node, I32(0))).shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes of `other` are numbered after these."""
        node, indices = self.node, ir.Constant(ir.VectorType(I32, len(order)), list(order))
        return Value(self.builder, self.builder.shuffle_vector(node, other.node if other else node, indices))

    def to(self, element: Type, signed: bool = True) -> "Value":
        """The same numbers in another type. A float that becomes an integer loses its fraction."""
        builder, wider = self.builder, bits_of(element) > bits_of(self.element)
        if self.element in _FLOAT_BITS and element not in _FLOAT_BITS:
            convert = builder.fptosi
        elif self.element in _FLOAT_BITS:
            convert = builder.fpext if wider else builder.fptrunc
        elif element in _FLOAT_BITS:
            convert = builder.sitofp
        else:
            convert = (builder.sext if signed else builder.zext) if wider else builder.trunc
        return Value(builder, convert(self.node, vector(element, self.lanes)))

    def viewed(self, element: Type) -> "Value":
        """The same bits in another type."""
        lanes = self.lanes * bits_of(self.element) // bits_of(element)
        return Value(self.builder, self.builder.bitcast(self.node, vector(element, lanes)))

    def apply(self, intrinsic: str, *others: Operand) -> "Value":
        """An intrinsic whose arguments and result all have this type, such as sqrt."""
        nodes = [self.node, *(self.like(other).node for other in others)]
        return Value(self.builder, call(self.builder, f"llvm.{intrinsic}.{suffix(self.type)}", self.type, *nodes))

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        return self.apply("fmuladd", factor, addend)

    def fold(self, operation: str) -> "Value":
        """The lanes joined into one scalar by `add`, or by an intrinsic such as `smax`."""
        value = self
        while value.lanes > 2:
            half = value.lanes // 2
            low, high = value.shuffled(range(half)), value.shuffled(range(half, 2 * half))
            value = low + high if operation == "add" else low.apply(operation, high)
        low, high = (Value(self.builder, self.builder.extract_element(value.node, I32(lane))) for lane in (0, 1))
        return low + high if operation == "add" else low.apply(operation, high)

    def where(self, condition: "Value", other: Operand) -> "Value":
        """Gives this value where the condition holds, and `other` elsewhere."""
        return Value(self.builder, self.builder.select(condition.node, self.node, self.like(other).node))

    def lane_bits(self) -> "Value":
        """A vector of conditions as one integer, with the first lane in its lowest bit."""
        return self.viewed(ir.IntType(self.lanes)).to(I64, signed=False)

    def lowest_bit(self) -> "Value":
        """The position of the lowest bit that is set."""
        return Value(self.builder, self.builder.cttz(self.node, BOOL(0)))

    def ceil_div(self, divisor: Operand) -> "Value":
        return (self + divisor - 1) // divisor

    def equals(self, other: Operand) -> "Value":
        return self._compare("==", other)

    def _compare(self, operator: str, other: Operand) -> "Value":
        """Any comparison with NaN is false."""
        compare = self.builder.fcmp_ordered if self.element in _FLOAT_BITS else self.builder.icmp_signed
        return Value(self.builder, compare(operator, self.node, self.like(other).node))

    def _binary(self, instruction: str, other: Operand) -> "Value":
        emit = getattr(self.builder, f"f{instruction}" if self.element in _FLOAT_BITS else instruction)
        return Value(self.builder, emit(self.node, self.like(other).node))

    def __add__(self, other: Operand) -> "Value":
        return self._binary("add", other)

    def __radd__(self, other: float) -> "Value":
        return self + other

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("div", other)

    def __floordiv__(self, other: Operand) -> "Value":
        """Neither side may be negative. The same holds for `%`."""
        return self._binary("udiv", other)

    def __mod__(self, other: Operand) -> "Value":
        return self._binary("urem", other)

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> "Value":
        """Shifts zeros in."""
        return self._binary("lshr", other)

    def signed_shift(self, other: Operand) -> "Value":
        """Shifts to the right, and copies of the sign in."""
        return self._binary("ashr", other)

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare(">=", other)


class Variable(Value):
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, builder: Any, slot: Any, first: Value) -> None:
        self.builder, self._slot, self.type = builder, slot, first.type
        self.set(first)

    @property
    def node(self) -> Any:
        return self.builder.load(self._slot, typ=self.type)

    def now(self) -> Value:
        return Value(self.builder, self.node)

    def set(self, value: Operand) -> None:
        self.builder.store(self.like(value).node, self._slot)


class Pointer:
    """An address, and the type of what lies there. Adding to it counts elements. Nothing need be aligned."""

    def __init__(self, builder: Any, node: Any, element: Type) -> None:
        self.builder, self.node, self.element = builder, node, element

    def __add__(self, offset: "Value | int") -> "Pointer":
        index = offset.node if isinstance(offset, Value) else I64(offset)
        return Pointer(self.builder, self.builder.gep(self.node, [index], source_etype=self.element), self.element)

    def __getitem__(self, index: "Value | int") -> Value:
        return (self + index).load()

    def __setitem__(self, index: "Value | int", value: Operand) -> None:
        (self + index).store(value if isinstance(value, Value) else Value(self.builder, self.element(value)))

    def viewed(self, element: Type) -> "Pointer":
        return Pointer(self.builder, self.node, element)

    def load(self, lanes: int = 1) -> Value:
        return Value(self.builder, self.builder.load(self.node, typ=vector(self.element, lanes), align=1))

    def store(self, value: Value) -> None:
        self.builder.store(value.node, self.node, align=1)

    def prefetch(self) -> None:
        """Asks for this address to be brought into the cache. It never faults, so it may point past an array's end."""
        read, second_level, data = I32(0), I32(2), I32(1)
        call(self.builder, "llvm.prefetch.p0", VOID, self.node, read, second_level, data)
