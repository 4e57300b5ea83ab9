"""C symbols, by each known signature."""

import subprocess
from pathlib import Path

import pytest
from ops.judge import mostly_slow
from platforms import needs
from testing.judging import BFLOAT16, HALF, WINDOW, assert_caught, assert_passed, judge

from lanewise.cli import main

pytestmark = needs.CC

RMAX = ("reduce_max", "xnnpack-2019-rmax-f32", {}, {})
BYTEMAX = ("reduce_max", "xnnpack-2019-rmax-u8", {}, {})
FOLD = ("reduce_max", "xnnpack-rmax", {}, {})
PRELU = ("prelu", "xnnpack-2019-prelu-scalar", {}, {})
NATIVE = ("prelu", "xnnpack-2019-prelu-native", {}, {})
CAST = ("cast", "lanewise", BFLOAT16, {})
MEAN = ("avg_pool", "lanewise", {"size": (2, 2)}, {"dtype": "int8"})
INDICES = ("max_pool", "lanewise", {"size": (2, 2), "return_indices": True}, {"dtype": "int8"})
POISSON = ("poisson", "lanewise", {}, {"waived": ("rates-above=11",)})

RIGHT = {
    "rmax_right": RMAX,
    "bytemax_right": BYTEMAX,
    "fold_right": FOLD,
    "prelu_right": PRELU,
    "prelu_native": NATIVE,
    "right_cast": CAST,
    "right_avg_pool": MEAN,
    "right_max_pool": INDICES,
    "right_poisson": POISSON,
}
BROKEN = {
    "rmax_from_zero": (RMAX, "value", "starts from 0"),
    "rmax_no_tail": (RMAX, "value", "last whole tile of 16"),
    "rmax_overread": (RMAX, "out of bounds", "past the end of x"),
    "rmax_underread": (RMAX, "out of bounds", "before the start of x"),
    "bytemax_signed": (BYTEMAX, "value", "as signed"),
    "fold_far_overread": (FOLD, "out of bounds", "past the end of x"),
    "fold_forgotten": (FOLD, "value", "ignores `initial`"),
    "prelu_first_row": (PRELU, "unwritten", "never written"),
    "prelu_one_stride": (PRELU, "stray write", "outside out"),
    "prelu_overwrite": (PRELU, "out of bounds", "past the end of out"),
    "prelu_swapped_clamp": (PRELU, "value", "for every output"),
    "truncating_cast": (CAST, "value", "truncates"),
    "wrapping_avg_pool": (MEAN, "value", "own narrow type"),
    "last_max_pool": (INDICES, "value", "index of the last maximum"),
    "coarse_poisson": (POISSON, "value", "do not follow the Poisson distribution"),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "kernels.so"
    source = Path(__file__).with_name("kernels.c")
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
    return path


def judged(library, symbol, setting):
    operator, abi, fixed, request = setting
    return judge(operator, f"{library}:{symbol}", fixed, abi=abi, **request)


@pytest.mark.parametrize("symbol", mostly_slow(RIGHT, *list(RIGHT)[::3]))
def test_right_kernel_passes(library, symbol):
    assert_passed(judged(library, symbol, RIGHT[symbol]))


@pytest.mark.parametrize("symbol", mostly_slow(BROKEN, *list(BROKEN)[::3]))
def test_broken_kernel_is_caught(library, symbol):
    setting, kind, words = BROKEN[symbol]
    assert_caught(judged(library, symbol, setting), kind, words)


def test_a_missing_symbol_or_abi_is_refused(library):
    with pytest.raises(ValueError, match="undefined symbol: absent"):
        judged(library, "absent", RMAX)
    with pytest.raises(ValueError, match="needs --abi, one of lanewise, "):
        judge("reduce_max", f"{library}:rmax_right")


def test_bench_times_a_symbol(library, capsys):
    arguments = f"--impl {library}:rmax_right --abi {RMAX[1]} --shape 4096 --vs numpy"
    with pytest.raises(SystemExit) as stop:
        main(["bench", *arguments.split(), "--repetitions", "1"])
    assert stop.value.code == 0
    assert "reduce_max/float32/4096" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "fixed"),
    [
        ("cast", HALF),
        ("reduce_min", {}),
        ("prelu", {}),
        ("max_pool", WINDOW | {"return_indices": True}),
        ("avg_pool", WINDOW | {"channels_last": True, "padding": 1}),
        ("poisson", {}),
    ],
)
def test_exported_kernels_pass(operator, fixed, tmp_path):
    from lanewise.export import export

    (tmp_path / "k.o").write_bytes(export([operator], "scalar", "float32", fixed).object)
    subprocess.run(["cc", "-shared", "k.o", "-o", "k.so"], check=True, cwd=tmp_path)
    symbol = f"{tmp_path}/k.so:lanewise_{operator}"
    assert_passed(judge(operator, symbol, fixed, abi="lanewise"))
