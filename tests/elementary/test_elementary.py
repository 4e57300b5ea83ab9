"""The elementary functions, against higher precision and across targets."""

from functools import partial

import mpmath as mp
import numpy as np
import pytest
from elementary.fitting import tables
from elementary.sweep import BINARY, UNARY, apply, oracle, worst_error
from ops.judge import CPU_TARGETS, DEFAULT_TARGET, assert_same, mostly_slow

import lanewise as lw
from lanewise.formats import format_of
from lanewise.kernels import coefficients
from lanewise.kernels.descriptions import Map
from lanewise.kernels.elementary.power import slow_power
from lanewise.reference import fusion as rules
from lanewise.runtime.arrays import evaluate

EACH_TYPE = pytest.mark.parametrize("dtype", ["float32", "float64"])
# mpmath's own cube root is complex below 0, and its erfc gives up on huge arguments.
DEFINITIONS = {
    "exp2": lambda x: mp.power(2, x),
    "log2": lambda x: mp.log(x, 2),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "erfc": lambda x: mp.erfc(min(max(x, -30), 30)),
    "expit": mp.sigmoid,
    "logit": lambda p: mp.log(p / (1 - p)) if p != 1 else mp.inf,
    "ndtr": lambda x: mp.ncdf(min(max(x, -40), 40)),
    "xlogy": lambda x, y: x * mp.log(y),
    "gammaln": lambda x: mp.inf if x < 0 and x == int(x) else mp.loggamma(x).real,
    "logaddexp": lambda a, b: max(a, b) + mp.log1p(mp.exp(-abs(a - b))),
}
# Of all float64, and of all up to 2^24, these are the nearest to a multiple of π/2.
HARD_ANGLES = [6381956970095103 * 2.0**797, 6411027962775774 * 2.0**-47]


def limits(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
    return np.r_[sizes, -sizes]


def hard_arguments(dtype):
    """Where a function changes its method, overflows, underflows or vanishes, and next to there."""
    info = np.finfo(dtype)
    ends = [float(info.max), float(info.tiny), float(info.smallest_subnormal)]
    places = [*ends, *np.log(ends), *np.log2(ends), np.log(ends[0]) + np.log(2), *HARD_ANGLES]
    places += [0.5, 0.6, 0.75, 1, 2, 0.5**0.5, 2**0.5, 2**24, 1e22, 10, 26.6, 27.2]
    places += [2.0 ** (sign * (info.nmant // 2 + n)) for sign in (-1, 1) for n in (2, 3)]
    places += [n * np.pi / 4 for n in (1, 2, 3, 4, 8, 710, 2**22 + 2)]
    places += [n * np.log(2) for n in (0.4, 0.5, 0.6, 1.5, 1.6, info.nmant + 1, info.nmant + 2)]
    x = np.array(places).astype(dtype)
    x = np.r_[x, np.nextafter(x, x * 2), np.nextafter(x, x / 2)]
    return np.r_[x, -x]


@np.errstate(all="ignore")
def arguments(name, dtype, count):
    """The hard ones, any bits at all, and the ranges where the errors are greatest."""
    random, info = np.random.default_rng(3), np.finfo(dtype)
    least = np.log(float(info.smallest_subnormal))
    ranges = [(-1, 1), (-4, 4), (0.5, 1.5), (-30, 30), (least - 1, least + 40), (least, -least)]
    drawn = [random.uniform(*bounds, count) for bounds in ranges]
    tiny = random.normal(size=count) * info.eps ** random.random(count)
    drawn = np.concatenate([*drawn, tiny, 1 + tiny, 1 / tiny]).astype(dtype)
    any_bits = np.frombuffer(random.bytes(count * info.bits // 8), dtype)
    x = np.r_[hard_arguments(dtype), any_bits, drawn]
    if name in UNARY:
        return [x]
    similar = x * random.uniform(-3, 3, x.size).astype(dtype)
    return [x, np.where(random.random(x.size) < 0.5, random.permutation(x), similar)]


def error_in_ulps(name, point, result, info):
    definition = DEFINITIONS.get(name) or getattr(mp, name.replace("arc", "a"))
    exact = definition(*map(mp.mpf, point))
    if isinstance(exact, mp.mpc):
        return 0 if result != result else np.inf
    # Infinity counts as the value that follows the greatest float.
    beyond = mp.ldexp(1, info.maxexp)
    exact, result = (min(max(each, -beyond), beyond) for each in (exact, result))
    size = max(abs(exact), float(info.tiny))
    if name == "logaddexp":
        size = max(size, exact - max(point))
    elif name == "gammaln" and info.bits == 64:
        size = 2 * size if point[0] > 0 else 4 * max(size, abs(definition(-point[0])), 1)
    return mp.ldexp(abs(result - exact), info.nmant + 1 - mp.frexp(size)[1])


@pytest.mark.parametrize(
    ("name", "dtype", "count"),
    [
        *(pytest.param(name, "float64", 30, marks=()) for name in ("sin", "erfc", "arctan2")),
        *(pytest.param(name, "float64", 300, marks=pytest.mark.slow) for name in UNARY + BINARY),
        *(pytest.param(name, "float32", 300, marks=pytest.mark.slow) for name in BINARY),
    ],
)
@mp.workprec(240)
def test_within_one_ulp_of_mpmath(name, dtype, count):
    arrays, info = arguments(name, dtype, count), np.finfo(dtype)
    is_ordinary = np.all([np.isfinite(x) & (x != 0) for x in arrays], axis=0)
    arrays = [x[is_ordinary] for x in arrays]
    for *point, result in np.transpose([*arrays, apply(name, *arrays)]).tolist():
        assert error_in_ulps(name, point, result, info) < 1, (point, result)


@pytest.mark.parametrize("name", mostly_slow(UNARY, "exp", "tan", "log10", "arcsinh"))
def test_a_stride_through_float32(name):
    error, argument = worst_error(name, stride=4099)
    assert error < 1, argument


@EACH_TYPE
@pytest.mark.parametrize("name", mostly_slow(UNARY + BINARY, "arctan2"))
def test_zeros_infinities_and_nans_are_those_of_c(name, dtype):
    x = limits(dtype)
    if name == "gammaln":  # SciPy's own overflows for a subnormal number.
        x = x[abs(x) != np.finfo(dtype).smallest_subnormal]
    arrays = [x] if name in UNARY else [each.ravel() for each in np.meshgrid(x, x)]
    arrays = [np.tile(each, 8) for each in arrays]
    with np.errstate(all="ignore"):
        expected = oracle(name)(*(each.astype("float64") for each in arrays)).astype(dtype)
    is_limit = np.any([~np.isfinite(each) for each in (*arrays, expected)], axis=0)
    if name != "logaddexp":
        is_limit |= np.any([each == 0 for each in arrays], axis=0)
    assert_same(expected[is_limit], apply(name, *arrays)[is_limit], name, arrays[0][is_limit])


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float32"))
def test_a_result_that_the_type_can_hold_is_exact(dtype):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(1.0, twos).astype(dtype)
    assert (apply("exp2", twos.astype(dtype)) == powers).all()
    assert (apply("log2", powers) == twos).all()
    tens = range(11 if dtype == "float32" else 23)
    assert apply("log10", np.array([float(10**n) for n in tens], dtype)).tolist() == list(tens)
    n = np.arange(1, 256, dtype=dtype)
    assert (apply("cbrt", -n * n * n) == -n).all()
    assert (apply("cbrt", powers[twos % 3 == 0]) == np.ldexp(1.0, twos[twos % 3 == 0] // 3)).all()
    assert (apply("hypot", n * n - 1, 2 * n) == n * n + 1).all()


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float64"))
@mp.workprec(240)
def test_small_whole_powers_are_within_one_ulp(dtype):
    (x,), power = arguments("exp", dtype, 10), lw.fuse(lambda x, n: x**n)
    x, info = x[np.isfinite(x) & (x != 0)], np.finfo(dtype)
    for n in -8, -3, 1, 3, 8, 9:
        for base, result in np.transpose([x, power(x, n)]).tolist():
            assert error_in_ulps("power", (base, n), result, info) < 1, (base, n)
        ends = limits(dtype)
        assert_same(apply("power", ends, np.full_like(ends, n)), power(ends, n), n, ends)


@EACH_TYPE
@np.errstate(all="ignore")
def test_the_estimate_of_a_power_never_changes_it(dtype):
    """Each kind of argument has a run of its own, since one lane in doubt redoes its neighbours."""
    random, info, count = np.random.default_rng(4), np.finfo(dtype), 400_000
    uniform, reach = partial(random.uniform, size=count), float(np.log(info.max))
    bases = [uniform(1, 8), uniform(0.9, 1.1), np.exp(uniform(-reach, reach) / 2)]
    bases += [np.exp(uniform(-1.1 * reach, reach))]
    # Sorted, the powers that overflow or underflow lie together.
    pairs = [(x, np.sort(uniform(-z, z)) / np.log(x)) for x in bases for z in (3, 1.2 * reach)]
    # Cubes of integers include exact ties.
    pairs += [(np.arange(1, count + 1), np.full(count, 3))]
    x, y = np.concatenate(pairs, axis=1).astype(dtype)
    x, y = (each[np.isfinite(x + y) & (x > 0)] for each in (x, y))
    slowly = evaluate(Map(slow_power, (format_of(x.dtype),)), [x, y])
    assert_same(slowly, apply("power", x, y), "power", x)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_no_result_depends_on_its_neighbours_and_check_accepts_each(name):
    for dtype in "float32", "float64":
        arrays = arguments(name, dtype, 500)
        y, order = apply(name, *arrays), np.random.default_rng(0).permutation(arrays[0].size)
        assert_same(y[order], apply(name, *(x[order] for x in arrays)), name, arrays[0][order])
        with np.errstate(all="ignore"):
            assert_same(rules.elementary(oracle(name), arrays, y), y, name, arrays[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_the_same_bits_on_every_processor(name):
    others = [target for target in CPU_TARGETS if target not in DEFAULT_TARGET]
    for turn, dtype in enumerate(["float32", "float64"], len(name)):
        arrays = arguments(name, dtype, 2000)
        expected = apply(name, *arrays)
        with lw.use_target(others[turn % len(others)]):
            assert_same(expected, apply(name, *arrays), name, arrays[0])


@pytest.mark.slow
@EACH_TYPE
@pytest.mark.parametrize("target", ["sycl", "cuda"])
def test_the_same_bits_on_a_device(target, dtype):
    if target not in lw.targets():
        pytest.skip(f"{target} is not usable here")
    x, y = arguments("hypot", dtype, 2000)

    @lw.fuse
    def every(x, y):
        return *(oracle(name)(x) for name in UNARY), *(oracle(name)(x, y) for name in BINARY), x % y

    expected = every(x, y)
    with lw.use_target(target):
        assert_same(expected, every(x, y), target, x)


@pytest.mark.slow
def test_the_coefficients_are_the_fitted_ones():
    for name, table in tables().items():
        assert getattr(coefficients, name) == table, name
