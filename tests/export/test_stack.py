"""A header's figure for the stack is what the function really takes."""

import re
import subprocess
from pathlib import Path

import pytest
from export.linked import tool
from ops.judge import DEFAULT_TARGET

from lanewise.export import export
from lanewise.targets.embedded import EMBEDDED_TARGETS

CALLS = {
    "reduce_sum": "lanewise_reduce_sum(x, (void *)y, COUNT)",
    "poisson": "lanewise_poisson(x, (void *)y, COUNT, 1, 0, 0)",
}


def stated(header, name):
    return int(re.search(rf"^#define lanewise_{name}_STACK_BYTES (\d+)$", header, re.M)[1])


@pytest.mark.parametrize("name", ["reduce_sum", pytest.param("poisson", marks=pytest.mark.slow)])
def test_a_call_takes_no_more_stack_than_its_header_says_and_not_much_less(name, tmp_path):
    exported = export([name], DEFAULT_TARGET[0])
    (tmp_path / "lanewise.o").write_bytes(exported.object)
    (tmp_path / "lanewise.h").write_text(exported.header)
    sources = Path(__file__).with_name("stack_used.c"), "lanewise.o"
    subprocess.run([tool("cc"), "-I.", f"-DCALL={CALLS[name]}", *sources], cwd=tmp_path, check=True)
    status, used = map(int, subprocess.check_output(tmp_path / "a.out").split())
    assert status == 0
    assert used <= stated(exported.header, name) <= used + 1024


@pytest.mark.slow
@pytest.mark.parametrize("target", [*EMBEDDED_TARGETS, "neon"])
def test_every_back_end_reports_its_frames(target):
    """An exact float32 sum keeps several hundred bytes of digits on the stack."""
    header = export(["reduce_sum", "reduce_max"], target).header
    assert stated(header, "reduce_max") + 100 < stated(header, "reduce_sum") < 4096
