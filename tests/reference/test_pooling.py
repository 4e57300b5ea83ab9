"""The pooling references against their definitions in fractions."""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from ops.inputs import FLOATS, POOLED, POOLED_INTEGERS, noise
from reference import definitions
from reference.definitions import same, values

from lanewise import reference
from lanewise.formats import FORMATS, ROUNDINGS
from lanewise.reference.pooling import LONG_DOUBLE_IS_WIDER

# space, size, stride, padding, dilation, ceil_mode
GEOMETRIES = [
    ((23,), (4,), (3,), ((2, 1),), (1,), True),
    ((9,), (2,), (2,), ((1, 1),), (1,), True),
    ((7, 9), (3, 2), (2, 1), ((1, 2), (0, 1)), (1, 1), True),
    ((8, 7), (2, 3), (1, 2), ((1, 0), (2, 2)), (3, 2), False),
    ((4, 5, 6), (2, 3, 2), (2, 2, 3), ((0, 1), (1, 1), (1, 0)), (1, 1, 2), True),
]


def pooled(pool, x, geometry, **options):
    _, size, stride, padding, dilation, ceil_mode = geometry
    return pool(x, size, stride, padding, dilation=dilation, ceil_mode=ceil_mode, **options)


def windows(x, geometry, count_padding=True):
    """Each window's real values, their positions and its divisor, plane after plane."""
    for plane in x.reshape(-1, *geometry[0]):
        cells = values(plane, FORMATS[x.dtype.name])
        for real, padded in definitions.windows(*geometry):
            yield [cells[i] for i in real], real, padded if count_padding else len(real)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("dtype", POOLED)
def test_max_and_its_first_position(dtype, geometry):
    x = noise((1, 2, *geometry[0]), dtype, special=0.6)
    y, indices = pooled(reference.max_pool, x, geometry, return_indices=True)
    results = zip(values(y, FORMATS[dtype]), indices.ravel(), windows(x, geometry), strict=True)
    for actual, index, (cells, positions, _) in results:
        assert same(actual, definitions.extreme(max, cells))
        assert index == positions[[same(cell, actual) for cell in cells].index(True)]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("dtype", POOLED_INTEGERS)
@pytest.mark.parametrize("count_padding", [False, True])
def test_integers_are_rounded_once(dtype, geometry, count_padding):
    format = FORMATS[dtype]
    zero = 100 if dtype == "uint8" else -5
    x = noise((1, 2, *geometry[0]), dtype, special=0.1)
    x[:, 1] = x[:, 1] % 4 + zero  # Small values make ties and exact roots.
    exact = []
    for cells, _, divisor in windows(x, geometry, count_padding):
        squares = sum((cell - zero) ** 2 for cell in cells)
        mean = (sum(cells) + zero * (divisor - len(cells))) / divisor
        roots = definitions.root(squares / divisor), definitions.root(squares)
        exact.append((mean, roots[0] + zero, roots[1] + zero))
    forms = [
        (reference.avg_pool, {}),
        (reference.l2_pool, {}),
        (reference.l2_pool, {"mean": False}),
    ]
    for (pool, form), column in zip(forms, zip(*exact, strict=True), strict=True):
        for rounding in ROUNDINGS:
            options = {"count_padding": count_padding, "rounding": rounding, "zero_point": zero}
            rounded = [definitions.to_integer(value, rounding) for value in column]
            y = pooled(pool, x, geometry, **options, **form)
            assert y.ravel().tolist() == [definitions.clamp(value, format) for value in rounded]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_estimates(dtype, geometry):
    x = noise((1, 1, *geometry[0]), dtype)
    avg, l2 = (pooled(f, x, geometry) for f in (reference.avg_pool_exact, reference.l2_pool_exact))
    close = Fraction(2) ** (-46 if dtype == "float64" else -19) / 1000
    if dtype == "float64" and not LONG_DOUBLE_IS_WIDER:
        close *= 250
    for i, (cells, _, divisor) in enumerate(windows(x, geometry)):
        scale, root = sum(map(abs, cells)) / divisor, sum(c * c for c in cells) / divisor
        for found, exact, bound in [
            (avg.value, sum(cells) / divisor, scale),
            (avg.scale, scale, scale),
            (l2.value, definitions.root(root), definitions.root(root)),
        ]:
            assert abs(Fraction(*found.flat[i].as_integer_ratio()) - exact) <= bound * close
        assert avg.cells.flat[i] == len(cells)


@pytest.mark.parametrize(
    ("dtype", "cells", "right", "wrong"),
    [
        ("float32", [1, 1], [1, 1 + 2**-19], [1 + 2**-19 + 2**-23, np.nan, np.inf]),
        ("float64", [1, 1], [1, 1 + 2**-46], [1 + 2**-46 + 2**-52]),
        ("float16", [1, 1 + 2**-10], [1, 1 + 2**-10], [1 - 2**-11, 1 + 2**-9]),
        ("float32", [-0.0, -0.0], [0.0], [-0.0, 2**-149]),
        ("float32", [3e38, 3e38], [3e38], [np.inf]),
        ("float64", [1e308, 1e308], [1e308], [np.inf]),
        ("float32", [np.inf, 1], [np.inf], [-np.inf, np.nan, 3e38]),
        ("float32", [np.inf, -np.inf], [np.nan], [0, np.inf]),
    ],
)
def test_what_an_average_may_be(dtype, cells, right, wrong):
    estimate = reference.avg_pool_exact(np.array([[cells]], dtype), (2,))
    verdicts = [estimate.accepts(np.array([[[y]]], dtype)).item() for y in right + wrong]
    assert verdicts == [True] * len(right) + [False] * len(wrong)


def test_an_l2_that_does_not_fit_is_infinite():
    estimate = reference.l2_pool_exact(np.full((1, 1, 2), 6e4, "float16"), (2,), mean=False)
    assert estimate.accepts(np.float16([[[np.inf]]])).all()
    assert not estimate.accepts(np.float16([[[65504]]])).any()


@pytest.mark.parametrize(
    ("dtype", "p"), [*(("int8", p) for p in range(1, 7)), *(("int16", p) for p in range(1, 15))]
)
def test_arm_fixed_point(dtype, p):
    geometry, arithmetic = GEOMETRIES[2], SimpleNamespace(fractional_bits=p)
    x = noise((1, 3, *geometry[0]), dtype)
    x[:, 1] >>= 8 * x.itemsize - 1 - p
    x[:, 2] >>= 8 * x.itemsize - 2 - p // 2
    for pool in (reference.avg_pool, reference.l2_pool):
        expected = [
            definitions.arm_pool(cells, divisor, FORMATS[dtype], p, pool is reference.l2_pool)
            for cells, _, divisor in windows(x, geometry)
        ]
        assert pooled(pool, x, geometry, arithmetic=arithmetic).ravel().tolist() == expected


@pytest.mark.parametrize(("rule", "sides"), [("same", (0, 1)), ("same_lower", (1, 0))])
def test_same_padding_and_channels_last(rule, sides):
    x = noise((2, 3, 6, 7), "int16")
    y = reference.avg_pool(x.transpose(0, 2, 3, 1), 3, 2, rule, ceil_mode=True, channels_last=True)
    assert np.array_equal(y.transpose(0, 3, 1, 2), reference.avg_pool(x, 3, 2, [sides, (1, 1)]))
