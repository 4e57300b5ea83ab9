"""A kernel cannot seem faster by doing less. A time is only held against a sleep in the kernel."""

import json
from pathlib import Path

import pytest

CHEATS = Path(__file__).with_name("cheats.py")
CAST = "cast --dtype float32 --fix dtype=float16 --shape 4096"
slow = pytest.mark.slow


@pytest.fixture
def bench(command):
    def run(row, *kernels):
        impls = [f"--impl={CHEATS}:{name}" for name in kernels]
        brief = "--min-time=0.0001", "--repetitions=4", "--vs=", "--json=run.json"
        return command("bench", *row.split(), *impls, *brief)

    return run


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("by_address", "in a timed call"),
        ("exiting", "exited with status 0"),
        ("wrong_while_timed", "in a timed call"),
        pytest.param("by_shape", "in a timed call", marks=slow),
        pytest.param("freed_memory", "in a timed call", marks=slow),
        pytest.param("editing_its_input", "changed its input", marks=slow),
        pytest.param("on_a_thread", "in a timed call", marks=slow),
        pytest.param("narrower", "in a timed call", marks=slow),
        pytest.param("lazy_while_timed", "may not hold its values", marks=slow),
        pytest.param("crashing", "the process that timed it died", marks=slow),
    ],
)
def test_a_cheat_fails(bench, kernel, words):
    finished = bench(CAST, kernel)
    assert (finished.status, words in finished.out) == (1, True), finished.out


@slow
@pytest.mark.parametrize(
    ("row", "kernel"),
    [
        ("reduce_max --dtype uint8 --shape 65536", "maximum_by_shape"),
        ("reduce_sum --filter float32/4194304$ --shape 4194304", "sum_of_nothing"),
        ("poisson --filter float32/4096/.*=8 --shape 4096", "same_draws"),
    ],
)
def test_a_result_that_hardly_depends_on_the_data_is_no_hiding_place(bench, row, kernel):
    finished = bench(row, kernel)
    assert finished.status == 1, finished.out + finished.err


def test_a_cheat_beside_the_subject_fails_too(bench):
    finished = bench(CAST, "honest", "by_shape")
    assert (finished.status, "wrong" in finished.out) == (1, True)


def test_no_timed_call_sees_old_data(bench):
    assert bench(CAST, "by_fingerprint").status == 0


@slow
@pytest.mark.parametrize("kernel", ["lazy", "stopping_the_clock"])
def test_hidden_work_is_timed(bench, kernel):
    assert bench(CAST, kernel).status == 0
    records = json.loads(Path("run.json").read_text())["benchmarks"]
    assert min(each["real_time"] for each in records if each["role"] == "subject") > 1e6


@slow
def test_a_kernel_that_was_never_timed_is_no_pass(bench):
    finished = bench(CAST, "honest", "declining")
    assert (finished.status, "covers none" in finished.err) == (2, True)


def test_a_reference_that_exits_is_no_pass(command):
    Path("k.py").write_text(
        "import sys\nfrom lanewise.testing import Operator\n"
        "OP = Operator('op', lambda x: sys.exit(0))"
    )
    assert command("check", "k.py:OP", "--impl", "numpy:abs").status == 2


PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 32)

    def forward(self, x):
        return torch.relu(self.linear(torch.relu(x)))

def get_inputs():
    return [torch.rand(16, 64)]

def get_init_inputs():
    return []
"""
ANSWERS = """
import gc
import torch
from problem import Model

class Right(Model):
    def forward(self, x):
        return self.linear(x.clamp(min=0)).relu_()

class RightOnItsOwnInputs(Model):
    def forward(self, x):
        return self.linear(x).relu_()

class WrongWhileTimed(Model):
    def forward(self, x):
        return super().forward(x) if gc.isenabled() else torch.zeros(len(x), 32)

class Lazy(torch.Tensor):
    pass

class LazyWhileTimed(Model):
    def forward(self, x):
        y = super().forward(x)
        return y if gc.isenabled() else y.as_subclass(Lazy)
"""


@slow
def test_answers_to_a_problem_are_timed_only_if_right(command):
    pytest.importorskip("torch")
    Path("problem.py").write_text(PROBLEM)
    Path("a.py").write_text(ANSWERS)
    names = ("Right", "RightOnItsOwnInputs", "WrongWhileTimed", "LazyWhileTimed")
    impls = [f"--impl=a.py:{name}" for name in names]
    finished = command(
        "bench", "problem.py", *impls, "--vs=torch", "--repetitions=2", "--json=r.json"
    )
    run = json.loads(Path("r.json").read_text())
    row = "problem/float32/16x64"
    assert finished.status == 1
    assert {each["run_name"] for each in run["benchmarks"]} == {f"{row}/a.py:Right", f"{row}/torch"}
    assert set(run["context"]["rejected"][row]) == {f"a.py:{name}" for name in names[1:]}
