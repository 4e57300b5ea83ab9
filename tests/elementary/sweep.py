"""Holds the elementary functions of float32 against NumPy's and SciPy's of float64.

`python tests/elementary/sweep.py [NAME ...]` tries every float32, which takes up to a minute for
each function. The tests take a stride through them.
"""

import sys
from operator import itemgetter

import numpy as np

from lanewise.formats import format_of
from lanewise.kernels import elementary
from lanewise.kernels.descriptions import Map
from lanewise.kernels.ufuncs import ELEMENTARY
from lanewise.runtime.arrays import evaluate

BINARY = ["arctan2", "hypot", "logaddexp", "power", "xlogy"]
UNARY = [name for name in ELEMENTARY if name not in BINARY]
FROM_SCIPY = ["erf", "erfc", "expit", "gammaln", "logit", "ndtr", "xlogy"]
ODD = ["sin", "tan", "arcsin", "arctan", "sinh", "tanh", "arcsinh", "arctanh", "cbrt", "erf"]
EVEN = ["cos", "cosh"]
CHUNK = 1 << 16


def apply(name, *arrays):
    return evaluate(Map(getattr(elementary, name), (format_of(arrays[0].dtype),)), list(arrays))


def oracle(name):
    if name in FROM_SCIPY:
        import scipy.special

        return getattr(scipy.special, name)
    return getattr(np, name)


def errors_in_ulps(y, exact):
    """Of float32 results against float64 ones. A wrong sign or a wrong NaN is an infinite error."""
    # Infinity counts as 2^128, the value that follows the greatest float32.
    got, wanted = (np.clip(each, -(2.0**128), 2.0**128, dtype="f8") for each in (y, exact))
    binade = np.maximum(wanted.view("u8") & (0x7FF << 52), (1023 - 126) << 52)
    errors = abs(got - wanted) / binade.view("f8") * 2**23
    errors[(np.signbit(y) != np.signbit(exact)) | np.isnan(errors)] = np.inf
    errors[np.isnan(y) & np.isnan(exact)] = 0
    return errors


@np.errstate(all="ignore")
def worst_error(name, stride=1):
    """The greatest error over every `stride`-th float32, and its argument. ½ is the least."""
    function, worst = oracle(name), (0.5, None)
    is_symmetric = name in ODD + EVEN
    stop = 2**31 if is_symmetric else 2**32
    for start in range(0, stop, CHUNK * stride):
        x = np.arange(start, min(start + CHUNK * stride, stop), stride, dtype="u4").view("f4")
        y, ends = apply(name, x), function(x[[0, -1]].astype("f8"))
        # The oracle is slow out of its range, where a whole chunk of neighbours has one result.
        is_flat = np.isnan(ends).all() or (abs(ends) > 2.0**128).all() or not ends.any()
        if is_flat and stride == 1 and name != "gammaln":
            exact = np.broadcast_to(ends[0], x.shape)
        else:
            exact = function(x.astype("f8"))
        differs = y.view("u4") != exact.astype("f4").view("u4")
        differs &= (y == y) | (exact == exact)
        if (places := np.flatnonzero(differs)).size:
            errors = errors_in_ulps(y[places], exact[places])
            worst = max(worst, (errors.max(), x[places[errors.argmax()]]), key=itemgetter(0))
        if is_symmetric:
            mirrored = -y if name in ODD else y
            assert ((apply(name, -x).view("u4") == mirrored.view("u4")) | (y != y)).all()
    return worst


if __name__ == "__main__":
    for name in sys.argv[1:] or UNARY:
        error, argument = worst_error(name)
        print(f"{name}: {error:.4f} ulp at {argument!r}", flush=True)
