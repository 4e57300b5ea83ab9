"""What docs/architecture.md promises: its example operator is all that any feature needs."""

import ast
import ctypes
import operator
import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from ops.judge import DEFAULT_TARGET
from platforms import needs

import lanewise as lw
from lanewise.cli import main
from lanewise.cli.options import parse_operator
from lanewise.export import export
from lanewise.kernels.descriptions import Scan
from lanewise.ops.registry import OPERATORS, declare

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
X = np.linspace(-5, 5, 1001, dtype="float32")
EXPECTED = np.where(X < 0, 0, X)


@pytest.fixture
def relu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    Path("relu.py").write_text(example, encoding="utf-8")
    OPERATORS.pop("relu", None)
    yield OPERATORS[parse_operator("relu.py:relu")].function
    del OPERATORS["relu"]


def run(line):
    with pytest.raises(SystemExit) as exit:
        main(line.split())
    assert exit.value.code == 0


@needs.CC
def test_it_exports(relu):
    run(f"export relu.py:relu --target {DEFAULT_TARGET[0]} -o .")
    assert (
        "int lanewise_relu(const float *x, float *y, int64_t n);" in Path("lanewise.h").read_text()
    )
    subprocess.run(["cc", "-shared", "lanewise.o", "-o", "relu.so"], check=True)
    y = np.empty_like(X)
    assert ctypes.CDLL("./relu.so").lanewise_relu(X.ctypes, y.ctypes, ctypes.c_int64(X.size)) == 0
    assert (y == EXPECTED).all()


@needs.CC
def test_any_description_exports_for_one_shape(tmp_path):
    @declare("x", is_listed=False)
    def running_sum(x, *, out=None):
        return Scan(operator.add, axis=0)

    with pytest.raises(ValueError, match="running_sum needs --shape"):
        export([running_sum.declaration], "scalar")
    exported = export([running_sum.declaration], "scalar", shape=X.shape)
    (tmp_path / "sum.o").write_bytes(exported.object)
    subprocess.run(["cc", "-shared", "sum.o", "-o", "sum.so"], check=True, cwd=tmp_path)
    y = np.empty_like(X)
    assert ctypes.CDLL(tmp_path / "sum.so").lanewise_running_sum(X.ctypes, y.ctypes) == 0
    assert (y == np.cumsum(X)).all()


def test_it_is_timed(relu, capsys):
    run("bench relu.py:relu --shape 1000 --min-time 0 --repetitions 2 --vs numpy")
    assert "relu/float32/1000" in capsys.readouterr().out


@pytest.mark.slow
def test_it_is_lazy_on_dask_arrays(relu):
    da = pytest.importorskip("dask.array")
    y = relu(da.from_array(X, chunks=300))
    assert y.chunks == ((300, 300, 300, 101),)
    assert (y.compute() == EXPECTED).all()


def test_no_two_classes_have_one_name():
    trees = [ast.parse(path.read_bytes()) for path in Path(lw.__file__).parent.rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    names = Counter(each.name.lstrip("_") for each in classes)
    assert [name for name, count in names.items() if count > 1] == []
