"""The cause of a fault is found for any operator, with no model of it, and only a true one."""

import ml_dtypes
import numpy as np
import pytest
from testing.described_kernels import through
from testing.judging import findings, judge

from lanewise.testing import Operator

F32 = np.float32
MATRIX = {"shapes": {"x": ("m", "n")}, "limits": {"m": 70, "n": 70}}
SAFE = {"domain": (-1e15, 1e15)}


def swish(x):
    return x / (1 + np.exp(-x))


def blur(x):
    padded = np.pad(x, 1)
    return sum(padded[i : i + len(x), j : j + x.shape[1]] for i in range(3) for j in range(3))


SWISH = Operator("swish", swish, **MATRIX, rtol=1e-5, atol=1e-30, **SAFE)
BLUR = Operator("blur", blur, **MATRIX, bound=lambda x: 1e-6 * blur(abs(x)))
LINEAR = Operator(
    "linear",
    lambda x, w, bias: x @ w + bias,
    shapes={"x": ("m", "k"), "w": ("k", "n"), "bias": ("n",)},
    bound=lambda x, w, bias: 2e-7 * (len(w) + 2) * (abs(x) @ abs(w) + abs(bias)),
    limits=dict.fromkeys("mkn", 70),
)
MEAN = Operator(
    "mean",
    lambda x: x.mean(-1),
    **MATRIX,
    bound=lambda x: 1e-5 * abs(x).mean(-1),
)
TOTAL = Operator("total", lambda x: abs(x).sum(), **MATRIX, rtol=1e-4)
RMS_NORM = Operator(
    "rms_norm",
    lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6),
    **MATRIX,
    rtol=1e-4,
    atol=1e-30,
    **SAFE,
)


def spoiled(function, place, value=None):
    """The function with some outputs doubled, or set to a value."""

    def kernel(*arrays):
        y = function(*arrays)
        where = place(*y.shape)
        y[where] = 2 * y[where] if value is None else value
        return y

    return kernel


def linear(x, w, bias):
    return x @ w + bias


def unwritten_tail(x, out):
    whole = x.shape[1] // 16 * 16
    out[:, :whole] = swish(x[:, :whole])


def accumulating(x, w, bias, out):
    out[...] = linear(x, w, bias) + np.sign(out)


def edge_tiles(m, n):
    return (np.arange(m)[:, None] >= m // 16 * 16) | (np.arange(n) >= n // 16 * 16)


def summed_in_half(x, w, bias):
    total = np.zeros((len(x), len(bias)), np.float16)
    for column, row in zip(x.T, w, strict=True):
        total += (column[:, None] * row).astype(np.float16)
    return total + bias


def wrapping_blur(x):
    return sum(np.roll(x, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))


def wearing_out(calls=[]):  # noqa: B006
    def kernel(x):
        calls.append(0)
        return swish(x) + F32(len(calls) > 30) * x

    return kernel


def racing(x):
    return swish(x) * (np.random.default_rng().random(x.shape) > 0.1)


def approximate(x):
    return x * np.clip(x / 6 + F32(0.5), 0, 1)


def clamped(x):
    return swish(np.minimum(x, 50))


CAUSES = {
    "tail": (SWISH, spoiled(swish, lambda m, n: np.s_[:, n // 8 * 8 :]), "tail along axis -1"),
    "factor": (SWISH, lambda x: swish(x) * F32(1.01), "constant factor of 1.01"),
    "ignored": (LINEAR, lambda x, w, bias: x @ w, "ignores `bias`"),
    "flat tail": (
        SWISH,
        spoiled(swish, lambda m, n: np.arange(m * n).reshape(m, n) >= m * n // 64 * 64, 0),
        "leaves zeros in the tail of the flat output, after the last whole tile of 64",
    ),
    "unwritten": (SWISH, unwritten_tail, "never written in the tail along axis -1"),
    "edge tiles": (LINEAR, spoiled(linear, edge_tiles), "edge tiles of axes -2 and -1"),
    "last row": (SWISH, spoiled(swish, lambda m, n: -1), "last place along axis -2"),
    "small grid": (SWISH, spoiled(swish, lambda m, n: np.s_[32:], 0), "after the first 32"),
    "lane": (SWISH, spoiled(swish, lambda m, n: np.s_[:, 7::8]), "place 7 of each tile of 8"),
    "border": (BLUR, wrapping_blur, "on the border"),
    "offset": (SWISH, lambda x: swish(x) + F32(0.25), "constant offset of 0.25"),
    "sign": (SWISH, lambda x: -swish(x), "wrong sign"),
    "divisor": (MEAN, lambda x: x.sum(-1) / F32(x.shape[1] + 1), "factor that varies"),
    "lone factor": (TOTAL, lambda x: abs(x).sum() / 2, "constant factor of 0.5"),
    "statistic": (RMS_NORM, lambda x: x / abs(x).mean(-1, keepdims=True), "constant along axis -1"),
    "shifted": (SWISH, lambda x: np.roll(swish(x), 1, -1), "shifted by 1 along axis -1"),
    "transposed": (SWISH, lambda x: swish(x).T.reshape(x.shape), "transposed"),
    "identity": (SWISH, lambda x: x + 0, "returns its input"),
    "short sum": (
        MEAN,
        lambda x: x[:, : x.shape[1] // 8 * 8].sum(-1) / F32(x.shape[1]),
        "skips the tail: the last places along axis -1 of `x`",
    ),
    "narrow argument": (
        LINEAR,
        lambda x, w, bias: x @ through(ml_dtypes.bfloat16, w) + bias,
        "rounds `w` to a narrower type, bfloat16",
    ),
    "narrow sum": (LINEAR, summed_in_half, "as a narrower type does"),
    "narrow step": (
        SWISH,
        lambda x: x * through(np.float16, 1 / (1 + np.exp(-x))),
        "as a narrower type does",
    ),
    "old output": (LINEAR, accumulating, "memory that it has not written"),
    "state": (SWISH, wearing_out(), "state between calls"),
    "race": (SWISH, racing, "other results each time"),
    "another formula": (SWISH, approximate, None),
    "another axis": (RMS_NORM, lambda x: x / np.sqrt((x * x).mean(0) + F32(1e-6)), None),
}
AT_HARD_VALUES = {
    "overflow": (SWISH, lambda x: x * np.exp(x) / (1 + np.exp(x)), "overflows"),
    "clamp": (SWISH, clamped, "is wrong only where x is above 4"),
    "epsilon": (
        RMS_NORM,
        lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + F32(1e-8)),
        "only at small values",
    ),
}


@pytest.mark.parametrize(
    ("name", "check"),
    [
        pytest.param(name, check, marks=[pytest.mark.slow] * (name != "tail"))
        for check, kernels in (("shapes", CAUSES), ("range", AT_HARD_VALUES))
        for name in kernels
    ],
)
def test_the_cause_is_named(name, check):
    operator, kernel, words = (CAUSES | AT_HARD_VALUES)[name]
    (finding,) = findings(judge(operator, kernel, only=check))
    assert words in (finding.cause or "") if words else finding.cause is None, finding.cause
