"""An elementwise operator on every one of the 2^32 float32 values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from lanewise.peers.base import Array, Call, Implementation, NotCovered
from lanewise.testing.definition.cases import Case, Definition, Sweep
from lanewise.testing.definition.expected import Deviation
from lanewise.testing.families import definitions_named
from lanewise.testing.judging.examiner import Examiner
from lanewise.testing.judging.faults import Fault, Standard
from lanewise.testing.running.sandbox import Died

BLOCKS = range(0, 1 << 32, 1 << 23)
"""The first pattern of each block. A block is one sign and exponent."""

_BLOCK_SECONDS = 300.0
_WITNESSES = 256
_PIECES = 128


def sweep(
    name: str, examiners: list[Examiner], request: Sweep, progress: Callable[[str, float], None]
) -> None:
    """`name` is the operator's, as the user gave it. Each child loads the operator from that."""
    for options in examiners[0].standard.definition.exhaustive_options(request.fixed):
        settings = ", ".join(f"{name}={value}" for name, value in options.items())
        active = list(examiners)
        for number, start in enumerate(BLOCKS):
            progress(f"every float32 {settings}", number / len(BLOCKS))
            for each in active:
                terms = {key: x for key, x in vars(each.standard).items() if key != "definition"}
                each.subject.sandbox.submit(_BLOCK_SECONDS, _suspects, name, terms, options, start)
            active = [each for each in active if _settle(each, options, start)]


def _settle(examiner: Examiner, options: Mapping[str, Any], start: int) -> bool:
    """Records one block. False if the rest of the sweep is of no use."""
    try:
        suspects, worst = examiner.subject.sandbox.result()
    except NotCovered as error:
        examiner.row.count("exhaustive", "not covered", str(error))
        if examiner.row.checked and not examiner.subject.peer:
            examiner.row.unjudged = f"it declined the values from {start:#010x} on: {error}"
        return False
    except Died:
        suspects, worst = _block(start), None
    definition, tried = examiner.standard.definition, examiner.row.tried
    if tried is not None:
        block = definition.block_call(_block(start), options)
        tried.add(block, definition.argument_names(block))
        tried.note(worst)
    if suspects.size == 0:
        examiner.record("exhaustive", None)
        return True
    # An ordinary case says what is wrong with the suspects. If they pass on their own, the fault
    # depends on their position, so the whole block is tried.
    for x in (suspects, _block(start)):
        case = Case("exhaustive", definition.block_call(x, options))
        if fault := examiner.attempt(case):
            break
    fault = fault or Fault(
        case, "unrepeatable", "a block was wrong once, and right on a second run"
    )
    examiner.record("exhaustive", fault)
    return fault.kind == "value" and x is suspects


def _block(start: int) -> Array:
    return np.arange(start, start + (1 << 23), dtype=np.uint32).view(np.float32)


@cache
def _definition(name: str) -> Definition:
    return definitions_named([name])[name]


def _suspects(
    implementation: Implementation,
    name: str,
    terms: dict[str, Any],
    options: Mapping[str, Any],
    start: int,
) -> tuple[Array, Deviation | None]:
    """Some inputs of a block that fail, and its worst error.

    It runs in the child, so that the data never crosses a pipe.
    """
    standard, block = Standard(_definition(name), **terms), _block(start)
    # A bound takes many passes over float64 values, which are far faster within the cache.
    pieces = np.split(block, 1 if standard.definition.tolerance is None else _PIECES)
    suspects, deviations = [], []
    for piece in pieces:
        call = standard.definition.block_call(piece, options)
        if call.arrays[0].size:
            wrong, deviation = _judge(implementation, standard, call)
            suspects.append(wrong)
            deviations.append(deviation)
    wrong = np.concatenate([block[:0], *suspects])
    return wrong[:: max(1, wrong.size // _WITNESSES)], max(filter(None, deviations), default=None)


def _judge(
    implementation: Implementation, standard: Standard, call: Call
) -> tuple[Array, Deviation | None]:
    x = call.arrays[0]
    if standard.like:
        expected = standard.expect(Case("exhaustive", call))
    else:
        expected = standard.definition.expect_block(call, standard.audience)
    if call.signature is not None and implementation.takes_out:
        call = replace(call, out=np.empty_like(expected.arrays[0]))
    try:
        actual = (np.asarray(implementation(call)),)
    except NotCovered:
        raise
    except Exception:
        return x[:_WITNESSES], None
    if not expected.fits(actual):
        return x[:_WITNESSES], None
    difference = standard.compare(call, expected, actual)
    return x[:0] if difference is None else x[difference.where], expected.deviation(actual)
