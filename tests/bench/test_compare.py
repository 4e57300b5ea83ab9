"""`lanewise compare`."""

import json
from pathlib import Path

import pytest

STEADY = [100, 101, 99, 102, 98, 100, 101, 99, 100]


def save(path, times, name="row", **fields):
    records = [{"name": name, "real_time": time, "time_unit": "ns"} | fields for time in times]
    Path(path).write_text(json.dumps({"benchmarks": records}))


@pytest.mark.parametrize(
    ("times", "options", "verdict"),
    [
        ([time * 1.2 for time in STEADY], [], "slower"),
        ([time * 1.2 for time in STEADY], ["--threshold", "25"], "same"),
        ([time * 1.04 for time in STEADY], [], "same"),
        ([time * 0.5 for time in STEADY], [], "faster"),
        ([60, 70, 80, 90, 120, 130, 140, 150, 160], [], "same"),
        ([*STEADY[1:], 9000], [], "same"),
        ([200], [], "slower"),
        ([90, 200], [], "same"),
    ],
)
def test_only_a_large_and_significant_slowdown_fails(command, times, options, verdict):
    save("old.json", STEADY)
    save("new.json", times)
    finished = command("compare", "old.json", "new.json", *options)
    assert finished.out.endswith(f"1 {verdict}.\n")
    assert finished.status == (verdict == "slower")


def test_a_row_that_has_vanished_fails_unless_it_is_filtered_out(command):
    records = [{"name": name, "real_time": 9, "time_unit": "ns"} for name in ("row", "other")]
    Path("old.json").write_text(json.dumps({"benchmarks": records}))
    save("new.json", [9])
    finished = command("compare", "old.json", "new.json")
    assert (finished.status, finished.out.endswith("1 same, 1 missing.\n")) == (1, True)
    assert command("compare", "old.json", "new.json", "--filter", "row").status == 0
    assert command("compare", "new.json", "old.json").status == 0


def test_time_units_are_converted(command):
    save("old.json", STEADY)
    save("new.json", [time / 1000 for time in STEADY], time_unit="us")
    assert "+0.0%  same" in command("compare", "old.json", "new.json").out


def test_a_row_that_became_wrong_fails_and_one_that_was_put_right_does_not(command):
    save("right.json", STEADY)
    save("wrong.json", STEADY, error_occurred=True, error_message="3 values differ")
    finished = command("compare", "right.json", "wrong.json")
    assert (finished.status, "wrong: 3 values differ" in finished.out) == (1, True)
    assert command("compare", "wrong.json", "right.json").status == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("not JSON", "not a benchmark's JSON"),
        ("[]", "not a benchmark's JSON"),
        ("{}", "lacks 'benchmarks'"),
        ('{"benchmarks": [{"name": "row", "real_time": NaN, "time_unit": "ns"}]}', "real_time"),
        ('{"context": {"format_version": 2}, "benchmarks": []}', "format_version"),
        ('{"benchmarks": [{"name": "row", "role": "peer"}]}', "no row in common"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_gets_one_line_and_status_2(command, text, message):
    save("old.json", STEADY)
    if text is not None:
        Path("new.json").write_text(text)
    finished = command("compare", "old.json", "new.json")
    assert (finished.status, finished.err.count("\n")) == (2, 1)
    assert message in finished.err
