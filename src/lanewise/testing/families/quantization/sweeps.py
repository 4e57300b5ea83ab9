"""The schemes, shapes and layouts that both operators are tried on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lanewise.peers.arguments import scheme_in
from lanewise.schemes import SCHEMES, Scheme
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import Shape
from lanewise.testing.definition.cases import DENSE, CaseLayout, Sweep
from lanewise.testing.families.quantization.inputs import Inputs

_ASYMMETRIC = Scheme("int8", (None,), symmetric=False)
_OTHER_SCHEMES = (
    _ASYMMETRIC,
    Scheme("e2m1", (32,), scale_dtype="e8m0", rule="floor"),
    Scheme("e4m3fn", (16,), scale_dtype="e8m0", rule="ceil"),
    Scheme("e5m2", (4, 8), scale_dtype="e8m0", rule="even"),
    Scheme("e4m3fnuz", None),
    Scheme("e4m3fn", (None, 1), scale_dtype="bfloat16"),
    Scheme("e2m1", (16, 16), scale_dtype="e4m3fn"),
    Scheme("e3m2", (24,), scale_dtype="float16"),
    Scheme("int4", (7,), scale_dtype="bfloat16"),
    Scheme("uint4", (64,), scale_dtype="float16", symmetric=False),
    Scheme("uint8", (2, 3, 5)),
    Scheme("int16", (None,)),
    Scheme("uint16", None, symmetric=False),
)


def schemes(sweep: Sweep) -> Iterator[tuple[Any, Inputs]]:
    """Each value of the option `scheme`, with the maker of its inputs."""
    if "scheme" in sweep.fixed:
        chosen = [sweep.fixed["scheme"]]
    elif sweep.is_own:
        chosen = [*sweep.sample(list(SCHEMES), 3), *sweep.sample(_OTHER_SCHEMES, 1)]
    else:
        chosen = [*SCHEMES, _ASYMMETRIC]
    for scheme in chosen:
        resolved = scheme_in({"scheme": scheme, **sweep.fixed})
        yield scheme, Inputs(sweep.generator(scheme), resolved, sweep.format)


def shapes(sweep: Sweep, inputs: Inputs) -> Iterator[tuple[str, Shape, CaseLayout]]:
    """The checks that vary the shape and the layout, starting with whole blocks."""
    *leading, rows, columns = inputs.extents
    is_tile = rows > 1 and columns > 1
    height = rows if is_tile else 3 * rows
    is_brief = sweep.is_quick or sweep.is_peer or is_tile
    for blocks in (2, 9) if is_brief else (2, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33):
        yield "sizes", (*leading, height, blocks * columns), DENSE
    widths = (columns + 2, 3 * columns - 1) if is_brief else values.FEW_LENGTHS
    for width in dict.fromkeys((*widths, 2 * columns + 1)):
        # With fewer, the codes of a row could not be told from its scale by their size.
        if width >= 3 or sweep.is_own:
            yield "shapes", (*leading, height + 1, width), DENSE
    yield "reuse", (*leading, height, 2 * columns), DENSE
    if not (sweep.is_shared or sweep.is_peer):
        yield "large", inputs.shape(2**18 if sweep.is_own else 2**16), DENSE
    if not sweep.is_own:
        return
    ragged = (*leading, rows + 2, 2 * columns + 3)
    ranks = [(2, *ragged), (*leading, 0, columns), (*leading, rows, 0)]
    if len(inputs.scheme.block or ()) <= 1:
        ranks.append((5 * columns + 1,))
    for shape in sweep.sample(ranks, 1):
        yield "shapes", shape, DENSE
    layouts = [each for each in values.STRIDED if each.out != "misaligned"]
    for layout in sweep.sample([*layouts, CaseLayout("misaligned", "dense")], 1):
        yield "strides", ragged, layout
