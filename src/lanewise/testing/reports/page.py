"""A report as one web page, which loads nothing and runs no script."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from lanewise.testing.definition.cases import CHECKS
from lanewise.testing.reports import terminal
from lanewise.testing.reports.report import (
    VERDICTS,
    Report,
    ReportRow,
    Verdict,
    printable,
    verdict_of,
)

_MARKS = {"pass": "✓", "wrong": "✗", "convention": "≈", "not covered": "–"}
_MEANINGS = {"convention": "differs by that library's known convention"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

Links = dict[tuple[str, str, str, str], str]
"""From an implementation, operator, check and verdict to the first finding that shows it."""


def render(report: Report) -> str:
    page = Element("html", lang="en")
    head = _add(page, "head")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"})
    _add(head, "title", "lanewise check")
    _add(head, "style").text = (resources.files(__package__) / "page.css").read_text("utf-8")
    body = _add(page, "body")
    _add(body, "h1", "lanewise check")
    _add(body, "p", terminal.total(report), css="total wrong" if report.status else "total pass")
    for line in (*terminal.heading(report), *terminal.omissions(report)):
        _add(body, "p", line, css="note")
    legend = _add(body, "p", css="legend")
    for verdict in VERDICTS:
        _add(legend, "b", _MARKS[verdict], css=_css(verdict)).tail = _MEANINGS.get(verdict, verdict)
    hint = "A fraction counts types. A blank check does not apply. ✗ and ≈ lead to their finding."
    _add(body, "p", hint, css="note")
    findings = Element("section")
    _matrix(_add(body, "div", css="scroll"), report, _findings(findings, report))
    body.append(findings)
    for number, (row, lines) in enumerate(terminal.trials(report)):
        if number == 0:
            _add(body, "h2", "What was tried")
        _card(body, row, lines)
    _types(body, report)
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _add(parent: Element, tag: str, text: str = "", css: str = "", **attributes: Any) -> Element:
    element = SubElement(parent, tag, attributes | ({"class": css} if css else {}))
    element.text = printable(text, limit=None)
    return element


def _css(verdict: str) -> str:
    return verdict.replace(" ", "-")


def _by_operator(report: Report) -> Iterator[tuple[str, dict[str, list[ReportRow]]]]:
    operators: dict[str, dict[str, list[ReportRow]]] = defaultdict(lambda: defaultdict(list))
    for row in report.rows:
        operators[row.operator][row.implementation].append(row)
    yield from operators.items()


def _matrix(parent: Element, report: Report, links: Links) -> None:
    checks = [check for check in CHECKS if any(check in row.checks for row in report.rows)]
    table = _add(parent, "table", css="matrix")
    titles = _add(_add(table, "thead"), "tr")
    for title in ("operator", "implementation"):
        _add(titles, "th", title, css="side", scope="col")
    for check in checks:
        _add(titles, "th", check, scope="col", title=CHECKS[check])
    for operator, implementations in _by_operator(report):
        group = _add(table, "tbody")
        for number, (name, rows) in enumerate(implementations.items()):
            line = _add(group, "tr")
            if number == 0:
                _add(line, "th", operator, scope="rowgroup", rowspan=str(len(implementations)))
            _add(line, "th", name, scope="row")
            for check in checks:
                _cell(line, rows, check, links)


def _cell(line: Element, rows: list[ReportRow], check: str, links: Links) -> None:
    counts = sum((row.checks.get(check, Counter()) for row in rows), Counter[Verdict]())
    if not counts:
        _add(line, "td")
        return
    verdict = verdict_of(counts)
    types = {row.dtype: verdict_of(row.checks[check]) for row in rows if check in row.checks}
    tried = [dtype for dtype, each in types.items() if each != "not covered"]
    alike = [dtype for dtype, each in types.items() if each == verdict]
    tally = ", ".join(f"{counts[each]:,} {each}" for each in VERDICTS if counts[each])
    title = f"{verdict}: {' '.join(alike)} (cases: {tally})"
    mark = _add(line, "td", css=_css(verdict), title=title)
    if link := links.get((rows[0].implementation, rows[0].operator, check, verdict)):
        mark = _add(mark, "a", href=f"#{link}")
    mark.text = _MARKS[verdict]
    if len(alike) < len(tried):
        _add(mark, "small", f" {len(alike)}/{len(tried)}")


def _card(
    parent: Element, row: ReportRow, lines: Iterable[tuple[str, str]], **attributes: str
) -> Element:
    """Gives the card's title."""
    card = _add(parent, "article", **attributes)
    title = _add(card, "h3", f"{row.implementation} · {row.operator} · {row.dtype}")
    listing = _add(card, "dl")
    for term, text in lines:
        _add(listing, "dt", term)
        _add(listing, "dd", text, css=term if term in ("cause", "replay") else "")
    return title


def _findings(parent: Element, report: Report) -> Links:
    links: Links = {}
    for number, (row, finding, others) in enumerate(terminal.distinct(report), 1):
        if number == 1:
            _add(parent, "h2", "Findings")
        anchor, verdict = f"finding-{number}", finding.verdict
        title = _card(parent, row, terminal.facts(finding, others), css=f"is-{verdict}", id=anchor)
        _add(title, "b", verdict, css=verdict).tail, title.text = f" {title.text}", None
        for check in (check for _, each in [(row, finding), *others] for check in each.checks):
            links.setdefault((row.implementation, row.operator, check, verdict), anchor)
    return links


def _types(parent: Element, report: Report) -> None:
    for number, (operator, implementations) in enumerate(_by_operator(report)):
        if number == 0:
            _add(parent, "h2", "By type")
        _add(parent, "h3", operator)
        table = _add(parent, "table", css="types")
        for name, rows in implementations.items():
            line = _add(table, "tr")
            _add(line, "th", name, scope="row")
            cell = _add(line, "td")
            for row in rows:
                text = f"{_MARKS[row.verdict]} {row.dtype}"
                _add(cell, "span", text, css=_css(row.verdict), title=row.verdict).tail = " "
            if reasons := sum((row.not_covered for row in rows), Counter[str]()):
                details = _add(cell, "details")
                _add(details, "summary", f"{reasons.total():,} cases not covered")
                for reason, count in reasons.most_common():
                    _add(details, "div", f"{count:,}: {printable(reason)}")
