"""`lanewise check` as a user runs it."""

import importlib.util
import json
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from platforms import needs

import lanewise as lw
from lanewise.cli import main
from lanewise.system.processes import command_line
from lanewise.testing import exhaustive

KERNELS = Path(__file__).with_name("kernels.py")
MARKUP = "<img src=x onerror=alert(1)>[bold red]\x1b[2J"


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(["check", *shlex.split(line.replace("@", f"{shlex.quote(str(KERNELS))}:"))])
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return run


def saved():
    return json.loads(Path("report.json").read_text())


def test_every_target_is_checked_or_shown_as_skipped(check):
    status, text = check("cast --dtype int8 --fix dtype=int16 --only sizes --json report.json")
    report = saved()
    assert status == 0, text
    assert [row["implementation"] for row in report["rows"]] == [
        f"lanewise:{target}" for target in lw.targets()
    ]
    assert len(report["skipped"]) == 7 - len(lw.targets())
    assert text.count("\nskipped ") == len(report["skipped"])


@pytest.mark.slow
def test_own_kernels_pass(check):
    status, text = check("--target scalar --seed 0")
    assert status == 0, text
    assert text.endswith(" 0 wrong, 0 not covered.\n")


def test_a_target_that_cannot_run_checks_nothing(check):
    target = "sse4" if "neon" in lw.targets() else "neon"
    status, text = check(f"--target {target}")
    assert status == 2
    assert f"skipped {target}" in text and "pass" not in text


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_a_missing_peer_says_what_to_install(check):
    status, text = check("--impl cupy")
    assert status == 2
    assert "pip install cupy" in text


def test_the_replay_command_finds_the_same_fault(check):
    check("cast --impl @half_through_single --dtype float64 --fix dtype=half --json report.json")
    report = saved()
    finding = report["rows"][0]["findings"][0]
    assert (report["format_version"], report["status"]) == (1, 1)
    assert finding["inputs"][0]["shape"] == [1]
    status, text = check(finding["replay"].removeprefix("lanewise check"))
    assert status == 1
    assert finding["cause"] == "rounds twice, through float32" and finding["cause"] in text
    assert finding["expected"] in text and finding["actual"] in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "avg_pool --impl @mean_counting_padding --fix size=3,3 --fix stride=2 "
        "--fix 'padding=(1,1),(1,1)' --like litert --waive nan,ulp=2",
        "avg_pool --impl @integer_mean --dtype int8 --fix size=3,3 --fix stride=2 "
        "--fix 'arithmetic=ArmQ(4)'",
        "poisson --impl @sampler_accepting_nan --waive rates-above=5",
        "reduce_max --impl @largest_aborting_at_17",
        "'my op.py:SQUARE' --impl 'my op.py:clipped'",
    ],
)
def test_every_replay_command_runs_in_a_shell(check, line):
    Path("my op.py").write_text(
        "from lanewise.testing import Operator\n"
        "SQUARE = Operator('square', lambda x: x * x)\n"
        "def clipped(x): return (x * x).clip(0, 1e9)\n"
    )
    check(f"{line} --json report.json")
    finding = saved()["rows"][0]["findings"][0]
    program = command_line([sys.executable, "-c", "from lanewise.cli import main; main()"])
    command = finding["replay"].replace("lanewise", program, 1)
    assert subprocess.run(f"{command} --json report.json", shell=True).returncode == 1
    (again,) = saved()["rows"][0]["findings"]
    assert again | {"checks": []} == finding | {"checks": []}


@needs.posix("angle brackets in file names")
def test_an_implementations_words_stay_text(check):
    Path("<b>.py").write_text(f"def f(x):\n    print('noise')\n    raise OSError({MARKUP!r})\n")
    status, text = check("reduce_max --impl <b>.py:f --only reuse --json report.json --html r.html")
    assert status == 1
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert shown in text and "\x1b" not in text and "noise" not in text
    assert MARKUP in saved()["rows"][0]["findings"][0]["message"]

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("r.html").read_text(encoding="utf-8"))
    assert "<b>.py:f" in texts and any(shown in each for each in texts)
    assert not any(tag in ("img", "script", "link") for tag, _ in tags)
    assert [found["href"] for tag, found in tags if tag == "a"] == ["#finding-1"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("softmin", "'softmin' is not an operator"),
        ("softmax", "name a kernel with --impl"),
        ("softmax --impl numpy --exhaustive", "--exhaustive is for one operator"),
        ("cast --limit n=4", "limits are for softmax"),
        ("softmax --impl numpy --limit n", "must be NAME=N"),
        ("--target avx3", "choose from scalar"),
        ("prelu --dtype int8 --target scalar", "prelu takes no int8"),
        ("prelu --fix size=3", "cannot fix 'size'"),
        ("max_pool --impl @pool3x3 --fix size=0", "size=0"),
        ("max_pool --impl @pool3x3 --fix size=big", "size='big'"),
        ("max_pool --impl @pool3x3 --fix size=9999", "too many to sweep"),
        ("cast --fix saturate=no", "must be True or False"),
        ("max_pool --impl @pool3x3", "--fix"),
        ("cast --waive everything", "cannot waive"),
        ("cast --like caffe", "must be one of"),
        ("prelu --exhaustive", "--exhaustive is for one operator"),
        ("cast --impl absent.py:f", "there is no file"),
        ("cast --impl @absent", "defines no 'absent'"),
        ("--impl @to_half", "say which operator"),
        ("cast --json absent/report.json", "not a file that can be written"),
    ],
)
def test_a_bad_call_is_refused(check, line, words):
    status, text = check(line)
    assert status == 2
    assert words in text


def test_exhaustive_finds_a_single_wrong_value(check, monkeypatch):
    assert len(exhaustive.BLOCKS) * exhaustive.BLOCKS.step == 2**32
    monkeypatch.setattr(exhaustive, "BLOCKS", exhaustive.BLOCKS[126:128])
    line = "cast --exhaustive --fix dtype=float16 --json report.json"
    assert check(f"{line} --target {lw.targets()[0]}")[0] == 0
    assert saved()["cases"]["pass"] == 2
    status, text = check(f"{line} --impl @half_one_value_wrong")
    assert status == 1
    assert f"(1,): {np.uint32(0x3F9E0651).view(np.float32)!s} (0x3f9e0651)" in text


@pytest.mark.slow
def test_exhaustive_serves_any_function_of_one_float32(check, monkeypatch):
    monkeypatch.setattr(exhaustive, "BLOCKS", exhaustive.BLOCKS[127:128])
    Path("own.py").write_text(
        "import numpy as np\n"
        "from lanewise.testing import Operator\n"
        "ROOT = Operator('root', lambda x: np.sqrt(x), domain=(0, 1.5))\n"
        "def root(x): return np.where(x == np.float32(1.2345), x, np.sqrt(x))\n"
    )
    status, text = check("own.py:ROOT --exhaustive --impl own.py:root")
    assert status == 1 and "(1,): 1.2345 " in text
    status, text = check("exp --exhaustive --impl numpy:exp")
    assert status == 0 and "of what is allowed" in text


def test_bench_times_a_function(capsys):
    arguments = "--fix size=3,3 --fix stride=2 --dtype float32 --shape 1x2x9x9 --vs numpy"
    with pytest.raises(SystemExit) as stop:
        main(["bench", "max_pool", "--impl", f"{KERNELS}:pool3x3", *arguments.split()])
    assert stop.value.code == 0
    assert "max_pool/float32/1x2x9x9" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "status", "words"),
    [("os._exit(0)", 2, "exited with status 0"), ("abs(x)", 0, "OK"), ("x", 1, "FAILED")],
)
def test_a_reference_cannot_choose_the_status(tmp_path, reference, status, words):
    (tmp_path / "k.py").write_text(
        "import os\nfrom lanewise.testing import Operator\n"
        f"OP = Operator('op', lambda x: {reference})"
    )
    line = "-m lanewise check k.py:OP --impl numpy:abs --only reuse --waive sizes"
    ran = subprocess.run([sys.executable, *line.split()], cwd=tmp_path, capture_output=True)
    assert (ran.returncode, words.encode() in ran.stdout + ran.stderr) == (status, True)
