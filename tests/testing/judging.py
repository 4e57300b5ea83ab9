"""Runs the checker in this process, for its report as data."""

from lanewise.peers import Choice
from lanewise.peers.function import UserFunction
from lanewise.testing.families import definitions_named
from lanewise.testing.session import CheckRequest, Session

HALF = {"dtype": "float16"}
BFLOAT16 = {"dtype": "bfloat16"}
WINDOW = {"size": (3, 3), "stride": 2}


def judge(operator, kernel, fixed=None, *, abi=None, **request):
    request = CheckRequest(definitions_named([operator]), fixed=fixed or {}, **request)
    if callable(kernel):
        source = UserFunction(kernel, kernel.__name__, request.fixed, "numpy", request.assumed)
    else:
        source = Choice(kernel, abi, fixed=request.fixed, assumed=request.assumed)
    return Session(request).run([source])


def findings(report):
    return [finding for row in report.rows for finding in row.findings]


def assert_caught(report, kind, words):
    """`words` are in the cause, or where none should be found, in what is said of the fault."""
    assert report.status == 1
    said = [
        (each.kind, each.cause or f"no model: {each.message}; {each.expected}; {each.actual}")
        for each in findings(report)
    ]
    assert any(kind == found and words in text for found, text in said), said


def assert_passed(report):
    assert (report.status, findings(report)) == (0, [])
    assert report.cases["pass"] >= 50
