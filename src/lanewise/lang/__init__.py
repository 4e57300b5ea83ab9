"""The lane language: running Python written with these names traces it into LLVM IR."""

from lanewise.lang.control import Variable, loop, otherwise, when, while_
from lanewise.lang.functions import (
    all_ones,
    any_lane,
    byteswap,
    clamp,
    concatenate,
    copysign,
    ieee_extremum,
    interleave,
    iota,
    isfinite,
    isnan,
    leading_zeros,
    mask_bits,
    maximum,
    minimum,
    opaque,
    saturated,
    signbit,
    sqrt,
    trailing_zeros,
    where,
)
from lanewise.lang.fused import fma, multiply_add, product_error, sum_error
from lanewise.lang.lanes import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    MASK,
    U8,
    U16,
    U32,
    U64,
    Lanes,
    Type,
    constant,
)
from lanewise.lang.memory import (
    Pointer,
    each_lane,
    fence_streams,
    gather,
    group_buffer,
    redone,
    stack_buffer,
    stack_scope,
    table,
)
from lanewise.lang.narrowing import can_narrow, narrowed
from lanewise.lang.registers import abreast, can_scale, lookup, scaled
from lanewise.lang.trace import Dialect, Module, dialect

__all__ = [
    "F16", "F32", "F64", "I8", "I16", "I32", "I64", "MASK", "U8", "U16", "U32", "U64",
    "Dialect", "Lanes", "Module", "Pointer", "Type", "Variable",
    "abreast", "all_ones", "any_lane", "byteswap", "can_narrow", "can_scale", "clamp",
    "concatenate", "constant", "copysign", "dialect", "each_lane", "fence_streams", "fma", "gather",
    "group_buffer", "ieee_extremum", "interleave", "iota", "isfinite", "isnan", "leading_zeros",
    "lookup", "loop", "mask_bits", "maximum", "minimum", "multiply_add", "narrowed", "opaque",
    "otherwise", "product_error", "redone", "saturated", "scaled", "signbit", "sqrt",
    "stack_buffer", "stack_scope", "sum_error", "table", "trailing_zeros", "when", "where",
    "while_",
]  # fmt: skip
