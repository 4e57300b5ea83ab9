"""`fuse`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lanewise.system.shield import IMPORT_LOCK


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an operator of a function that is written with NumPy and Lanewise's operators.

    The operator gives the function's bits in as few passes over memory as it can, and takes `out`.
    Arguments that are arrays may come from any library. A new value of a number compiles nothing.

    Inside, arrays take Python's operators, `astype`, Lanewise's operators and NumPy's elementwise
    functions, such as `where`, `clip`, `maximum`, `sqrt` and `exp`. Anything else is a TypeError.
    """
    # Programs that fuse nothing should not wait for this import.
    with IMPORT_LOCK:
        from lanewise.ops.fusion.function import fused

    return fused(function)
