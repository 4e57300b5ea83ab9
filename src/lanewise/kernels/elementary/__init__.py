"""The elementary functions of float32 or float64 lanes, within one unit in the last place (ulp).

They use only integers and unfused arithmetic, so every target gives the same bits. Each ends by
adding a small correction to an exact leading term. That addition costs half a unit, and all the
earlier roundings together cost less than the other half. So a result that the type can hold, such
as log10(1000), is exact.

Both types share each algorithm, and differ in the length of its polynomial. The tests try every
float32, and so they try every path that a float64 can take.
"""

from lanewise.kernels.elementary.arithmetic import Step, polynomial, unfused
from lanewise.kernels.elementary.error_function import erf, erfc
from lanewise.kernels.elementary.exponential import cosh, exp, exp2, expit, expm1, sinh, tanh
from lanewise.kernels.elementary.logarithm import (
    arccosh,
    arcsinh,
    arctanh,
    log,
    log1p,
    log2,
    log10,
    log_of_normal,
    logaddexp,
)
from lanewise.kernels.elementary.power import power
from lanewise.kernels.elementary.roots import cbrt, hypot
from lanewise.kernels.elementary.trigonometric import arccos, arcsin, arctan, arctan2, cos, sin, tan

__all__ = [
    "Step", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cbrt", "cos",
    "cosh", "erf", "erfc", "exp", "exp2", "expit", "expm1", "hypot", "log", "log1p", "log2",
    "log10", "log_of_normal", "logaddexp", "polynomial", "power", "sin", "sinh", "tan", "tanh",
    "unfused",
]  # fmt: skip
