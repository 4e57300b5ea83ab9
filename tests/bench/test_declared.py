"""An operator that is only declared gets a benchmark."""

from pathlib import Path

import pytest

from lanewise.bench.catalogue import DeclaredBenchmark, select
from lanewise.bench.workload import Workload
from lanewise.ops.registry import OPERATORS
from lanewise.peers import Choice

BRIEF = "--min-time 0 --repetitions 2 --vs numpy"
SOURCE = """
import lanewise as lw
from lanewise.ops.registry import declare, operator_of

@declare("x")
def narrow(x, *, saturate: bool = False, out=None):
    return operator_of(lw.cast).describe([x], dtype="float8_e4m3fn", saturate=saturate)

@declare("x")
def cast(x, *, out=None): ...

def wrong(x):
    return lw.cast(-x, "float8_e4m3fn")
"""


@pytest.fixture
def bench(command):
    Path("mine.py").write_text(SOURCE)
    yield lambda line: command("bench", *BRIEF.split(), *line.split())
    OPERATORS.pop("narrow", None)


def test_it_is_timed_as_asked_and_the_report_says_that_it_has_no_reference(bench):
    finished = bench("mine.py:narrow --dtype float16 --shape 5x7 --fix saturate=True")
    assert finished.status == 0
    assert "narrow/float16/5x7/saturate" in finished.out
    assert "narrow has no reference" in finished.out
    assert bench("narrow --list").out.split() == ["narrow/float32/64", "narrow/float32/65536"]


def test_an_output_that_differs_from_the_scalar_targets_is_wrong(bench):
    finished = bench("mine.py:narrow --shape 35 --impl mine.py:wrong")
    assert (finished.status, "35 of 35 values differ" in finished.out) == (1, True)


@pytest.mark.parametrize(
    ("name", "message"), [("wrong", "not a declared operator"), ("cast", "rename yours")]
)
def test_what_cannot_be_timed_is_refused(bench, name, message):
    finished = bench(f"mine.py:{name}")
    assert (finished.status, message in finished.err) == (2, True)


@pytest.mark.parametrize(
    ("operator", "last_row"),
    [
        ("reduce_min", "reduce_min/float32/4096x4096/axis=1"),
        ("avg_pool", "avg_pool/float32/1x64x112x112/size=2"),
        ("poisson", "poisson/float32/33554432/positive"),
    ],
)
def test_each_kind_of_description_has_rows_that_run(operator, last_row):
    benchmark = DeclaredBenchmark(OPERATORS[operator], {})
    assert select([benchmark], full=True)[-1].name == last_row
    work = Workload(benchmark, select([benchmark], shape=(1, 2, 9, 9))[0])
    assert work.fault(Choice().load()(work.call(with_out=False)), is_lanewise=True) is None
