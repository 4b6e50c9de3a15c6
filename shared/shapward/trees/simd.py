"""Explicit 16-lane vectors for numba kernels.

LLVM auto-vectorises a loop only when it can prove this safe, and never past 256 bits. These intrinsics
emit generic vector instructions instead, which LLVM lowers to AVX-512, AVX2 or NEON for the host CPU.
Vectors of one element type support `+ - * & | ^ << >>`, `<`, `<=`, `==` and `!=`. Indices are flat
positions in a C-contiguous array, and are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16

# Kernels call an intrinsic without its first parameter, which a type checker cannot know.
intrinsic: Any = extending.intrinsic

_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


def _is_float(vector: Any) -> bool:
    return isinstance(vector.dtype, types.Float)


def _call_llvm_intrinsic(builder: Any, name: str, *args: Any) -> Any:
    """Call an LLVM intrinsic whose arguments and result share one vector type."""
    vector_type = args[0].type
    signature = ir.FunctionType(vector_type, [vector_type] * len(args))
    full_name = f"llvm.{name}.v{LANES}{vector_type.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), args)


def _has_avx512(context: Any) -> bool:
    return "+avx512f" in context.codegen().magic_tuple()[2].split(",")


def _call_avx512(builder: Any, name: str, *args: Any) -> Any:
    """Call an AVX-512 instruction whose result has the type of its first argument."""
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.avx512.{name}.512")
    return builder.call(function, args)


def _get_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _build_vector(builder: Any, lane_value: Callable[[Any], Any]) -> Any:
    values = [lane_value(_INT32(lane)) for lane in range(LANES)]
    vector = ir.VectorType(values[0].type, LANES)(ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, _INT32(lane))
    return vector


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return `array.flat[index : index + 16]` as a vector."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type)
        pointer = builder.bitcast(
            _get_element_pointer(context, builder, array, *args), vector_type.as_pointer()
        )
        return builder.load(pointer, align=1)

    return (Vector(array.dtype)(array, types.intp), generate_code) if array.layout == "C" else None


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Assign `vector` to `array.flat[index : index + 16]`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_element_pointer(context, builder, array, *args[:2])
        builder.store(args[2], builder.bitcast(pointer, args[2].type.as_pointer()), align=1)
        return context.get_dummy_value()

    return (
        (types.none(array, types.intp, Vector(array.dtype)), generate_code) if array.layout == "C" else None
    )


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch `array.flat[index]` into the CPU cache."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.bitcast(_get_element_pointer(context, builder, array, *args), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, _INT32(0), _INT32(3), _INT32(1)])
        return context.get_dummy_value()

    return types.none(array, types.intp), generate_code


@intrinsic
def gather(_: Any, array: Any, indices: Any) -> Any:
    """Return `array.flat[indices]` for a vector of non-negative `indices`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def load_lane(lane: Any) -> Any:
            index = builder.zext(builder.extract_element(args[1], lane), cgutils.intp_t)
            return builder.load(_get_element_pointer(context, builder, array, args[0], index))

        return _build_vector(builder, load_lane)

    return Vector(array.dtype)(array, indices), generate_code


@intrinsic
def permute_lanes(_: Any, table: Any, indices: Any) -> Any:
    """Return `table[indices % 16]` for a vector `table`. This is one permute instruction on AVX-512."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # LLVM scalarizes the generic form when it hoists the indices out of a loop.
        if _has_avx512(context) and table.dtype.bitwidth == indices.dtype.bitwidth == 32:
            return _call_avx512(builder, "permvar.sf" if _is_float(table) else "permvar.si", *args)
        masked_indices = builder.and_(args[1], args[1].type([LANES - 1] * LANES))
        return _build_vector(
            builder,
            lambda lane: builder.extract_element(args[0], builder.extract_element(masked_indices, lane)),
        )

    return table(table, indices), generate_code


@intrinsic
def gather_from_table(_: Any, table: Any, indices: Any) -> Any:
    """Return `table[indices]` for a float32 `table` of 32, 64, 128 ... entries and int32 `indices`.

    On AVX-512 a small table is read with permutes, which is several times faster than a gather.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type, index = context.get_value_type(signature.return_type), args[1]
        array = context.make_array(table)(context, builder, args[0])

        def emit_permute(start: int, table_size: int) -> Any:
            if table_size == 2 * LANES:
                pointers = (builder.gep(array.data, [_INT32(offset)]) for offset in (start, start + LANES))
                low_entries, high_entries = (
                    builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)
                    for pointer in pointers
                )
                return _call_avx512(builder, "vpermi2var.ps", low_entries, index, high_entries)
            half_size = table_size // 2
            is_upper_half = builder.icmp_unsigned(
                "!=", builder.and_(index, index.type(half_size)), index.type(0)
            )
            return builder.select(
                is_upper_half, emit_permute(start + half_size, half_size), emit_permute(start, half_size)
            )

        def emit_lookup(table_size: int) -> Any:
            if table_size > 256:
                base_pointer = builder.bitcast(array.data, ir.IntType(8).as_pointer())
                full_mask = ir.VectorType(ir.IntType(1), LANES)(1)
                return _call_avx512(
                    builder, "mask.gather.dps", vector_type(0.0), base_pointer, index, full_mask, _INT32(4)
                )
            result = cgutils.alloca_once(builder, vector_type)
            with builder.if_else(builder.icmp_signed("==", array.nitems, cgutils.intp_t(table_size))) as (
                equal_size_branch,
                larger_size_branch,
            ):
                with equal_size_branch:
                    builder.store(emit_permute(0, table_size), result)
                with larger_size_branch:
                    builder.store(emit_lookup(2 * table_size), result)
            return builder.load(result)

        if _has_avx512(context):
            return emit_lookup(2 * LANES)
        return context.compile_internal(builder, lambda array, offset: gather(array, offset), signature, args)

    return Vector(types.float32)(table, indices), generate_code


@intrinsic
def get_lane_indices(_: Any) -> Any:
    """Return the int32 vector 0, 1, ... 15 as a constant that LLVM can fold."""
    return Vector(types.int32)(), lambda *_: ir.VectorType(_INT32, LANES)(list(range(LANES)))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Broadcast the scalar `value` to all lanes. Its type is preserved, so write `splat(np.float32(1))`."""
    dtype = types.unliteral(value)
    return Vector(dtype)(dtype), lambda context, builder, signature, args: _build_vector(
        builder, lambda _: args[0]
    )


@intrinsic
def convert_dtype(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert `vector` to `dtype`. Conversion of floats to integers truncates, and must not overflow."""
    source_dtype, target_dtype = vector.dtype, dtype.instance_type
    is_signed, is_wider = (
        getattr(source_dtype, "signed", False),
        target_dtype.bitwidth > getattr(source_dtype, "bitwidth", 1),
    )
    if isinstance(source_dtype, types.Float):
        instruction_name = (
            ("fpext" if is_wider else "fptrunc") if isinstance(target_dtype, types.Float) else "fptosi"
        )
    elif isinstance(target_dtype, types.Float):
        instruction_name = "sitofp" if is_signed else "uitofp"
    else:
        instruction_name = ("sext" if is_signed else "zext") if is_wider else "trunc"

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction_name)(args[0], context.get_value_type(signature.return_type))

    return Vector(target_dtype)(vector, dtype), generate_code


@intrinsic
def select(_: Any, condition: Any, true_value: Any, false_value: Any) -> Any:
    """Return `np.where(condition, true_value, false_value)` for vectors."""
    return true_value(
        condition, true_value, true_value
    ), lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def to_bits(_: Any, condition: Any) -> Any:
    """Pack the boolean vector `condition` into a uint16, with lane 0 as the least significant bit."""
    return types.uint16(condition), lambda context, builder, signature, args: builder.bitcast(
        args[0], ir.IntType(LANES)
    )


@intrinsic
def extract_bit_plane(_: Any, array: Any, index: Any, bit: Any) -> Any:
    """Return `array.flat[index : index + 64] & bit != 0` packed into a uint64, for a uint8 `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(8), 4 * LANES)
        pointer = builder.bitcast(
            _get_element_pointer(context, builder, array, *args[:2]), vector_type.as_pointer()
        )
        bit_mask = builder.insert_element(vector_type(ir.Undefined), args[2], _INT32(0))
        bit_mask = builder.shuffle_vector(bit_mask, bit_mask, ir.VectorType(_INT32, 4 * LANES)(None))
        masked_bytes = builder.and_(builder.load(pointer, align=1), bit_mask)
        return builder.bitcast(
            builder.icmp_unsigned("!=", masked_bytes, vector_type(None)), ir.IntType(4 * LANES)
        )

    return types.uint64(array, types.intp, types.uint8), generate_code


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    """Unpack the uint16 `bits` into a boolean vector."""
    return Vector(types.boolean)(types.uint16), lambda context, builder, signature, args: builder.bitcast(
        args[0], ir.VectorType(ir.IntType(1), LANES)
    )


@intrinsic
def popcount(_: Any, words: Any) -> Any:
    """Return the number of set bits in `words`, an integer or a vector (per lane)."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return (
            _call_llvm_intrinsic(builder, "ctpop", *args)
            if isinstance(words, Vector)
            else builder.ctpop(*args)
        )

    return words(words), generate_code


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend` for float vectors, fused if the CPU supports it."""
    return left(left, left, left), lambda context, builder, signature, args: _call_llvm_intrinsic(
        builder, "fmuladd", *args
    )


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, in its element type."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_add, sums = builder.fadd if _is_float(vector) else builder.add, args[0]
        for rotation in (8, 4, 2, 1):
            rotated_indices = ir.VectorType(_INT32, LANES)(
                [(lane + rotation) % LANES for lane in range(LANES)]
            )
            sums = emit_add(sums, builder.shuffle_vector(sums, sums, rotated_indices))
        return builder.extract_element(sums, _INT32(0))

    return vector.dtype(vector), generate_code


def _register_operator(function: Any, generate_code: Callable[..., Any], is_comparison: bool = False) -> None:
    @type_callable(function)
    def _(context: Any) -> Any:
        def infer_result_type(left: Any, right: Any) -> Any:
            if isinstance(left, Vector) and left == right:
                return Vector(types.boolean) if is_comparison else left
            return None

        return infer_result_type

    lower_builtin(function, Vector, Vector)(
        lambda context, builder, signature, args: generate_code(builder, signature.args[0], *args)
    )


def _register_arithmetic(operator_name: str, integer_instruction: str, float_instruction: str = "") -> None:
    def generate_code(builder: Any, vector: Any, left: Any, right: Any) -> Any:
        return getattr(builder, float_instruction if _is_float(vector) else integer_instruction)(left, right)

    _register_operator(getattr(operator, f"__{operator_name}__"), generate_code)
    _register_operator(getattr(operator, f"__i{operator_name}__"), generate_code)


def _register_comparison(function: Any, symbol: str) -> None:
    def generate_code(builder: Any, vector: Any, left: Any, right: Any) -> Any:
        if _is_float(vector):
            emit_comparison = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            emit_comparison = builder.icmp_signed if vector.dtype.signed else builder.icmp_unsigned
        return emit_comparison(symbol, left, right)

    _register_operator(function, generate_code, is_comparison=True)


_register_arithmetic("add", "add", "fadd")
_register_arithmetic("sub", "sub", "fsub")
_register_arithmetic("mul", "mul", "fmul")
_register_arithmetic("truediv", "", "fdiv")
_register_arithmetic("and", "and_")
_register_arithmetic("or", "or_")
_register_arithmetic("xor", "xor")
_register_arithmetic("lshift", "shl")
_register_arithmetic("rshift", "lshr")
_register_comparison(operator.lt, "<")
_register_comparison(operator.le, "<=")
_register_comparison(operator.eq, "==")
_register_comparison(operator.ne, "!=")
