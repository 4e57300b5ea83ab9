"""Faults that the peers are known to have are found. One that a peer has fixed is skipped."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest
from testing.judging import BFLOAT16, HALF, findings, judge

from lanewise import reference
from lanewise.peers import PEERS, Choice
from lanewise.peers.base import Call, Implementation
from lanewise.testing import session
from lanewise.testing.running.sandbox import Hung, Sandbox

pytestmark = pytest.mark.slow


class Known(NamedTuple):
    peers: str
    call: Call
    """Shows whether a peer still has the fault."""
    check: str
    words: str
    """In what the finding says."""
    shows: Callable[[np.ndarray], bool] | None = None
    """Whether a result has the fault. By default, if it is not the reference's."""


def call(operator, *arrays, **options):
    return Call(operator, tuple(np.float32(a) if type(a) is list else a for a in arrays), options)


def square(*cells):
    return np.resize(np.float32(cells), (1, 1, 2, 2))


def draws(rate):
    return call("poisson", np.full(10**5, rate), seed=1)


def too_spread(counts):
    return counts.var() > 1.1 * counts.mean()


def any_result(result):
    return True


NAN, INF = np.nan, np.inf
FOUR = "torch tensorflow jax onnxruntime"
TWICE = "rounds twice, through float32"
HALVES = np.repeat(np.float16([3, 1]), 2048).reshape(1, 1, 64, 64)
ONES = np.ones((1, 1, 3, 3), np.float32)
ONLY_PADDING = call("max_pool", square(1), size=2, stride=1, padding=1, dilation=3)

KNOWN = [
    Known(FOUR, call("cast", np.float64([1 + 2**-11 + 2**-40]), **HALF), "rounding", TWICE),
    Known(FOUR, call("cast", np.int64([16973823]), **BFLOAT16), "rounding", TWICE),
    Known("jax", call("cast", np.float64([2**-133]), **BFLOAT16), "subnormals", "flushes"),
    Known("onnxruntime", call("cast", [480], dtype="float8_e4m3fn"), "range", "saturates some"),
    Known("onnxruntime", call("cast", [61440], dtype="float8_e5m2"), "range", "overflows to NaN"),
    Known("numpy torch tensorflow", call("cast", [3e9], dtype="int32"), "range", "undefined"),
    Known("onnxruntime", call("reduce_max", [1, NAN]), "nan", "drops NaN"),
    Known("jax", call("reduce_max", [1] * 4095 + [NAN]), "nan", "drops NaN"),
    Known("torch", call("reduce_max", [-0.0, 0.0]), "zeros", "as equal"),
    Known("tensorflow", call("prelu", [1.5], [INF]), "infinity", "slope·min(x, 0)"),
    Known("tensorflow", call("max_pool", square(-INF), size=2), "infinity", "lowest"),
    Known("tensorflow", call("max_pool", square(NAN), size=2), "nan", "drops NaN"),
    Known("torch", ONLY_PADDING, "invalid", "no real cell", any_result),
    Known("litert", call("avg_pool", square(NAN, 1, 2, 3), size=2), "nan", "drops NaN"),
    Known("tensorflow", call("avg_pool", HALVES, size="global"), "range", "differs"),
    Known(
        "torch tensorflow onnxruntime", call("avg_pool", square(3e38), size=2), "range", "overflows"
    ),
    Known(
        "torch", call("l2_pool", ONES, size=2, ceil_mode=True, mean=False), "options", "overhang"
    ),
    # From a rate of 10^6 the fit shows it, before the variance does.
    Known("jax", draws(np.float32(1e8)), "distribution", "follow the Poisson", too_spread),
    Known("numpy torch tensorflow", draws(1e16), "distribution", "variance / rate", too_spread),
    Known("torch", call("poisson", [INF], seed=1), "invalid", "rate of inf", any_result),
    Known("tensorflow", call("poisson", [NAN], seed=1), "invalid", "not return", lambda _: False),
]


@pytest.fixture(scope="module")
def sandbox_of():
    """One process for all of a peer's faults, since loading it is most of the cost."""
    with ExitStack() as stack:
        yield cache(lambda peer: stack.enter_context(closing(Sandbox(Choice(peer)))))


class Borrowed:
    def __init__(self, sandbox):
        self._sandbox = sandbox

    def __getattr__(self, name):
        return getattr(self._sandbox, name)

    def close(self):
        pass


def still_has(sandbox, known):
    sandbox.submit(10, Implementation.__call__, known.call)
    try:
        result = sandbox.result()
    except Hung:
        return True
    except Exception:
        return False
    if known.shows:
        return known.shows(result)
    right = getattr(reference, known.call.operator)(*known.call.arrays, **known.call.options)
    return not reference.same_bits(right, result).all()


@pytest.mark.parametrize(
    ("peer", "known"),
    [
        pytest.param(peer, each, id=f"{peer}-{each.call.operator}-{each.check}-{number}")
        for peer in PEERS
        for number, each in enumerate(KNOWN)
        if peer in each.peers.split()
    ],
)
def test_known_fault_is_found(peer, known, sandbox_of, monkeypatch):
    if not all(map(find_spec, PEERS[peer])):
        pytest.skip(f"{peer} is not installed")
    sandbox = sandbox_of(peer)
    monkeypatch.setattr(session, "Sandbox", lambda source: Borrowed(sandbox))
    operator, dtype = known.call.operator, known.call.arrays[0].dtype.name
    fixed = known.call.options if operator == "cast" else {}
    timeout = 5 if known.words == "not return" else None
    report = judge(operator, peer, fixed, dtype=dtype, only=known.check, timeout=timeout)
    said = [f"{each.cause}; {each.message}; {each.actual}" for each in findings(report)]
    is_found = any(known.words in text for text in said)
    if not is_found and not still_has(sandbox, known):
        pytest.skip(f"this {peer} does not have the fault")
    assert is_found, said


def test_the_variance_at_a_huge_rate_is_found():
    if np.random.default_rng(0).poisson(1e16, 10**5).var() < 1.1e16:
        pytest.skip("this NumPy does not have the fault")
    (finding,) = findings(judge("poisson", "numpy", dtype="float64"))
    assert finding.inputs[0].runs[0].value == "1e+16"
    assert finding.actual.startswith("variance / rate = 1.4")
