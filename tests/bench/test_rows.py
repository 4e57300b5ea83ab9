"""Which rows there are, and that their outputs are really verified."""

from dataclasses import replace

import numpy as np
import pytest

from lanewise import reference
from lanewise.bench import catalogue
from lanewise.bench.catalogue import benchmark_of
from lanewise.bench.workload import Workload
from lanewise.testing.definition.benchmark import Row
from lanewise.testing.families import DEFINITIONS
from lanewise.testing.families.sampling import MeanRange


def select(operators, **how):
    return catalogue.select([benchmark_of(name) for name in operators], **how)


def workload(row):
    return Workload(benchmark_of(row.operator), row)


def names(*operators, **how):
    return [row.name for row in select(operators or DEFINITIONS, **how)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_short_run_has_every_operator(device):
    short = select(DEFINITIONS, device=device)
    assert {row.operator for row in short} == set(DEFINITIONS)
    assert {row.name for row in short} < set(names(device=device, full=True))


def test_every_operator_has_a_row_that_fits_a_cache():
    cached = {row.operator for row in select(DEFINITIONS, full=True) if np.prod(row.shape) == 2**16}
    assert cached == set(DEFINITIONS)


def test_fixed_arguments_replace_each_rows_own():
    assert names("cast", dtype="float32", fixed={"dtype": "float8_e5m2", "saturate": True}) == [
        "cast/float32/65536/dtype=float8_e5m2,saturate"
    ]
    assert names("max_pool", shape=(1, 9, 9, 4), fixed={"size": (2, 3), "channels_last": True}) == [
        "max_pool/float32/1x9x9x4/size=(2,3),channels_last"
    ]
    assert {name.partition("/")[0] for name in names(fixed={"zero_point": 1})} == {
        "avg_pool",
        "l2_pool",
    }


def test_a_filter_looks_through_every_row():
    assert names(pattern="max.*axis=1") == ["reduce_max/float32/4096x4096/axis=1"]


def right_answer(work):
    call = work.call(with_out=False)
    return np.array(getattr(reference, call.operator)(*call.arrays, **call.options))


ROWS = [
    Row("cast", "float32", (140_000,), {"dtype": "bfloat16"}),
    Row("cast", "bool", (64,), {"dtype": "float32"}),
    Row("reduce_max", "uint8", (64,)),
    Row("reduce_min", "float32", (9, 7), {"axis": 0}),
    Row("prelu", "float32", (50, 50, 70), memory="strided"),
    Row("prelu", "float16", (9, 7), {"axis": 0}),
    Row("max_pool", "int8", (4, 25, 30, 30), {"size": 2}),
    Row("avg_pool", "float32", (4, 25, 30, 30), {"size": 3}),
    Row("l2_pool", "float16", (1, 7, 7, 8), {"size": "global", "channels_last": True}),
    Row("poisson", "float32", (8,), {"samples": 4}, MeanRange(8, 16)),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_one_wrong_value_at_the_very_end_is_found(row):
    work = workload(row)
    result = right_answer(work)
    assert work.fault(result, is_lanewise=True) is None
    assert work.fault(result, is_lanewise=False) is None
    assert "gives" in work.fault(result[None], is_lanewise=False)
    result.flat[-1] += 1
    assert work.fault(result, is_lanewise=True) == f"1 of {result.size:,} values differ"
    assert (work.fault(result, is_lanewise=False) is None) == (row.operator == "poisson")


def test_a_reduction_that_stops_short_is_found():
    work = workload(Row("reduce_max", "uint8", (5000,)))
    assert work.fault(np.asarray(work.call(with_out=False).arrays[0][:-1].max()), False)


def test_only_others_may_add_in_the_results_precision():
    work = workload(Row("avg_pool", "float16", (1, 64, 7, 7), {"size": "global"}))
    (x,) = work.call(with_out=False).arrays
    sloppy = x.reshape(1, 64, 1, 49).cumsum(axis=-1)[..., -1:] / np.float16(49)
    assert work.fault(sloppy, is_lanewise=False) is None
    assert "values differ" in work.fault(sloppy, is_lanewise=True)


def test_another_sampler_is_judged_by_mean_and_variance():
    row = Row("poisson", "float64", (20_000,), values=MeanRange(30, 60))
    work, random = workload(row), np.random.default_rng(5)
    (rate,) = work.call(with_out=False).arrays
    assert work.fault(random.poisson(rate), False) is None
    assert "mean" in work.fault(random.poisson(rate * 1.02), False)
    assert "variance" in work.fault(np.rint(rate).astype(np.int64), False)
    few = workload(replace(row, shape=(2,), values=MeanRange(1, 2)))
    (rate,) = few.call(with_out=False).arrays
    assert not any(few.fault(random.poisson(rate), False) for _ in range(2000))
