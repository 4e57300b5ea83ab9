"""The elementary functions of float32 or float64 lanes, within one unit in the last place (ulp).

They use only integers and operations that IEEE 754 defines, so every target gives the same bits.
Each ends by adding a small correction to an exact leading term. That addition costs half a unit,
and all the earlier roundings together cost less than the other half. So a result that the type can
hold, such as log10(1000), is exact.

The bits of `exp`, `log`, `tanh` and `power` stay the same between releases, so those functions fuse
a multiply-add only where that changes no bit.

Nearly all have one algorithm for both types, with a polynomial of another length. So a sweep of
every float32 also tries the paths that a float64 takes.
"""

from lanewise.kernels.elementary.arithmetic import Step, polynomial, unfused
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
    logit,
    xlogy,
)
from lanewise.kernels.elementary.power import power, power_by_number
from lanewise.kernels.elementary.roots import cbrt, hypot
from lanewise.kernels.elementary.special import erf, erfc, gammaln, ndtr
from lanewise.kernels.elementary.trigonometric import arccos, arcsin, arctan, arctan2, cos, sin, tan

__all__ = [
    "Step", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cbrt", "cos",
    "cosh", "erf", "erfc", "exp", "exp2", "expit", "expm1", "gammaln", "hypot", "log", "log1p",
    "log2", "log10", "log_of_normal", "logaddexp", "logit", "ndtr", "polynomial", "power",
    "power_by_number", "sin", "sinh", "tan", "tanh", "unfused", "xlogy",
]  # fmt: skip
