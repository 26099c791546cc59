"""A small language for SIMD loops. Using a `Value` emits LLVM instructions; nothing is computed.

The instructions are portable, and carry no fast-math flags: each rounds exactly as torch's does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_BYTES = {I8: 1, I16: 2, I32: 4, I64: 8, F16: 2, F32: 4, F64: 8}

# Values handled at once: two AVX2 registers, and one NVFP4 group.
LANES = 16

# A kernel is given an array of 64-bit words: two counters that start at zero, then its arguments.
_WORK_TAKEN, _THREADS_SEEN, FIRST_ARGUMENT = range(3)

Operand: TypeAlias = "Value | float"


def _type(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


@dataclass(frozen=True)
class Value:
    """A scalar or a vector. Integers are signed; a scalar operand is repeated to every lane."""

    code: Code
    llvm: ir.Value

    @property
    def lanes(self) -> int:
        return getattr(self.llvm.type, "count", 1)

    @property
    def element(self) -> ir.Type:
        return getattr(self.llvm.type, "element", self.llvm.type)

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def _operands(self, other: Operand) -> tuple[ir.Value, ir.Value]:
        if not isinstance(other, Value):
            other = self.code.constant(self.element, other)
        lanes = max(self.lanes, other.lanes)
        return self.repeat(lanes).llvm, other.repeat(lanes).llvm

    def _apply(self, instruction: str, other: Operand) -> Value:
        return Value(self.code, getattr(self.code.builder, instruction)(*self._operands(other)))

    def __add__(self, other: Operand) -> Value:
        return self._apply("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._apply("fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.code.constant(self.element, other) / self

    def __floordiv__(self, other: Operand) -> Value:
        """For values that are not negative."""
        return self._apply("udiv", other)

    def __and__(self, other: Operand) -> Value:
        return self._apply("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self._apply("or_", other)

    def __xor__(self, other: Operand) -> Value:
        return self._apply("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._apply("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._apply("ashr", other)

    def compare(self, relation: str, other: Operand) -> Value:
        """False wherever a side is NaN."""
        builder = self.code.builder
        emit = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.code, emit(relation, *self._operands(other)))

    def where(self, condition: Value, otherwise: Operand) -> Value:
        return Value(
            self.code, self.code.builder.select(condition.llvm, *self._operands(otherwise))
        )

    def unless(self, condition: Value, instead: Operand) -> Value:
        kept, replacement = self._operands(instead)
        return Value(self.code, self.code.builder.select(condition.llvm, replacement, kept))

    def at_most(self, limit: Operand) -> Value:
        """Like torch's clamp, this and `at_least` keep a NaN."""
        return self.unless(self.compare(">", limit), limit)

    def at_least(self, limit: Operand) -> Value:
        return self.unless(self.compare("<", limit), limit)

    def rounded(self) -> Value:
        return self._intrinsic("roundeven")

    def times_plus(self, factor: Value, addend: Value) -> Value:
        """Fused, where the CPU can."""
        return self._intrinsic("fmuladd", factor, addend)

    def plus_bf16_pairs(self, left: Value, right: Value) -> Value:
        """Each lane gains two products. Not portable: see `jit.has_fast_bf16_pairs`."""
        arguments = [self.llvm, left.view(I32).llvm, right.view(I32).llvm]
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return Value(self.code, self.code.call(name, self.llvm.type, arguments))

    def _intrinsic(self, name: str, *others: Value) -> Value:
        arguments = [value.llvm for value in (self, *others)]
        name = f"llvm.{name}.{f'v{self.lanes}' * (self.lanes > 1)}f32"
        return Value(self.code, self.code.call(name, self.llvm.type, arguments))

    def to(self, element: ir.Type) -> Value:
        """The same numbers in another type. Floats do not convert to integers."""
        wider = _BYTES[element] > _BYTES[self.element]
        if isinstance(element, ir.IntType):
            cast = "sext" if wider else "trunc"
        else:
            cast = ("fpext" if wider else "fptrunc") if self.is_float else "sitofp"
        converted = getattr(self.code.builder, cast)(self.llvm, _type(element, self.lanes))
        return Value(self.code, converted)

    def view(self, element: ir.Type) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * _BYTES[self.element] // _BYTES[element]
        return Value(self.code, self.code.builder.bitcast(self.llvm, _type(element, lanes)))

    def pick(self, lanes: Iterable[int], after: Value | None = None) -> Value:
        """Some lanes of this vector, which `after` continues."""
        chosen = self.code.constant(I32, *lanes).llvm
        shuffled = self.code.builder.shuffle_vector(self.llvm, (after or self).llvm, chosen)
        return Value(self.code, shuffled)

    def halves(self) -> tuple[Value, Value]:
        middle = self.lanes // 2
        if middle == 1:
            low, high = (self.code.builder.extract_element(self.llvm, I32(i)) for i in (0, 1))
            return Value(self.code, low), Value(self.code, high)
        return self.pick(range(middle)), self.pick(range(middle, self.lanes))

    def repeat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        empty = ir.Constant(_type(self.element, lanes), None)
        first = self.code.builder.insert_element(empty, self.llvm, I32(0))
        return Value(self.code, first).pick([0] * lanes)


@dataclass(frozen=True)
class Pointer:
    code: Code
    llvm: ir.Value
    element: ir.Type

    def __add__(self, offset: Value | int) -> Pointer:
        index = offset.llvm if isinstance(offset, Value) else I64(offset)
        moved = self.code.builder.gep(self.llvm, [index], source_etype=self.element)
        return Pointer(self.code, moved, self.element)

    def _as(self, element: ir.Type, lanes: int = 1) -> ir.Value:
        return self.code.builder.bitcast(self.llvm, _type(element, lanes).as_pointer())

    def load(self, lanes: int = 1, available: Value | None = None) -> Value:
        """Lanes past the `available` ones are zero, and their memory is not touched."""
        if available is None:
            address, kind = self._as(self.element, lanes), _type(self.element, lanes)
            return Value(self.code, self.code.builder.load(address, align=1, typ=kind))
        staged = self.code.stack(self.element, lanes)
        staged.store(self.code.constant(self.element, 0).repeat(lanes))
        for lane in self.code.range(0, available):
            (staged + lane).store((self + lane).load())
        return staged.load(lanes)

    def store(self, value: Value, available: Value | None = None) -> None:
        if available is None:
            self.code.builder.store(value.llvm, self._as(self.element, value.lanes), align=1)
            return
        staged = self.code.stack(self.element, value.lanes)
        staged.store(value)
        for lane in self.code.range(0, available):
            (self + lane).store((staged + lane).load())

    def prefetch(self) -> None:
        """A hint, so any address will do."""
        for_reading, into_level_2, as_data = I32(0), I32(2), I32(1)
        arguments = [self._as(I8), for_reading, into_level_2, as_data]
        self.code.call("llvm.prefetch.p0", ir.VoidType(), arguments)


class Variable:
    """A value that changes from one turn of a loop to the next. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._lanes = initial.lanes
        self._slot = initial.code.stack(initial.element, initial.lanes)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._lanes)

    def set(self, value: Value) -> None:
        self._slot.store(value)


class Code:
    """A function being written. Python runs the body of each of its loops once, to emit it."""

    def __init__(self, function: ir.Function) -> None:
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.words = Pointer(self, function.args[0], I64)

    def constant(self, element: ir.Type, *numbers: float) -> Value:
        lanes = [element(number) for number in numbers]
        return Value(self, lanes[0] if len(lanes) == 1 else _type(element, len(lanes))(lanes))

    def stack(self, element: ir.Type, count: int) -> Pointer:
        """Memory of the running thread's own."""
        memory = self._entry.alloca(ir.ArrayType(element, count))
        memory.align = 64
        return Pointer(self, self._entry.bitcast(memory, element.as_pointer()), element)

    def call(self, name: str, result: ir.Type, arguments: list[ir.Value]) -> ir.Value:
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.builder.call(module.globals[name], arguments)

    def _loop(self, index: Variable, stop: Value | int) -> Iterator[Value]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(index.get().compare("<", stop).llvm, body, after)
        self.builder.position_at_end(body)
        yield index.get()
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        index = Variable(start if isinstance(start, Value) else self.constant(I64, start))
        for current in self._loop(index, stop):
            yield current
            index.set(current + step)

    def vectors(self, length: Value) -> Iterator[tuple[Value, Value | None]]:
        """Each vector's start, and its length if it is the short one at the end."""
        whole = length & -LANES
        for start in self.range(0, whole, LANES):
            yield start, None
        for start in self.range(whole, length, LANES):
            yield start, length - start

    def _take(self, counter: int, amount: Value) -> Value:
        address = (self.words + counter).llvm
        return Value(self, self.builder.atomic_rmw("add", address, amount.llvm, "monotonic"))

    def thread_index(self) -> Value:
        """0 for the first thread to ask, and so on. Each may ask once."""
        return self._take(_THREADS_SEEN, self.constant(I64, 1))

    def shared_range(self, stop: Value, batch: Value | int, step: int = 1) -> Iterator[Value]:
        """A range that the threads share out, `batch` turns at a time. A kernel has one."""
        span = self.constant(I64, step) * batch
        claimed = Variable(self._take(_WORK_TAKEN, span))
        for start in self._loop(claimed, stop):
            yield from self.range(start, (start + span).at_most(stop), step)
            claimed.set(self._take(_WORK_TAKEN, span))
