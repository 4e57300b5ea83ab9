"""What the releases computed and saved stays valid. They wrote the stored files."""

import json
import sys
from pathlib import Path

import pytest
from release.calls import CALLS, digest
from release.later_calls import LATER_CALLS

from lanewise.bench import records
from lanewise.cli import main

STORED = Path(__file__).parent
KERNEL = "def first(x):\n    return x[0]\n"
CHECK = "check reduce_max --impl kernel.py:first --dtype uint8 --only reuse --seed 1"
BENCH = "bench reduce_max --dtype float32 --shape 65536 --vs numpy --min-time 0 --repetitions 2"


def stored(name):
    return json.loads((STORED / name).read_text())


def status_of(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(arguments))
    return exit.value.code


def fields(value, path=""):
    """The path and JSON type of every value in a document."""
    if isinstance(value, dict):
        return {each for key in value for each in fields(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {each for item in value for each in fields(item, f"{path}[]")}
    return {(path, type(value).__name__)}


@pytest.mark.parametrize(("name", "released"), stored("digests.json").items())
def test_a_result_keeps_its_bits(name, released):
    assert digest(CALLS[name]()) == released


@pytest.mark.parametrize(("name", "released"), stored("later_digests.json").items())
def test_a_later_result_or_checkpoint_keeps_its_bits(name, released):
    assert digest(LATER_CALLS[name]()) == released


def test_a_stored_benchmark_opens_whole():
    document = stored("bench-1.json")
    context, timings = records.read(STORED / "bench-1.json")
    times = [record["real_time"] * 1e-9 for record in document["benchmarks"][:2]]
    assert context == document["context"]
    assert {name: timing.seconds for name, timing in timings.items()} == {
        "reduce_max/float32/65536": times
    }


@pytest.mark.parametrize(("line", "name"), [(CHECK, "check-1.json"), (BENCH, "bench-1.json")])
def test_a_new_file_has_every_field_of_the_stored_one(line, name, tmp_path, monkeypatch):
    """So a program that reads format 1 can still read what the command writes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lanewise.set_num_threads", lambda count: None)
    Path("kernel.py").write_text(KERNEL)
    assert status_of(*line.split(), "--json", name) == (line == CHECK)
    # Windows keeps no load average, so there that list is empty.
    lacking = {(".context.load_avg[]", "float")} if sys.platform == "win32" else set()
    assert fields(stored(name)) - lacking <= fields(json.loads(Path(name).read_text()))


@pytest.mark.slow
def test_a_program_that_torch_export_saved_still_runs():
    torch = pytest.importorskip("torch")
    from release.exported import Calls, X

    import lanewise.torch  # noqa: F401

    program = torch.export.load(STORED / "exported.pt2")
    for module in program.module(), program.run_decompositions().module():
        *seeded, unseeded = module(X)
        assert all(map(torch.equal, seeded, Calls()(X)))
        assert not torch.equal(unseeded, module(X)[-1])
