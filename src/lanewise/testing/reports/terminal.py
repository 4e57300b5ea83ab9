"""A report as plain text."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from textwrap import wrap

from lanewise.testing.definition.expected import Deviation
from lanewise.testing.reports.report import Finding, Input, Report, ReportRow, printable

_TYPES_WIDTH = 44
_MOST_VALUES = 12
_MOST_REASONS = 5
_MOST_FINDINGS = 40
_SPECIAL_VALUES = ("zeros", "subnormals", "infinity", "nan")

Others = list[tuple[ReportRow, Finding]]

NO_MODEL = "unknown: no known mistake or pattern fits these outputs"


def render(report: Report) -> str:
    sections = [
        heading(report),
        *map(_table, _comparable(report)),
        *_cards(report),
        _gaps(report),
        [total(report)],
    ]
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def heading(report: Report) -> list[str]:
    """What was checked, and against what."""
    versions = {
        printable(f"{name.partition(':')[0]} {version}" if version else name): None
        for name, version in report.versions.items()
    }
    standard = f"{report.like}'s conventions" if report.like else "the exact reference"
    waived = f", waiving {', '.join(report.waived)}" if report.waived else ""
    line = f"{', '.join(versions)} against {standard}{waived} (seed {report.seed})"
    return [line] if versions else []


def total(report: Report) -> str:
    if conclusion := report.conclusion():
        return conclusion
    cases = report.cases
    if cases.total() == cases["not covered"]:
        return f"Nothing was checked: {cases['not covered']:,} cases not covered."
    counts = (
        f"{cases['pass']:,} cases passed, {cases['wrong']:,} wrong",
        *([f"{cases['convention']:,} differ by convention"] if cases["convention"] else []),
        f"{cases['not covered']:,} not covered",
    )
    skipped = f"; {len(report.skipped)} skipped" if report.skipped else ""
    return f"{('OK', 'FAILED', 'NOT JUDGED')[report.status]}: {', '.join(counts)}{skipped}."


def facts(finding: Finding, others: Others) -> Iterator[tuple[str, str]]:
    """A finding's labelled lines."""
    yield "fault", printable(finding.message)
    if finding.cause or finding.kind == "value":
        yield (
            "convention" if finding.verdict == "convention" else "cause",
            finding.cause or NO_MODEL,
        )
    for array in finding.inputs:
        yield array.name, _elements(array)
    if finding.options:
        yield "options", ", ".join(f"{name}={value}" for name, value in finding.options.items())
    if finding.layout:
        yield "layout", finding.layout
    if finding.expected is not None:
        place = f" at {list(finding.position)}" if finding.position else ""
        yield "expected", printable(finding.expected) + place
        yield "actual", printable(finding.actual or "")
    yield "seen in", ", ".join(finding.checks)
    if others:
        yield "also for", " ".join(dict.fromkeys(row.dtype for row, _ in others))
    if finding.waiver:
        yield "to allow it", f"--waive {finding.waiver}"
    elif finding.kind == "exception" and finding.options:
        yield "note", "to decline a call that it does not offer, raise NotImplementedError"
    yield "replay", printable(finding.replay, limit=None)


def trials(report: Report) -> Iterator[tuple[ReportRow, list[tuple[str, str]]]]:
    """For each row that kept a record of what it tried, that record as labelled lines."""
    for row in report.rows:
        tried = row.tried
        if tried is None or not tried.largest_shapes:
            continue
        greatest = (f"{name} {tuple(each)}" for name, each in tried.greatest_extents.items())
        largest = (f"{name} {shape}" for name, shape in tried.largest_shapes.items())
        lines = [("each axis", f"up to {', '.join(greatest)}")]
        if any(len(each) > 1 for each in tried.greatest_extents.values()):
            lines.append(("all at once", f"up to {', '.join(largest)}"))
        if tried.lowest is not None:
            checks = (each for each in _SPECIAL_VALUES if _was_run(row, each))
            span = f"{tried.lowest:.3g} to {tried.highest:.3g}"
            lines.append(("values", ", ".join([span, *checks])))
        if tried.tolerance is not None:
            lines.append(("tolerance", printable(tried.tolerance)))
            lines.append(("worst error", _worst(tried.worst)))
        if tried.passable_by_blanks:
            counts = f"{tried.passable_by_blanks:,} of {tried.plain_cases:,}"
            lines.append(("too loose", f"zeros would pass in {counts} cases of ordinary values"))
        yield row, lines


def _was_run(row: ReportRow, check: str) -> bool:
    counts = row.checks.get(check, Counter())
    return counts.total() > counts["not covered"]


def _worst(worst: Deviation | None) -> str:
    if worst is None:
        return "none among the finite outputs"
    error = f"{worst.error:.2g} ({worst.ulps:,} ulp)"
    if worst.share > 1e12:
        return f"{error}, where little or none is allowed"
    share = f"{worst.share:.0%} of" if worst.share <= 1 else f"{worst.share:.3g} times"
    return f"{error}, {share} what is allowed there"


def distinct(report: Report) -> list[tuple[ReportRow, Finding, Others]]:
    """The distinct findings, wrong ones first, each with the other types that share its cause."""
    found: dict[object, tuple[ReportRow, Finding, Others]] = {}
    for row in report.rows:
        for number, finding in enumerate(row.findings):
            same = finding.cause or (row.dtype, number)
            key = (row.implementation, row.operator, finding.verdict, finding.kind, same)
            first, _, others = found.setdefault(key, (row, finding, []))
            if row is not first:
                others.append((row, finding))
    return sorted(found.values(), key=lambda each: each[1].verdict != "wrong")


def _elements(array: Input) -> str:
    with_bits = len(array.runs) <= 4
    shown = [
        run.value
        + (f" ({run.bits})" if with_bits else "")
        + (f" × {run.count:,}" * (run.count > 1))
        for run in array.runs[:_MOST_VALUES]
    ]
    is_whole = sum(run.count for run in array.runs[:_MOST_VALUES]) == math.prod(array.shape)
    return f"{array.dtype} {array.shape}: {', '.join(shown if is_whole else [*shown, '...'])}"


def _comparable(report: Report) -> list[list[ReportRow]]:
    """The rows of the implementations that were tried on the same operators and types."""
    tried: dict[str, list[ReportRow]] = defaultdict(list)
    for row in report.rows:
        tried[row.implementation].append(row)
    tables: dict[object, list[ReportRow]] = defaultdict(list)
    for rows in tried.values():
        tables[tuple((row.operator, row.dtype) for row in rows)] += rows
    return list(tables.values())


def _table(table: list[ReportRow]) -> Iterator[str]:
    """A column for each implementation. Types that fare alike share a line."""
    names = list(dict.fromkeys(row.implementation for row in table))
    rows: dict[tuple[str, str], dict[str, ReportRow]] = defaultdict(dict)
    for row in table:
        rows[row.operator, row.dtype][row.implementation] = row
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (operator, dtype), each in rows.items():
        verdicts = (each[name].verdict for name in names)
        alike[(operator, *verdicts)].append(dtype)
    titles = [printable(name).removeprefix("lanewise:") for name in names]
    lines = [
        [
            "operator",
            "types",
            "cases",
            *(each if len(each) < 24 else f"...{each[-21:]}" for each in titles),
        ]
    ]
    for (operator, *marks), dtypes in alike.items():
        each_type = [rows[operator, dtype].values() for dtype in dtypes]
        cases = sum(max(row.checked for row in group) for group in each_type)
        is_all = len(dtypes) > 7 and len(dtypes) == sum(key[0] == operator for key in rows)
        listed = f"{len(dtypes)} others" if len(dtypes) > 7 and not cases else " ".join(dtypes)
        first, *more = wrap(f"all {len(dtypes)}" if is_all else listed, _TYPES_WIDTH)
        marks = [mark.upper() if mark == "wrong" else mark for mark in marks]
        lines += [[printable(operator), first, f"{cases:,}", *marks], *(["", m] for m in more)]
    widths = [max(map(len, column)) for column in zip_longest(*lines, fillvalue="")]
    for line in lines:
        cells = (
            cell.rjust(width) if column == 2 else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=False))
        )
        yield "  ".join(cells).rstrip()


def _card(word: str, row: ReportRow, lines: Iterable[tuple[str, str]]) -> list[str]:
    title = f"{word.upper()}  {row.implementation}  {row.operator}  {row.dtype}"
    return [printable(title), *(f"  {printable(label):11} {text}" for label, text in lines)]


def _cards(report: Report) -> Iterator[list[str]]:
    findings = distinct(report)
    for row, finding, others in findings[:_MOST_FINDINGS]:
        yield _card(finding.verdict, row, facts(finding, others))
    if len(findings) > _MOST_FINDINGS:
        yield [f"{len(findings) - _MOST_FINDINGS} more findings are left to --json and --html."]
    for row, lines in trials(report):
        yield _card("tried", row, ((label, printable(text)) for label, text in lines))


def _gaps(report: Report) -> Iterator[str]:
    reasons = sum((row.not_covered for row in report.rows), Counter[str]())
    is_short = len(reasons) <= _MOST_REASONS + 1
    for reason, count in reasons.most_common(None if is_short else _MOST_REASONS):
        yield f"not covered ({count:,}): {printable(reason)}"
    if not is_short:
        yield f"not covered: {len(reasons) - _MOST_REASONS} more reasons are in --json and --html"
    yield from omissions(report)


def omissions(report: Report) -> Iterator[str]:
    for row in report.rows:
        if row.unjudged and row.verdict != "wrong":
            yield printable(f"could not judge {row.implementation} on {row.dtype}: {row.unjudged}")
    if report.sampled:
        yield "The seed picked among the windows, options and layouts; `--dtype all` runs them all."
    for name, reason in report.skipped.items():
        yield printable(f"skipped {name.removeprefix('lanewise:')}: {' '.join(reason.split())}")
