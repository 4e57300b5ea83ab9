"""The call from Python into kernels, as compiled code: two METH_FASTCALL functions.

Their `self` is a tuple: a program, the function that allocates a result, and whatever must live as
long. The program is a bytes object that holds `records`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise.kernels.launch import CACHE_LINE
from lanewise.lang import (
    I32,
    I64,
    Lanes,
    Module,
    Pointer,
    Variable,
    constant,
    loop,
    minimum,
    otherwise,
    stack_buffer,
    when,
)
from lanewise.lang.calls import atomic_load, call, define, function_address, leave
from lanewise.lang.trace import assign, current
from lanewise.runtime.cpu import objects
from lanewise.runtime.cpu.records import (
    DIFFERS,
    FAILED,
    FIRST_ARRAY_BASE,
    MAX_ARGUMENTS,
    OWN_BASE,
    SCRATCH_BASE,
    STATUS_BASE,
    ZERO_BASE,
    Guard,
    Header,
    LaunchRecord,
    fill_arguments,
    read_record,
)
from lanewise.runtime.cpu.threads import LIMIT


class _ArraySpan(NamedTuple):
    """The addresses that an array covers, kept on the stack to be compared with those of `out`."""

    low: Lanes
    high: Lanes
    may_be_output: Lanes


_SPAN_BYTES = 8 * len(_ArraySpan._fields)


def imports(pool: int) -> dict[str, int]:
    """The addresses that the linker fills in, because they differ from process to process."""
    return {
        "lanewise_pool": pool,
        "lanewise_none": id(None),
        "lanewise_ndarray": id(np.ndarray),
        "lanewise_tuple": id(tuple),
    }


def define_entries(module: Module) -> None:
    with define(module, "run", [Pointer, Pointer], I64, prefix="internal") as (program, bases):
        _run(program, bases)
    for name, trace in ("call_with_addresses", _with_addresses), ("call_with_arrays", _with_arrays):
        with define(module, name, [Pointer, Pointer, I64], I64) as values:
            trace(*values)


def _with_addresses(owner: Pointer, passed: Pointer, count: Lanes) -> None:
    """`(*addresses, *words)` gives None once done, or else a status that is not 0."""
    program, bases = _item(owner, 0) + objects.BYTES_DATA, _on_stack(8 * (FIRST_ARRAY_BASE + count))
    _take_integers(passed, count, bases + 8 * FIRST_ARRAY_BASE)
    leave(call(function_address("run"), program, bases, result=I64))


def _with_arrays(owner: Pointer, passed: Pointer, _: Lanes) -> None:
    """`(inputs, out, words, given, expected)` gives the result, which is new if `out` is None.

    Several results are a tuple, and so is their `out`.

    It gives None if the tuples `given` and `expected` do not hold the very same objects, if an
    array is not exactly as its guard says, or if a kernel sets a status.
    """
    inputs, out, words, given, expected = (_object(passed + 8 * number) for number in range(5))
    program = _item(owner, 0) + objects.BYTES_DATA
    header, guards = read_record(Header, program)
    bases = _on_stack(8 * (FIRST_ARRAY_BASE + header.arrays + _length(words)))
    slots = bases + 8 * FIRST_ARRAY_BASE
    first_output = header.arrays - header.outputs
    _refuse_if((_length(inputs) != first_output) | (_length(given) != _length(expected)))
    for number in loop(0, _length(given)):
        _refuse_if(_item(given, number).address != _item(expected, number).address)

    spans, cursor = _on_stack(_SPAN_BYTES * header.arrays), Variable(guards.address)

    def take(array: Pointer, number: Lanes) -> tuple[_ArraySpan, Guard[Lanes]]:
        data, guard = _take_array(array, cursor)
        (slots + 8 * number).store(data)
        span = _ArraySpan(data + guard.low, data + guard.high, guard.may_be_output)
        for field, value in enumerate(span):
            (spans + (_SPAN_BYTES * number + 8 * field)).store(value)
        return span, guard

    for number in loop(0, first_output):
        take(_item(inputs, number), number)

    def output(results: Pointer, number: Lanes) -> Pointer:
        array = Variable(results.address)
        with when(header.outputs > 1):
            array.value = _item(results, number - first_output).address
        return Pointer.at(array.value)

    result = Variable(out.address)
    with when(out.address == _none()):
        result.value = call("PyObject_CallNoArgs", _item(owner, 1), result=I64)
        with when(result.value == 0):
            leave(result.value)
        for number in loop(first_output, header.arrays):
            array = output(Pointer.at(result.value), number)
            (slots + 8 * number).store(_take_new_array(array, cursor, result.value))
    with otherwise():
        with when(header.outputs > 1):
            _refuse_if((out + objects.OBJECT_TYPE).load(I64) != _imported("lanewise_tuple").address)
            _refuse_if(_length(out) != header.outputs)
        for number in loop(first_output, header.arrays):
            array = output(out, number)
            written, guard = take(array, number)
            with when(guard.reader == 0):
                _refuse_if(((array + objects.ARRAY_FLAGS).load(I32) & objects.WRITEABLE_FLAG) == 0)
            for earlier in loop(0, number):
                span, _rest = read_record(_ArraySpan, spans + _SPAN_BYTES * earlier)
                in_place = (span.may_be_output != 0) & (span.low == written.low)
                _refuse_if((span.low < written.high) & (written.low < span.high) & ~in_place)
        call("Py_IncRef", result.value)
    _take_integers(words + objects.TUPLE_ITEMS, _length(words), slots + 8 * header.arrays)

    status = Variable(constant(0, I64))
    with when(header.runner == 0):
        status.value = call(function_address("run"), program, bases, result=I64)
    with otherwise():
        records = program + header.steps_offset
        status.value = call(Pointer.at(header.runner), records, bases, result=I64)
    call("Py_DecRef", status.value)
    with when(status.value == _none()):
        leave(result.value)
    call("Py_DecRef", result.value)
    _refuse_if(status.value != 0)
    leave(status.value)


def _on_stack(size: Lanes) -> Pointer:
    """Just the bytes that this call needs, since a thread may have a small stack."""
    return Pointer(assign(f"alloca i8, i64 {size.parts[0]}, align 16"))


def _imported(name: str) -> Pointer:
    current().module.definitions[name] = f"@{name} = external global [0 x i8]"
    return Pointer(f"@{name}")


def _none() -> Lanes:
    return _imported("lanewise_none").address


def _object(at: Pointer) -> Pointer:
    return Pointer.at(at.load(I64))


def _item(items: Pointer, number: Lanes | int) -> Pointer:
    return _object(items + objects.TUPLE_ITEMS + 8 * number)


def _length(items: Pointer) -> Lanes:
    return (items + objects.TUPLE_LENGTH).load(I64)


def _take_integers(passed: Pointer, count: Lanes, slots: Pointer) -> None:
    for number in loop(0, count):
        integer = (passed + 8 * number).load(I64)
        (slots + 8 * number).store(call("PyLong_AsUnsignedLongLongMask", integer, result=I64))


def _next_guard(cursor: Variable) -> tuple[Guard[Lanes], Pointer]:
    guard, details = read_record(Guard, Pointer.at(cursor.value))
    cursor.value = (details + guard.details).address
    return guard, details


def _take_array(array: Pointer, cursor: Variable) -> tuple[Lanes, Guard[Lanes]]:
    """The address of an array that matches the next guard, and that guard."""
    guard, details = _next_guard(cursor)
    address = Variable(constant(DIFFERS, I64))
    with when(guard.reader == 0):
        _match_ndarray(array, guard, details)
        address.value = (array + objects.ARRAY_DATA).load(I64)
    with otherwise():
        address.value = _ask_reader(array, guard, details, new_result=None)
    return address.value, guard


def _take_new_array(array: Pointer, cursor: Variable, result: Lanes) -> Lanes:
    """The address of an array of the `result` that was just allocated."""
    guard, details = _next_guard(cursor)
    address = Variable(constant(DIFFERS, I64))
    with when(guard.reader == 0):
        address.value = (array + objects.ARRAY_DATA).load(I64)
    with otherwise():
        address.value = _ask_reader(array, guard, details, new_result=result)
    return address.value


def _match_ndarray(array: Pointer, guard: Guard[Lanes], axes: Pointer) -> None:
    _refuse_if((array + objects.OBJECT_TYPE).load(I64) != _imported("lanewise_ndarray").address)
    _refuse_if((array + objects.ARRAY_DTYPE).load(I64) != guard.dtype)
    _refuse_if((array + objects.ARRAY_RANK).load(I32).to(I64) != guard.rank)
    shape, strides = _object(array + objects.ARRAY_SHAPE), _object(array + objects.ARRAY_STRIDES)
    for axis in loop(0, guard.rank):
        extent, stride = (axes + 16 * axis).load(I64), (axes + (16 * axis + 8)).load(I64)
        _refuse_if((shape + 8 * axis).load(I64) != extent)
        _refuse_if(((strides + 8 * axis).load(I64) != stride) & (extent > 1))


def _ask_reader(
    array: Pointer, guard: Guard[Lanes], details: Pointer, new_result: Lanes | None
) -> Lanes:
    is_new = constant(int(new_result is not None), I64)
    address = call(Pointer.at(guard.reader), array, details, is_new, result=I64)
    with when((address == DIFFERS) | (address == FAILED), rare=True):
        if new_result is not None:
            call("Py_DecRef", new_result)
        _refuse_if(address == DIFFERS)
        leave(constant(0, I64))
    return address


def _refuse_if(condition: Lanes) -> None:
    """Leaves the call to Python, which works out what is different or wrong."""
    with when(condition, rare=True):
        leave_with_none()


def leave_with_none() -> None:
    none = _none()
    call("Py_IncRef", none)
    leave(none)


def _run(program: Pointer, bases: Pointer) -> None:
    """Runs the steps. It gives None, a status that is not 0, or NULL with an exception set."""
    header, _ = read_record(Header, program)
    status, arguments = stack_buffer(8), stack_buffer(8 * MAX_ARGUMENTS)
    zero = constant(0, I64)
    scratch, thread, interrupted = Variable(zero), Variable(zero), Variable(zero)
    # The limit is read once, because another thread may raise it during the call.
    pool = _imported("lanewise_pool")
    threads = atomic_load(pool + LIMIT)
    size = header.scratch + (minimum(threads, header.tile_threads) - 1) * header.tile_scratch
    with when(size > 0):
        scratch.value = call("PyMem_RawMalloc", size + CACHE_LINE, result=I64)
        with when(scratch.value == 0):
            leave(call("PyErr_NoMemory", result=I64))
    status.store(zero)
    for slot, value in (
        (ZERO_BASE, zero),
        (STATUS_BASE, status.address),
        (SCRATCH_BASE, (scratch.value + CACHE_LINE) & -CACHE_LINE),
        (OWN_BASE, bases.address),
    ):
        (bases + 8 * slot).store(value)

    with when(header.releases_lock != 0):
        thread.value = call("PyEval_SaveThread", result=I64)
    cursor = Variable((program + header.steps_offset).address)
    for _ in loop(0, header.steps):
        step, pairs = read_record(LaunchRecord, Pointer.at(cursor.value))
        cursor.value = (pairs + 16 * step.arguments).address
        fill_arguments(arguments, pairs, step.arguments, bases)
        for begin in loop(0, step.items, step.items_between_signals):
            with when((status.load(I64) | interrupted.value) == 0):
                end = minimum(begin + step.items_between_signals, step.items)
                job = step.kernel, arguments.address, begin, end, minimum(step.threads, threads)
                call(function_address("share"), pool, *job)
                with when(end < step.items):
                    call("PyEval_RestoreThread", thread.value)
                    interrupted.value = call("PyErr_CheckSignals", result=I32).to(I64)
                    thread.value = call("PyEval_SaveThread", result=I64)
    with when(header.releases_lock != 0):
        call("PyEval_RestoreThread", thread.value)

    with when(scratch.value != 0):
        call("PyMem_RawFree", scratch.value)
    with when(interrupted.value != 0):
        leave(zero)
    with when(status.load(I64) != 0):
        leave(call("PyLong_FromLongLong", status.load(I64), result=I64))
    leave_with_none()
