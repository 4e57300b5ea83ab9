"""NumPy's functions on tracers. Each is a few lines over other traced calls, with NumPy's formula.

Importing a module enters its functions in the tracer's `FUNCTIONS` and `REPLACEMENTS`.
"""

from lanewise.ops.fusion.functions import elementwise, indexing, making, reductions, shapes

__all__ = ["elementwise", "indexing", "making", "reductions", "shapes"]
