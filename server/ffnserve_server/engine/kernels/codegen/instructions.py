"""Integer operations that LLVM will not find by itself, so each target's instruction is named here."""

from collections.abc import Sequence

from llvmlite import ir

from .code import Code
from .values import I8, I16, I32, Type, Value, call, vector


def _intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    builder = arguments[0].builder
    return Value(builder, call(builder, f"llvm.{name}", result, *(each.node for each in arguments)))


def add_byte_products(code: Code, totals: Value, left: Value, right: Value) -> Value:
    """Adds four products to each 32-bit lane. `right` is signed. So is `left` on ARM, and on x86 it is unsigned."""
    name = f"x86.avx512.vpdpbusd.{32 * code.lanes}" if code.target.is_x86 else "aarch64.neon.sdot.v4i32.v16i8"
    return _intrinsic(name, totals.type, totals, left.viewed(I8), right.viewed(I8))


def byte_pair_products(code: Code, unsigned: Value, signed: Value) -> Value:
    """On x86, sums each two neighbouring bytes' products into 16 bits, where they must fit."""
    name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[code.lanes]
    return _intrinsic(f"x86.{name}", vector(I16, 2 * code.lanes), unsigned.viewed(I8), signed.viewed(I8))


def pair_products(code: Code, left: Value, right: Value) -> Value:
    """Each 32-bit lane holds two 16-bit integers, and becomes the sum of their two products."""
    left, right, lanes = left.viewed(I16), right.viewed(I16), code.lanes
    if code.target.is_x86:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
        return _intrinsic(f"x86.{name}", vector(I32, lanes), left, right)
    products = left.to(I32) * right.to(I32)
    return products.shuffled(range(0, 2 * lanes, 2)) + products.shuffled(range(1, 2 * lanes, 2))


def look_up_bytes(code: Code, table: Sequence[int], indices: Value) -> Value:
    """Replaces each byte with that entry of a table of 16."""
    builder, indices = code.builder, indices.viewed(I8)
    entries = Value(builder, ir.Constant(indices.type, list(table) * (code.lanes // 4)))
    if code.lanes > 4:
        name = {8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[code.lanes]
    elif code.target.is_arm:
        name = "aarch64.neon.tbl1.v16i8"
    else:
        found = indices.like(0)
        for index, entry in enumerate(table):
            found = found.like(entry).where(indices.equals(index), found)
        return found.viewed(I32)
    return _intrinsic(name, indices.type, entries, indices).viewed(I32)


def settled(code: Code, total: Value) -> Value:
    """The same vector, made here and now. LLVM would otherwise regroup a long integer sum, and run out of registers."""
    signature, register = ir.FunctionType(total.type, [total.type]), "v" if code.target.is_x86 else "w"
    return Value(code.builder, code.builder.asm(signature, "", f"={register},0", [total.node], side_effect=True))
