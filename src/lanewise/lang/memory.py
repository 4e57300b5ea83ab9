"""Pointers, loads and stores. An access touches its own lanes' bytes and no others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from lanewise.lang.control import Variable, loop, otherwise, when
from lanewise.lang.functions import any_lane, concatenate, iota, regroup
from lanewise.lang.lanes import I64, U8, U16, U32, Lanes, Operand, Type, constant
from lanewise.lang.trace import assign, current, dialect, emit, reserve


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address. Offsets are in bytes. On a CPU it need not be aligned."""

    name: str
    space: int = 0
    aligned: bool = False
    """A schedule's promise that each vector reached from here is aligned, so none is tested."""
    keeps_order: bool = False
    """Whether the loads from here stay in the order in which they were traced."""

    @staticmethod
    def at(address: Lanes) -> Pointer:
        return Pointer(assign(f"inttoptr {address.typed} to ptr"))

    @property
    def typed(self) -> str:
        return f"ptr addrspace({self.space}) {self.name}"

    @property
    def address(self) -> Lanes:
        return Lanes(I64, 1, (assign(f"ptrtoint {self.typed} to i64"),))

    def __add__(self, offset: Operand) -> Pointer:
        moved = assign(f"getelementptr i8, {self.typed}, {constant(offset, I64).typed}")
        return Pointer(moved, self.space, self.aligned, self.keeps_order)

    def with_ordered_loads(self) -> Pointer:
        """The same address, for a run of memory that is loaded from its start to its end.

        Left to itself, LLVM interleaves the loads of independent results. They then jump about in
        memory, and the processor's prefetcher cannot follow them. So these loads are volatile.
        """
        return replace(self, keeps_order=True)

    def load(self, type: Type, width: int = 1) -> Lanes:
        """`width` adjacent values."""
        if width == 1 or not dialect().scalar_lanes:
            load = "load volatile" if self.keeps_order else "load"
            loaded = assign(f"{load} {type.ir(width)}, {self.typed}, align {_alignment(type)}")
            return Lanes(type, width, (loaded,))
        return load_each([self], type, width)[0]

    def store(self, lanes: Lanes) -> None:
        type, width = lanes.type, lanes.width
        if len(lanes.parts) == 1:
            self._store_in_order(lanes, f"align {_alignment(type)}")
            return
        with when(_are_aligned([self], type, width)):
            words = _as_words(lanes)
            count = _vector_width(words.type, words.width)
            for lane in range(0, words.width, count):
                (self + lane * words.type.size)._store_vector(words[lane : lane + count])
        with otherwise():
            for lane in range(width):
                (self + lane * type.size).store(lanes[lane])

    def store_where(self, mask: Lanes, lanes: Lanes) -> None:
        """Stores the lanes of a vector where the mask is set. Only AVX-512 does that quickly."""
        place = f"ptr addrspace({self.space}) align 1 {self.name}"
        emit(f"call void @llvm.masked.store({lanes.typed}, {place}, {mask.typed})")

    def stream(self, lanes: Lanes) -> None:
        """Stores past the caches, to an address aligned for it. `fence_streams` must follow."""
        alignment = min(lanes.width * lanes.type.size, dialect().vector_bytes)
        self._store_in_order(lanes, f"align {alignment}, !nontemporal !{{i32 1}}")

    def prefetch(self, level: int = 1) -> None:
        """Asks for this address in a level of the cache. It is not an access, and cannot fault."""
        locality = 4 - level
        emit(f"call void @llvm.prefetch({self.typed}, i32 0, i32 {locality}, i32 1)")

    def _store_in_order(self, lanes: Lanes, suffix: str) -> None:
        """Left to itself, LLVM stores the vectors of wide lanes in any order, which is slower."""
        size = lanes.type.size
        width = dialect().vector_bytes // size
        if not 0 < width < lanes.width:
            emit(f"store {lanes.typed}, {self.typed}, {suffix}")
            return
        for lane in range(0, lanes.width, width):
            piece, place = lanes[lane : lane + width], self + lane * size
            emit(f"store volatile {piece.typed}, {place.typed}, {suffix}")

    def _load_vector(self, type: Type, width: int) -> Lanes:
        if width == 1:
            return self.load(type)
        kind = type.ir(width)
        vector = assign(f"load {kind}, {self.typed}, align {width * type.size}")
        # Without this, LLVM sees that only single lanes are used, and loads them one by one.
        vector = assign(f"freeze {kind} {vector}")
        parts = (assign(f"extractelement {kind} {vector}, i32 {lane}") for lane in range(width))
        return Lanes(type, width, tuple(parts))

    def _store_vector(self, lanes: Lanes) -> None:
        if lanes.width == 1:
            self.store(lanes)
            return
        kind, vector = lanes.type.ir(lanes.width), "poison"
        for lane, part in enumerate(lanes.parts):
            vector = assign(f"insertelement {kind} {vector}, {lanes.ir} {part}, i32 {lane}")
        emit(f"store {kind} {vector}, {self.typed}, align {lanes.width * lanes.type.size}")


def load_each(places: Sequence[Pointer], type: Type, width: int) -> list[Lanes]:
    """With scalar lanes, `width` adjacent values from each place.

    They come as vectors if all the places are aligned for that. One test serves them all, so that
    no branch lies between the loads.
    """
    blank = _as_words(constant(0, type, width))
    word, count = blank.type, _vector_width(blank.type, blank.width)
    runs = [Variable(blank) for _ in places]
    with when(_are_aligned(places, type, width)):
        for run, place in zip(runs, places, strict=True):
            starts = (place + lane * word.size for lane in range(0, blank.width, count))
            run.value = concatenate([start._load_vector(word, count) for start in starts])
    with otherwise():
        for run, place in zip(runs, places, strict=True):
            singles = [(place + lane * type.size).load(type) for lane in range(width)]
            run.value = _as_words(concatenate(singles))
    if word == type:
        return [run.value for run in runs]
    return [regroup(run.value, type.unsigned).view(type) for run in runs]


def gather(start: Pointer, offsets: Lanes, type: Type) -> Lanes:
    """One value for each lane, from that many bytes past `start`.

    They are single loads, which measure faster than x86's gather instructions.
    """
    return concatenate([(start + offsets[lane]).load(type) for lane in range(offsets.width)])


def fence_streams() -> None:
    emit(f"call void @{dialect().store_fence}()")


def stack_buffer(size: int) -> Pointer:
    """`size` bytes that last until the function returns."""
    return Pointer(reserve(f"[{size} x i8], align {dialect().buffer_alignment}"))


@contextmanager
def stack_scope() -> Iterator[None]:
    """The stack buffers made inside last only that long, so later scopes reuse their memory."""
    function = current()
    first_slot, first_line = len(function.slots), len(function.body)
    yield
    names = [slot.split()[0] for slot in function.slots[first_slot:] if "alloca [" in slot]
    starts, ends = (
        [f"call void @llvm.lifetime.{at}(ptr {x})" for x in names] for at in ("start", "end")
    )
    function.body[first_line:first_line] = starts
    emit(*ends)


def group_buffer(name: str, size: int) -> Pointer:
    """`size` bytes that a device's group of threads shares. Equal arguments give the same bytes."""
    symbol, alignment = f"@{name}.{size}", dialect().vector_bytes
    definition = f"{symbol} = internal addrspace(3) global [{size} x i8] undef, align {alignment}"
    module = current().module
    module.definitions[symbol], module.group_buffers[symbol] = definition, size
    return Pointer(symbol, 3)


def table(values: Sequence[float], type: Type) -> Pointer:
    """The address of some constants."""
    space = dialect().table_space
    items = ", ".join(f"{type.ir()} {type.literal(value)}" for value in values)
    content = f"[{len(values)} x {type.ir()}] [{items}]"
    definitions = current().module.definitions
    line = f"@table{len(definitions)} = private addrspace({space}) constant {content}"
    line += f", align {dialect().buffer_alignment}"
    return Pointer(definitions.setdefault(content, line).partition(" ")[0], space)


def each_lane(*vectors: Lanes, unrolled: bool = False) -> Iterator[list[Lanes]]:
    """Loops at run time over the lanes of some vectors, so that the loop's body is traced once.

    An `unrolled` loop still reads the lanes from the stack, which is quicker than extracting them.
    """
    if vectors[0].part_width == 1:
        yield from ([x[lane] for x in vectors] for lane in range(vectors[0].width))
        return
    buffers = [(_spilled(x).with_ordered_loads(), x.type) for x in vectors]
    for lane in range(vectors[0].width) if unrolled else loop(0, vectors[0].width):
        yield [(buffer + lane * type.size).load(type) for buffer, type in buffers]


def redone(
    mask: Lanes, results: Sequence[Lanes], redo: Callable[..., Sequence[Lanes]], *inputs: Lanes
) -> list[Lanes]:
    """`results`, with each lane where the mask is set replaced by `redo` of that lane's inputs.

    It is for a long computation that few lanes need. A vector gets one copy of it, in a loop.
    """
    if mask.part_width == 1:
        lanes = [[Variable(result[lane]) for result in results] for lane in range(mask.width)]
        for lane, variables in enumerate(lanes):
            with when(mask[lane], rare=True):
                values = redo(*(x[lane] for x in inputs))
                for variable, value in zip(variables, values, strict=True):
                    variable.value = value
        return [concatenate([each.value for each in column]) for column in zip(*lanes, strict=True)]
    variables = [Variable(result) for result in results]
    with when(any_lane(mask), rare=True):
        buffers = [_spilled(result) for result in results]
        for at, flag, *given in each_lane(iota(U16, mask.width), mask.to(U8), *inputs):
            with when(flag != 0):
                for buffer, value in zip(buffers, redo(*given), strict=True):
                    (buffer + at.to(I64) * value.type.size).store(value)
        for variable, buffer, result in zip(variables, buffers, results, strict=True):
            variable.value = buffer.load(result.type, result.width)
    return [variable.value for variable in variables]


def _spilled(x: Lanes) -> Pointer:
    buffer = stack_buffer(x.width * x.type.size)
    buffer.store(x)
    return buffer


def _alignment(type: Type) -> int:
    return type.size if dialect().scalar_lanes else 1


def _vector_width(type: Type, width: int) -> int:
    return min(width, dialect().vector_bytes // type.size)


def _are_aligned(places: Sequence[Pointer], type: Type, width: int) -> Lanes:
    addresses = constant(0, I64)
    for place in places:
        if not place.aligned:
            addresses |= place.address
    return addresses % (_vector_width(type, width) * type.size) == 0


def _as_words(lanes: Lanes) -> Lanes:
    """Narrow lanes packed as a device's registers hold them, if they fill whole ones."""
    size = lanes.type.size
    if size >= U32.size or lanes.width * size % U32.size:
        return lanes
    return regroup(lanes.view(lanes.type.unsigned), U32)
