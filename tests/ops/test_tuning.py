"""`plan(tune=True)`, with a clock that favours a chosen config."""

import subprocess
import sys

import numpy as np
import pytest
from ops.inputs import noise
from ops.judge import assert_same

import lanewise as lw
from lanewise import reference
from lanewise.runtime import autotune
from lanewise.runtime.program import Program

SHAPE = (41, 67)


@pytest.fixture
def favouring_columns(monkeypatch, tmp_path):
    """Rows are never reduced by the "columns" variant unless timing says so."""
    monkeypatch.setenv("LANEWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("lanewise.runtime.program._found_here", {})

    def seconds(run, wait, calls):
        run()
        return 1.0 if run.func.__self__.config.variant == "columns" else 1.5

    monkeypatch.setattr(autotune, "_seconds", seconds)


def test_later_calls_and_processes_use_the_winner(favouring_columns, monkeypatch):
    x = noise(SHAPE, "int16")
    expected = lw.reduce_max(x, 1), lw.reduce_max(x, 1)
    assert lw.plan(lw.reduce_max, x, 1)._program.config.variant != "columns"
    tuned = lw.plan(lw.reduce_max, lw.Spec(SHAPE, "int16"), 1, tune=True)
    assert tuned._program.config.variant == "columns"

    ran, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *a, **k: ran.append(a[0].config) or run(*a, **k))
    assert_same(expected, (tuned(x), lw.reduce_max(x, 1)))
    assert ran == [tuned._program.config] * 2

    plan = f"lw.plan(lw.reduce_max, lw.Spec({SHAPE}, 'int16'), 1)"
    script = f"import lanewise as lw; print({plan}._program.config)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == repr(tuned._program.config)


def test_tuning_leaves_the_examples_and_a_generator_alone():
    rates, generator = np.linspace(0, 300, 1501, dtype="float32"), np.random.default_rng(3)
    before = rates.copy(), generator.bit_generator.state
    plan = lw.plan(lw.poisson, rates, seed=generator, tune=True)
    assert (rates == before[0]).all()
    assert generator.bit_generator.state == before[1]
    assert_same(reference.poisson(rates, seed=4), plan(rates, seed=4))
