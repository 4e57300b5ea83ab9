"""Exported quantizers against the reference, with their arrays against guard pages."""

import numpy as np
import pytest
from export.linked import linked
from export.test_results import EMULATED, poisoned
from ops.judge import DEFAULT_TARGET, assert_same
from ops.quantizing import arrays_of, mapped, tame, weights

from lanewise import Scheme, reference
from lanewise.export import export

NULL = 0
SHAPES = [(3, 1101), (130, 256), (1, 1), (2, 33), (0, 5), (4, 0)]
OTHERS = ["mxfp8", "fp8_block", "int4", Scheme("uint8", None, symmetric=False)]


@pytest.mark.parametrize(
    ("scheme", "target"),
    [
        ("nvfp4", DEFAULT_TARGET[0]),
        *(pytest.param(s, DEFAULT_TARGET[0], marks=pytest.mark.slow) for s in OTHERS),
        *(pytest.param(s, EMULATED[0], marks=pytest.mark.slow) for s in ["nvfp4", *OTHERS[:3]]),
    ],
    ids=str,
)
def test_measured_and_given_scales_both_ways(scheme, target, tmp_path):
    recipes = [(name, "bfloat16", {"scheme": scheme}) for name in ("quantize", "dequantize")]
    with linked(tmp_path, target, recipes) as call:
        for shape in SHAPES:
            x = (weights if shape[0] == 3 else tame)(shape, "bfloat16").copy()
            expected = reference.quantize(x, scheme)
            q = mapped(lambda part: poisoned(np.asarray(part)), expected)
            assert call("k0_quantize", x, *arrays_of(q), *shape) == 0
            assert_same(arrays_of(expected), arrays_of(q), f"measured {shape}")

            codes, *parts = arrays_of(q)
            parts += [NULL] * (q.scheme.is_integer and q.zero_points is None)
            y = poisoned(x)
            assert call("k1_dequantize", codes, *parts, y, *shape) == 0
            assert_same(reference.dequantize(q, "bfloat16"), y, f"decoded {shape}")

            other = weights(shape, "bfloat16", seed=1).copy()
            given = {name: getattr(q, name) for name in ("scales", "zero_points", "global_scale")}
            assert call("k0_quantize_given", other, *parts, codes, *shape) == 0
            assert_same(reference.quantize(other, scheme, **given).codes, codes, f"given {shape}")
        assert call("k0_quantize", x, *arrays_of(q), -1, 4) == 1


@pytest.mark.slow
def test_a_zero_point_that_is_no_code_is_refused(tmp_path):
    recipes = [("dequantize", "float32", {"scheme": "int4_asym"})]
    codes, scales, y = np.zeros((2, 1), "uint8"), np.ones(2, "float32"), np.ones((2, 2), "float32")
    with linked(tmp_path, DEFAULT_TARGET[0], recipes) as call:
        assert call("k0_dequantize", codes, scales, np.int8([-8, 100]), y, 2, 2) == 1
        assert (y == 1).all()
        assert call("k0_dequantize", codes, scales, np.int8([-8, 7]), y, 2, 2) == 0
        assert y.tolist() == [[8, 8], [-7, -7]]


def test_a_scheme_is_needed():
    with pytest.raises(ValueError, match="quantize needs --fix scheme=NAME"):
        export(["quantize"], "scalar")
