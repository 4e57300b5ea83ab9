"""How the rows of `quantize` and `dequantize` are verified, and what their floor is."""

import numpy as np
import pytest

from lanewise import reference
from lanewise.bench.catalogue import benchmark_of
from lanewise.bench.workload import Workload
from lanewise.peers.arguments import DequantizeArguments, parts_of
from lanewise.schemes import Scheme
from lanewise.testing.definition.benchmark import Row

SHAPE = (150, 256)


def workload(operator, scheme):
    work = Workload(benchmark_of(operator), Row(operator, "bfloat16", SHAPE, {"scheme": scheme}))
    return work, work.call(with_out=False)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8_block"])
def test_one_wrong_code_at_the_very_end_is_found(scheme):
    work, call = workload("quantize", scheme)
    parts = parts_of(reference.quantize(*call.arrays, scheme))
    assert work.fault(parts, is_lanewise=True) is None
    parts[0].view(np.uint8)[-1, -1] ^= 1
    assert work.fault(parts, is_lanewise=True).startswith("1 of")


def test_others_may_use_another_rule_but_not_lose_values():
    work, call = workload("quantize", "mxfp8")
    floor = Scheme("e4m3fn", (32,), scale_dtype="e8m0", rule="floor")
    codes, scales = parts_of(reference.quantize(*call.arrays, floor))
    assert work.fault((codes, scales), is_lanewise=False) is None
    assert "differ" in work.fault((codes, scales), is_lanewise=True)
    codes[-1, -32:] = 0
    assert "differ" in work.fault((codes, scales), is_lanewise=False)


def test_others_may_store_the_reciprocal_of_the_global_scale():
    work, call = workload("quantize", "nvfp4")
    codes, scales, factor = parts_of(reference.quantize(*call.arrays, "nvfp4"))
    assert work.fault((codes, scales, np.asarray(1 / factor)), is_lanewise=False) is None
    assert "differ" in work.fault((codes, scales, np.asarray(2 * factor)), is_lanewise=False)


def test_others_may_decode_within_two_last_places():
    work, call = workload("dequantize", "int4")
    y = reference.dequantize(DequantizeArguments(call).q, "bfloat16")
    assert work.fault(y, is_lanewise=True) is None
    y.view(np.uint16)[-1, -1] += 2
    assert work.fault(y, is_lanewise=True) == f"1 of {y.size:,} values differ"
    assert work.fault(y, is_lanewise=False) is None
    y.view(np.uint16)[-1, -1] += 1
    assert work.fault(y, is_lanewise=False) is not None


@pytest.mark.parametrize("operator", ["quantize", "dequantize"])
def test_the_floor_is_a_copy_of_the_wide_array(operator):
    floor = benchmark_of(operator).floor(Row(operator, "bfloat16", SHAPE, {"scheme": "mxfp4"}))
    assert (floor.operator, floor.arrays[0].nbytes) == ("cast", 2 * np.prod(SHAPE))
