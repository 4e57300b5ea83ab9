"""The files and the messages of `check`, `bench` and `export`."""

import os
from pathlib import Path

import pytest
from platforms import needs

import lanewise
from lanewise.cli import main
from lanewise.cli.saving import output_files
from lanewise.outputs.file import OutputFile

KERNEL = "def f(x):\n    return x.max()\n"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Gives a command's status and its standard error."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as ending:
            main(line.split())
        return ending.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--impl kernel.py:f --json kernel.py", "replace the input kernel.py"),
        ("--impl kernel.py:f --json link.json", "replace the input kernel.py"),
        ("--impl kernel:f --json hard.json", "replace the input kernel.py"),
        ("--json kernel.py", "holds code"),
        ("--json loop.json", "can be written"),
    ],
)
@needs.LINKS
def test_a_kernel_is_never_overwritten(run, command, options, cause):
    Path("kernel.py").write_text(KERNEL)
    Path("link.json").symlink_to("kernel.py")
    Path("hard.json").hardlink_to("kernel.py")
    Path("loop.json").symlink_to("loop.json")
    status, error = run(f"{command} reduce_max {options}")
    assert (status, cause in error, Path("kernel.py").read_text()) == (2, True, KERNEL)


def test_a_report_never_replaces_weights(run):
    Path("model.safetensors").write_text("weights")
    status, error = run("check reduce_max --json model.safetensors")
    assert (status, "holds tensors" in error) == (2, True)
    assert Path("model.safetensors").read_text() == "weights"


def test_two_reports_need_two_files(run):
    assert run("check cast --json a --html ./a") == (2, "lanewise: a is named for two outputs\n")


@pytest.mark.parametrize("command", ["check", "bench --vs numpy"])
@pytest.mark.parametrize("error", ["ValueError", "SystemExit", "GeneratorExit"])
def test_an_import_error_is_shown_as_text(run, command, error):
    Path("kernel.py").write_text(f"raise {error}('\\x1b]0;title\\x07')")
    status, shown = run(f"{command} reduce_max --impl kernel.py:f")
    assert (status, r"\x1b]0;title\x07" in shown) == (2, True)


def test_an_export_that_does_not_fit_leaves_the_old_pair(run):
    resource = pytest.importorskip("resource")
    line = "export reduce_max --target avx2 -o ."
    assert run(line)[0] == 0
    before = {path: path.read_bytes() for path in Path().iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status, error = run(line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "could not be written" in error) == (2, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@needs.posix("/dev/fd")
def test_a_descriptor_or_a_pipe_is_written_to_and_not_replaced(tmp_path):
    log, pipe = tmp_path / "log", tmp_path / "pipe"
    log.write_text("first ")
    with log.open("ab") as file:
        OutputFile(Path(f"/dev/fd/{file.fileno()}")).write(b"second")
    assert log.read_text() == "first second"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        OutputFile(pipe).write(b"report")
        assert (reader.read(), pipe.is_fifo()) == (b"report", True)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("check reduce_max --html config.json", "config.json"),
        ("check reduce_max --json notes", "notes"),
        ("bench reduce_max --json config.json", "config.json"),
        ("bench reduce_max --plot photo.png", "photo.png"),
        ("export reduce_max --target avx2 --prefix dsp -o .", "dsp.h"),
        ("export reduce_max --target avx2 --prefix dsp -o .", "dsp.o"),
    ],
)
def test_a_file_that_lanewise_did_not_write_is_kept(run, line, name):
    text = '{"note": "Made by `lanewise export`, then lanewise bench"}'
    Path(name).write_text(text)
    status, error = run(line)
    assert (status, f"{name} exists" in error, "--force" in error) == (2, True, True)
    assert (os.listdir(), Path(name).read_text()) == ([name], text)


def test_an_export_replaces_its_own_pair_or_what_it_is_forced_to(run):
    line = "export reduce_max --target avx2 -o ."
    Path("lanewise.h").write_text("mine")
    assert run(f"{line} --force")[0] == run(line)[0] == 0
    Path("lanewise.o").write_text("compiled from lanewise.c")
    assert "lanewise.o exists" in run(line)[1]


def test_saved_reports_and_empty_files_may_be_replaced(run):
    line = "check reduce_max --impl kernel.py:f --dtype uint8 --only reuse --json a --html b"
    Path("kernel.py").write_text(KERNEL)
    Path("a").touch()
    assert run(line) == run(line)
    assert Path("a").stat().st_size
    assert output_files([Path(__file__).parents[1] / "release" / "bench-1.json"])[0]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "eps"])
def test_a_saved_chart_may_be_replaced(run, monkeypatch, suffix):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("lanewise.set_num_threads", lambda count: None)
    line = "bench reduce_max --dtype float32 --shape 64 --vs numpy --min-time 0 --repetitions 2"
    assert run(f"{line} --plot chart.{suffix}")[0] == 0
    assert output_files([Path(f"chart.{suffix}")])[0]


@pytest.mark.parametrize(
    "line",
    [
        "convert in out --to int4 --to int8",
        "export cast --target avx2 -o a --output b",
    ],
)
def test_an_option_of_one_value_may_not_be_repeated(run, line):
    status, error = run(line)
    assert (status, "is given 2 times" in error, os.listdir()) == (2, True, [])


@pytest.mark.parametrize(
    ("line", "said"),
    [("--version", f"lanewise {lanewise.__version__}\n"), ("-h", "convert"), ("export -h", "DIR")],
)
def test_the_usual_ways_to_ask_for_help(capsys, line, said):
    with pytest.raises(SystemExit) as ending:
        main(line.split())
    assert (ending.value.code, said in capsys.readouterr().out) == (0, True)
