"""A fused function has the bits of the undecorated one, whatever it computes."""

import re

import mpmath
import numpy as np
import pytest
from elementary.sweep import UNARY as ELEMENTARY_OF_ONE
from elementary.sweep import oracle
from fuse.programs import (
    BINARY,
    OPERATORS,
    TERNARY,
    TYPES,
    UNARY,
    as_defined,
    assert_fuses,
    assert_obeys,
    define,
    random_array_program,
    random_program,
)
from ops.inputs import any_bits, noise, specials
from ops.judge import CPU_TARGETS, assert_same, mostly_slow, results

import lanewise as lw
from lanewise.formats import FORMATS
from lanewise.kernels.planner.pipeline import PipelineConfig, PipelineSchedule
from lanewise.testing.definition.expected import steps_apart

ELEMENTWISE = BINARY + UNARY + TERNARY * 3


def interesting(dtype):
    small = np.array([2, 3, -2, -3, 7, 8, 15, 16, 31, 32, 63, 64, 0.5, -2.5]).astype(
        "int8" if "int" in dtype else "float32"
    )
    values = [
        specials(dtype),
        small.astype(FORMATS[dtype].dtype),
        noise(12, dtype),
        any_bits(9, dtype),
    ]
    joined = np.concatenate(values)
    return joined != 0 if dtype == "bool" else joined


def assert_each_form(forms, *arrays):
    """The forms that NumPy takes are fused as one function, and the others must be refused."""
    taken = []
    for form in forms:
        function = define(f"def program(A, B=None): return {form}")
        try:
            as_defined(function, *arrays)
            taken.append(form)
        except (TypeError, OverflowError) as error:
            with pytest.raises(TypeError if isinstance(error, TypeError) else OverflowError):
                lw.fuse(function)(*arrays)
    function = define(f"def program(A, B=None): return {', '.join(taken)},")
    pairs = zip(taken, as_defined(function, *arrays), lw.fuse(function)(*arrays), strict=True)
    for form, expected, actual in pairs:
        assert_same(expected, actual, form, arrays[0])


def every_pair(first, second):
    # Every second element is taken, because the kernel for such arrays is the quickest to compile.
    return [np.repeat(x, 2)[::2] for x in np.meshgrid(interesting(first), interesting(second))]


MIXED = [("uint64", "int8"), ("int64", "uint64"), ("uint8", "int8"), ("int16", "float16")]
MIXED += [("bool", "bfloat16"), ("int64", "float32"), ("float16", "bfloat16")]
PAIRS = [(name, name) for name in TYPES] + MIXED


@pytest.mark.parametrize("types", mostly_slow(PAIRS, ("int32", "int32"), MIXED[0]), ids=str)
def test_functions_of_two_arrays(types):
    assert_each_form(BINARY, *every_pair(*types))


@pytest.mark.parametrize("dtype", mostly_slow([*TYPES, "float8_e4m3fn"], "float16"))
def test_functions_of_one_array(dtype):
    x = interesting(dtype)
    assert_each_form(UNARY, np.repeat(x, 2)[::2])


@pytest.mark.parametrize("dtype", mostly_slow(["bool", "uint8", "int64", "bfloat16"], "uint8"))
def test_python_numbers_are_weak_and_numpys_are_not(dtype):
    forms = ["A + 1", "2.5 - A", "A * np.int16(3)", "A + 300", "A < 300", "-1 <= A", "A == 2**40"]
    forms += ["A / 3", "7 // A", "A & True", "np.clip(A, None, 2.5)"]
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":  # Before that, NumPy refused it for uint8.
        forms += ["np.clip(A, -5, 300)"]
    forms += ["np.where(A > 1, A, 0.1)", "np.where(A > 1, 1, 2)", "A ** 2", "1 << A"]
    assert_each_form(forms, np.repeat(interesting(dtype), 2)[::2])


@pytest.mark.parametrize("dtype", mostly_slow(["int8", "uint32", "int64"], "int8"))
def test_powers_of_integers_wrap(dtype):
    base, exponent = every_pair(dtype, dtype)
    assert_fuses(lambda a, b, n: (a ** np.maximum(b, 0), a**n, 3 ** (b & 7)), base, exponent, 5)
    with pytest.raises(ValueError, match="negative integer powers"):
        lw.fuse(lambda a: a.astype("int64") ** -1)(base)


def test_a_negative_exponent_in_an_array_is_refused_where_numpy_would_use_it():
    def masked(a, b):
        y = a.copy()
        y[b >= 0] = a[b >= 0] ** b[b >= 0]
        return y, np.power(a, b, out=a.copy(), where=b >= 0)

    base, exponent = np.int32([2, 3, 4]), np.int32([3, -1, 0])
    assert_fuses(masked, base, exponent)
    for power in lambda a, b: a**b, lambda a, b: 2**b, lambda a, b: np.power(a, [1, -2, 1]):
        with pytest.raises(ValueError, match="negative integer powers"):
            lw.fuse(power)(base, exponent)


@pytest.mark.parametrize("dtype", mostly_slow(["float16", "float32", "float64"], "float64"))
def test_powers_of_floats_are_within_one_ulp(dtype):
    power, rng = lw.fuse(lambda a, b: a**b), np.random.default_rng(0)
    a, b = every_pair(dtype, dtype)
    expected = as_defined(power.__wrapped__, a, b)
    is_special = ~np.isfinite(expected) | (expected == 0) | (abs(expected) == 1)
    # Some processors' NumPy passes a signalling NaN on where C's pow gives 1.
    is_special &= ~np.isnan(a) & ~np.isnan(b)
    assert_same(expected[is_special], power(a, b)[is_special])

    top = np.log(np.finfo(dtype).max)
    a = np.exp(rng.uniform(-1, 1, 1500) * rng.choice([1e-3, 0.4, 0.9 * top], 1500)).astype(dtype)
    a[a == 1] = 2
    b = np.clip(rng.uniform(-1.03, 0.99, a.size) * top / np.log(a), -6e4, 6e4).astype(dtype)
    with mpmath.workprec(100):
        for x, y, got in zip(a, b, power(np.repeat(a, 2)[::2], np.repeat(b, 2)[::2]), strict=True):
            error = abs(mpmath.mpf(float(x)) ** float(y) - float(got))
            assert error / float(np.spacing(got)) < 0.8, (x, y)
    whole = [np.repeat(x, 2).astype(dtype)[::2] for x in np.mgrid[-6:7, 0:5]]
    assert (power(*whole) == whole[0].astype(int) ** whole[1].astype(int)).all()


def test_a_number_as_exponent_takes_numpys_shortcuts():
    x, power = np.repeat(interesting("float32"), 2)[::2], lw.fuse(lambda x, n: x**n)
    for exponent in 2, 0.5, -1, np.array(0.5, "f4"), np.array(-1, "f4"):
        assert_same(as_defined(power.__wrapped__, x, exponent), power(x, exponent), exponent)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.3.0", reason="it had other shortcuts")
@pytest.mark.parametrize("dtype", mostly_slow(["float16", "bfloat16", "float32", "float64"]))
def test_a_half_as_exponent_is_a_square_root_just_where_numpys_is(dtype):
    x = np.array([-0.0, -np.inf, 4], FORMATS[dtype].dtype)
    halves = ["0.5", "B", "B[()]", "np.array(0.5, 'f4')", "np.full(1, B)", "np.full(3, B)"]
    forms = [form.format(half) for half in halves for form in ("A ** {}", "np.power(A, {})")]
    forms = [form.replace("B", "np.array(0.5, A.dtype)") for form in forms]
    assert_each_form([*forms, "A ** B"], x, np.array(0.5, x.dtype))


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float64"))
def test_remainders_are_exact_at_any_ratio(dtype):
    a, b = any_bits((2, 5000), dtype)
    assert_fuses(lambda a, b: (np.fmod(a, b), a % 0.37, a // b), a, b)


def test_integer_division_is_exact_on_both_sides_of_2_to_the_52():
    b = np.repeat([1, 3, -255, 2**26 + 1, 2**51 + 1], 64)
    for top in 2**52 - 70, 2**52 + 70:
        a = top // abs(b) * b + np.tile(np.arange(-32, 32), 5)
        assert_fuses(lambda a, b: (a // b, a % b), a, b)


@pytest.mark.parametrize("dtype", mostly_slow(["int16", "float16", "bfloat16"]))
def test_exact_functions_of_every_16_bit_value(dtype):
    x = np.arange(2**16, dtype="uint16").view(FORMATS[dtype].dtype)
    assert_each_form(
        ["np.radians(A)", "np.rad2deg(A)", "np.sign(A)", "np.fmod(A, A.dtype.type(3))"], x
    )


@pytest.mark.parametrize("name", mostly_slow(ELEMENTARY_OF_ONE, "exp", "erf"))
@pytest.mark.parametrize("dtype", mostly_slow(["int16", "float16", "bfloat16"], "float16"))
def test_elementary_functions_have_numpys_type_and_are_within_one_ulp(name, dtype):
    x, ufunc = np.arange(2**16, dtype="uint16").view(FORMATS[dtype].dtype), oracle(name)
    got = lw.fuse(lambda x: ufunc(x))(x)
    assert got.dtype == as_defined(ufunc, x).dtype
    near = as_defined(lambda x: ufunc(x.astype("float64")), x)
    # SciPy gives float64, and then its own result is no more exact than this one.
    narrow = "float32" if got.dtype == "float64" else got.dtype
    assert steps_apart(lw.cast(got, narrow), lw.cast(near, narrow)).max() <= 1


def test_another_librarys_ufunc_is_not_taken_for_numpys_of_that_name():
    from scipy import special

    with pytest.raises(TypeError, match="another library's expm1"):
        lw.fuse(lambda x: special.expm1(x))(np.ones(3, "float16"))


@pytest.mark.parametrize("target", mostly_slow(CPU_TARGETS, CPU_TARGETS[-1]))
def test_maximum_puts_plus_zero_above_minus_zero_and_keeps_nan(target):
    ascending = np.float32([-np.inf, -1, -0.0, 0.0, 1e-45, np.inf, np.nan])
    extremes, ranks = lw.fuse(lambda a, b: (np.maximum(a, b), np.minimum(a, b))), np.arange(70) % 7
    with lw.use_target(target):
        for rank, number in enumerate(ascending):
            lowest = np.where((ranks == 6) | (rank == 6), 6, np.minimum(ranks, rank))
            expected = ascending[np.maximum(ranks, rank)], ascending[lowest]
            assert_same(expected, extremes(ascending[ranks], np.full(70, number)))
            assert_same(expected, extremes(ascending[ranks], number))
            assert_same(expected, extremes(number, ascending[ranks]))


@pytest.mark.parametrize("dtype", mostly_slow([x for x in TYPES if "int" in x], "int16"))
def test_integer_division_by_one_number(dtype):
    divide = lw.fuse(lambda x, n: (x // n, x % n))
    x = np.concatenate([interesting(dtype), np.arange(-(2**15), 2**15).astype(dtype)])
    x = np.concatenate([x, any_bits(5000, dtype)])
    for number in interesting(dtype):
        assert_same(as_defined(divide.__wrapped__, x, number), divide(x, number), number)


@pytest.mark.parametrize("seed", mostly_slow(range(20), *range(5)))
def test_random_elementwise_programs(seed):
    source, arguments = random_program(seed, ELEMENTWISE, length=7)
    with lw.use_target(CPU_TARGETS[seed % len(CPU_TARGETS)]):
        assert_fuses(define(source), *arguments, context=source)


@pytest.mark.parametrize("seed", mostly_slow(range(100, 108), 100))
def test_random_programs_with_operators(seed, monkeypatch):
    """Most have blocks so small that even these arrays are cut."""
    room = (1024, 4096, 2048, 0, 1024)[seed % 5]
    monkeypatch.setattr(PipelineSchedule, "choose", lambda self: PipelineConfig(room))
    source, arguments = random_program(seed, ELEMENTWISE + OPERATORS * 5, length=5)
    with lw.use_target(CPU_TARGETS[seed % len(CPU_TARGETS)]):
        assert_fuses(define(source), *arguments, context=source)


def fused_unless_aliased(source, arguments):
    """None if the program writes where NumPy's strides decide what else sees that."""
    try:
        return assert_obeys(define(source), *arguments, context=source)
    except TypeError as error:
        if "another form" not in str(error) or not re.search("reshape|ravel", source):
            raise
    return None


@pytest.mark.parametrize("seed", mostly_slow(range(30), 0, 1))
def test_random_programs_of_views_and_writes(seed, monkeypatch):
    room = (2048, 8192, 1024)[seed % 3]
    monkeypatch.setattr(PipelineSchedule, "choose", lambda self: PipelineConfig(room))
    with lw.use_target(CPU_TARGETS[seed % len(CPU_TARGETS)]):
        fused_unless_aliased(*random_array_program(seed, length=6))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 40))
def test_random_programs_on_dask(seed):
    da = pytest.importorskip("dask.array")
    source, arguments = random_array_program(seed, length=5)
    if fused := fused_unless_aliased(source, arguments):
        lazy = results(fused(da.from_array(arguments[0], 29), da.from_array(arguments[1], 40)))
        computed = da.compute(*lazy, scheduler="sync")
        assert_same(results(fused(*arguments)), tuple(map(np.asarray, computed)), source)
