"""Vectors of 16 floats for numba, with `+`, `-`, `*`, `/` and `fma`.

They are generic LLVM vectors, which become one AVX-512 register, two of AVX2 or four of NEON.
numba's vectoriser needs loops far longer than a row of factors.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from mf_torch.kernels.numba.jit import Kernel

LANES = 16

# An intrinsic's first argument is numba's typing context, which callers do not pass.
intrinsic: Callable[[Kernel], Kernel] = extending.intrinsic

_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_FLOATS = ir.VectorType(_FLOAT, LANES)
_INTS = ir.VectorType(_INT, LANES)


class _Vector(types.Type):
    pass


_vector = _Vector("float32x16")
register_model(_Vector)(lambda manager, fe_type: models.PrimitiveModel(manager, fe_type, _FLOATS))


def pad_length(length: int) -> int:
    """Round a row's length up to whole vectors."""
    return -(-length // LANES) * LANES


@intrinsic
def load(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Return `table[row, column:column + 16]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, args), typ=_FLOATS, align=4)

    return _vector(table, row, column), generate


@intrinsic
def store(_: Any, table: Any, row: Any, column: Any, vector: Any) -> Any:
    """Set `table[row, column:column + 16]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _emit_address(context, builder, signature, args), align=4)

    return types.void(table, row, column, vector), generate


@intrinsic
def prefetch(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Start to bring `table[row, column]` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args)
        read = _INT(0)
        locality = _INT(3)
        data = _INT(1)
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, read, locality, data])

    return types.void(table, row, column), generate


@intrinsic
def broadcast_scalar(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = context.cast(builder, args[0], number, types.float32)
        first = builder.insert_element(_FLOATS(ir.Undefined), value, _INT(0))
        return builder.shuffle_vector(first, first, _INTS(None))

    return _vector(number), generate


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes, by pairwise reduction in a fixed order."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        while (half := sums.type.count // 2) > 0:
            lanes = (
                ir.VectorType(_INT, half)([*range(start, start + half)]) for start in (0, half)
            )
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, indices) for indices in lanes))
        return builder.extract_element(sums, _INT(0))

    return types.float32(vector), generate


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` for vectors or for floats, rounded once on any processor that can."""
    value_type, name = (_vector, f"v{LANES}f32") if a == _vector else (types.float32, "f32")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_call(builder, f"llvm.fmuladd.{name}", args[0].type, args)

    return value_type(value_type, value_type, value_type), generate


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, args)

    return _vector(vector), generate


@intrinsic
def fma_doubles(_: Any, number: Any, vector: Any, sums: Any) -> Any:
    """Return `number * vector + sums`, for vectors that were loaded from tables of doubles."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        doubles = ir.VectorType(ir.DoubleType(), LANES // 2)
        value = context.cast(builder, args[0], number, types.float64)
        first = builder.insert_element(doubles(ir.Undefined), value, _INT(0))
        terms = [builder.shuffle_vector(first, first, ir.VectorType(_INT, doubles.count)(None))]
        terms += [builder.bitcast(argument, doubles) for argument in args[1:]]
        result = _emit_call(builder, f"llvm.fmuladd.v{doubles.count}f64", doubles, terms)
        return builder.bitcast(result, _FLOATS)

    return _vector(number, vector, sums), generate


@intrinsic
def mask_lanes_above(_: Any, vector: Any, other: Any) -> Any:
    """Return a mask with a bit set for each lane in which `vector` is above `other`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(LANES))
        return builder.zext(lanes, ir.IntType(64))

    return types.int64(vector, other), generate


@intrinsic
def find_first_lane(_: Any, lanes: Any) -> Any:
    """Return the index of the lowest bit that is set."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@intrinsic
def add_pair_products(_: Any, a: Any, b: Any, sums: Any) -> Any:
    """Read each lane of `a` and `b` as two int16, and add their two products to an int32 of `sums`.

    That is one instruction for twice the products of an `fma`. See `convert_to_floats`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = ir.VectorType(ir.IntType(16), 2 * LANES)
        wide = ir.VectorType(_INT, 2 * LANES)
        products = builder.mul(*(builder.sext(builder.bitcast(x, halves), wide) for x in args[:2]))
        lanes = (_INTS([*range(first, 2 * LANES, 2)]) for first in (0, 1))
        pairs = builder.add(
            *(builder.shuffle_vector(products, products, indices) for indices in lanes)
        )
        return builder.bitcast(builder.add(pairs, builder.bitcast(args[2], _INTS)), _FLOATS)

    return _vector(a, b, sums), generate


@intrinsic
def convert_to_floats(_: Any, sums: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.bitcast(args[0], _INTS), _FLOATS)

    return _vector(sums), generate


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array_type = signature.args[0]
    table = context.make_array(array_type)(context, builder, args[0])
    index = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    address = cgutils.get_item_pointer(context, builder, array_type, table, index)
    return builder.bitcast(address, _FLOATS.as_pointer())


def _emit_call(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _define_operators(instruction: str, *operators: Any) -> None:
    def infer_result_type(left, right):  # type: ignore[no-untyped-def]  # numba copies the signature
        return _vector if left == right == _vector else None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)

    for operation in operators:
        type_callable(operation)(lambda context: infer_result_type)
        lower_builtin(operation, _Vector, _Vector)(generate)


_define_operators("fadd", operator.add, operator.iadd)
_define_operators("fsub", operator.sub, operator.isub)
_define_operators("fmul", operator.mul)
_define_operators("fdiv", operator.truediv)
