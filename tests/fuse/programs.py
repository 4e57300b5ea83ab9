"""Random programs, as source text, and the comparison of a fused function with its definition."""

import re
import warnings
from functools import partial

import numpy as np
import pytest
from ops.inputs import noise
from ops.judge import assert_same, results

import lanewise as lw
from lanewise.testing import oracle

TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
TYPES += ["float16", "bfloat16", "float32", "float64"]

# The forms leave out what NumPy does not define: the zero that `maximum` picks (adding 0 makes it
# +0), the sign of a NaN, a float outside an integer's range, and most powers of floats.
SIGNS = "+ - * / // % & | ^ << >> < <= > >= == !="
BINARY = [f"A {sign} B" for sign in SIGNS.split()]
BINARY += ["np.maximum(A, B) + 0", "np.minimum(A, B) + 0", "np.logical_and(A, B)"]
BINARY += ["np.fmax(A, B) + 0", "np.fmin(A, B) + 0", "np.fmod(A, B)", "np.heaviside(A, B)"]
BINARY += ["np.copysign(A, np.where(B == B, B, 1))"]
UNARY = ["-A", "+A", "~A", "abs(A)", "A ** 2", "np.signbit(np.where(A == A, A, 1))"]
NAMES = "sqrt square floor ceil rint trunc isnan isfinite isinf sign fabs radians degrees"
UNARY += [f"np.{name}(A)" for name in NAMES.split()]
UNARY += ["np.deg2rad(A)", "np.rad2deg(A)", "np.reciprocal(np.where(A == 0, np.int8(3), A))"]
UNARY += [f"A.astype({name!r})" for name in ("bool", "float16", "float32", "float64")]
UNARY += ["np.where(abs(A) < 100, A, 1).astype('int16')", "np.logical_not(A)"]
TERNARY = ["np.where(A, B, C)", "np.clip(A, B, C) + 0"]
OPERATORS = [
    "lw.cast(A, 'int8', rounding='up', saturate=True)",
    "lw.cast(A, 'bfloat16')",
    "lw.prelu(np.where(A == A, A, 1), np.where(B == B, B, 1), axis=-1, max=6)",
    "lw.reduce_max(A, -1, keepdims=True)",
    "lw.reduce_min(A, 2, keepdims=True, initial=1)",
    "lw.reduce_max(A, 0)",
    "lw.max_pool(A, 2)",
    "lw.avg_pool(A, (1, 2))",
    "lw.avg_pool(A, 3, 1, 'same')",
    "lw.poisson(abs(A), seed=lw.SharedSeed(seed + 1), dtype='int32', invalid='mark')",
    "lw.normal(A, gain, seed=lw.SharedSeed(seed), stream=2)",
]
NUMBERS = ["gain", "(gain * 2)", "seed", "3", "-7", "0", "0.1", "300", "True", "np.float32(1.5)"]
SHAPES = [(2, 3, 6, 70), (2, 3, 6, 70), (3, 1, 70), (6, 1), (70,), ()]


def define(source):
    names = {"np": np, "lw": lw}
    exec(source, names)
    return names["program"]


def as_defined(function, *arguments, **keywords):
    """What the undecorated function gives, with NumPy's scalars as arrays."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        results = function(*arguments, **keywords)
    return tuple(map(np.asarray, results)) if isinstance(results, tuple) else np.asarray(results)


def assert_fuses(function, *arguments, context="", **keywords):
    fused = lw.fuse(function)
    assert_same(
        as_defined(function, *arguments, **keywords), fused(*arguments, **keywords), context
    )
    return fused


def assert_obeys(function, *arguments, context=""):
    """It gives NumPy's result, by Lanewise's own rules where it has any, or fails as NumPy does."""
    try:
        expected = oracle.expected_of(partial(function, *arguments))
    except ValueError:
        with pytest.raises((TypeError, ValueError, IndexError, OverflowError)):
            lw.fuse(function)(*arguments)
        return None
    fused = lw.fuse(function)
    try:
        actual = results(fused(*arguments))
    except Exception as error:
        error.add_note(context)
        raise
    if not expected.fits(actual) or expected.missed(actual).any():
        assert_same(expected.arrays, actual, context)
    return fused


def random_program(seed, forms, length):
    """The source of a function, and arguments for it. A line that NumPy refuses is drawn again."""
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    shapes = [SHAPES[0], pick(SHAPES), pick(SHAPES[:-1])]
    types = [pick(TYPES + ["float32"] * 6) for _ in shapes]
    arrays = [
        noise(shape or 1, dtype, seed + n, special=0.05).reshape(shape)
        for n, (shape, dtype) in enumerate(zip(shapes, types, strict=True))
    ]
    arrays = [x != 0 if x.dtype == bool and x.ndim else x for x in arrays]
    arrays[0] = pick([np.asarray, np.asfortranarray, lambda x: x[..., ::-1]])(arrays[0])
    arguments = *arrays, 1.25, 5
    lines, names = ["def program(v0, v1, v2, gain, seed):"], ["v0", "v1", "v2"]
    while len(names) < 3 + length:
        line = pick(forms).replace("A", pick([names[-1] if names[3:] else "v0"] * 6 + names))
        for letter in "BC":
            line = line.replace(letter, pick(pick([names, NUMBERS])))
        name = f"v{len(names)}"
        try:
            trial = "\n    ".join([*lines, f"return {line}"])
            as_defined(define(trial), *arguments)
        except (TypeError, ValueError, OverflowError):
            continue
        lines.append(f"{name} = {line}")
        names.append(name)
    returned = pick([names[-1], f"{names[-1]}, {pick(names)}", ", ".join(names[3::2])])
    return "\n    ".join([*lines, f"return {returned}"]), arguments


# In these statements N is a new name, Y an array that the program has made, and A and B any arrays.
# S stands for a slice, and X for an axis.
STATEMENTS = """
    N = A + B; N = A * 0.5 - B; N = np.tanh(A); N = A // 0.3; N = np.where(A > B, A, 1)
    N = A[S]; N = A[..., S]; N = Y[S, S]; N = Y[:, S]; N = A[2]; N = A[..., -1, None]; N = Y.T
    N = A[1:] - A[:-1]; N = A[:, 2:] + A[:, :-2] * A[:, 1:-1]; N = A[2:] + A[:-2] * A[1:-1]
    N = A[:-1:2] + A[1::2]; N = np.flip(A, X); N = np.diff(A, axis=X); N = np.roll(A, 2, X)
    N = np.pad(A, 1); N = np.pad(A, (2, 1), 'edge'); N = np.pad(A, 2, 'reflect'); N = A - A[0]
    N = np.pad(A, 1, 'wrap'); N = np.stack([A, B], X); N = np.concatenate([A, B], X); N = Y.ravel()
    N = A.reshape(-1, 2, A.shape[-1]); N = A.reshape(-1, A.shape[-1]); N = np.repeat(A, 2, X)
    N = A - A.mean(X, keepdims=True); N = A.sum(X); N = A / A.max(); N = A.max(X); N = A.var(X)
    N = A.argmax(X); N = np.cumsum(A, X); N = np.zeros_like(A); N = A[A > 0].sum() + B
    N = A.ravel()[(B > 0) * 3]; N = np.interp(A, [-2, 0, 3], [1, 0, 5]); N = np.gradient(A, axis=X)
    N = lw.avg_pool(A, 3, 1, 1, axes=(0, 1)); N = lw.max_pool(A, 2, axes=(0, 1), ceil_mode=True)
    N = lw.max_pool(A, 3, 2, 1, axes=(0, 1), return_indices=True)[1]; N = lw.normal(A, seed=SEED)
    N = lw.dequantize(lw.quantize(A, 'mxfp4')); N = lw.dequantize(lw.quantize(A, 'int8'))
    N = Y.T; N = A.copy(); N = lw.avg_pool(A, output_size=(23, 5), axes=(0, 1))
    N = lw.max_pool(v1[::-1], 5, 1, 2, axes=(0, 1)) + A
    Y += B; Y[S] = 1; Y[1:] += A[:-1]; Y[:-1] = Y[1:]; Y[..., S] *= 2; Y[A > 0] = 3; Y[0] = A[-1]
    Y[B < 0] += 1; Y[A > 0] = B[A > 0]; Y[1:-1, 1:-1] = A[2:, :-2]; np.minimum(A, 2, out=Y)
"""
SLICES = ["1:", ":-2", "::2", "1::2", "::-1", "3:-1", "2::3", ":5", "-2:"]


def random_array_program(seed, length):
    """Views, writes and all that moves data. A line that NumPy refuses is drawn again."""
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    shape = pick([(96, 70), (61, 33), (150, 3), (40, 24, 3), (3, 50, 40)])
    arguments = [noise(shape, "float32", seed + n, special=0) for n in range(2)]
    arguments[1] = pick([np.asarray, np.asfortranarray, lambda x: x[::-1]])(arguments[1])
    statements = [x.strip() for x in STATEMENTS.strip().replace("\n", ";").split(";")]
    lines, names, own = ["def program(v0, v1):", "v2 = v0 * 2"], ["v0", "v1", "v2"], ["v2"]
    while len(lines) < 2 + length:
        form, name = pick(statements), f"v{len(names)}"
        line = re.sub(r"\bS\b", lambda _: pick(SLICES), form)
        words = {"N": name, "Y": pick(own), "X": pick(["0", "-1", "1"]), "SEED": str(len(lines))}
        words |= {"A": pick(names + names[-1:] * 5), "B": pick(names)}
        line = re.sub(r"\b(?:[ABNXY]|SEED)\b", lambda found: words[found[0]], line)  # noqa: B023
        copies = [x.copy() for x in arguments]
        try:
            last = name if "N" in form else words["Y"]
            y = as_defined(define("\n    ".join([*lines, line, f"return {last}"])), *copies)
        except (TypeError, ValueError, IndexError):
            continue
        if 8 <= y.size <= 100_000 and all(map(np.array_equal, copies, arguments)):
            lines.append(line)
            names += [name] * ("N" in form)
            # Writing to a merged reshape is refused, so those are only read.
            own += [name] * ("N" in form and not re.match(r"N = (A|Y\.ravel|np\.flip)", form))
    returned = pick([names[-1], f"{names[-1]}, {pick(names)}", f"{pick(own)}, {names[-1]}"])
    return "\n    ".join([*lines, f"return {returned}"]), arguments
