"""A whole run, for the command or as an assertion: its implementations, operators and types."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from lanewise.formats import Format, format_of
from lanewise.peers import PEERS, Choice
from lanewise.peers.base import Implementation, NotInstalled
from lanewise.peers.function import UserFunction
from lanewise.system.processes import command_line
from lanewise.testing import exhaustive
from lanewise.testing.definition import values
from lanewise.testing.definition.cases import CHECKS, DENSE, Case, Definition, Sweep
from lanewise.testing.definition.expected import Expected
from lanewise.testing.described.operator import Operator
from lanewise.testing.families import DEFINITIONS, LIBRARIES, NAMED, definitions_named
from lanewise.testing.judging.evidence import Diagnosis
from lanewise.testing.judging.examiner import Examiner, Subject
from lanewise.testing.judging.faults import Standard, highest_rate, parse_waivers
from lanewise.testing.reports import terminal
from lanewise.testing.reports.report import Finding, Input, Report, ReportRow, Tried
from lanewise.testing.running.sandbox import Sandbox
from lanewise.testing.running.trial import identify


@dataclass(frozen=True)
class CheckRequest:
    operators: Mapping[str, Definition] = field(default_factory=dict)
    """The keys are the names that the user gave. If it is empty, the implementation decides."""
    dtype: str | None = None
    """A type, several with commas, or "all"."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    waived: tuple[str, ...] = ()
    like: str | None = None
    only: str | None = None
    exhaustive: bool = False
    require_all: bool = False
    seed: int = 0
    timeout: float | None = None
    may_skip: bool = False
    """Whether a target or a peer may be missing, since the user did not name it."""

    def __post_init__(self) -> None:
        if self.like is not None and self.like not in LIBRARIES:
            raise ValueError(f"like={self.like!r} must be one of {', '.join(LIBRARIES)}")
        if self.only is not None and self.only not in CHECKS:
            raise ValueError(f"only={self.only!r} must be one of {', '.join(CHECKS)}")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise ValueError(f"seed={self.seed!r} must be an integer, 0 or more")
        if self.timeout is not None and not 0 < self.timeout <= 1e6:
            raise ValueError(f"timeout={self.timeout!r} must be above 0 and at most 1e6 seconds")
        if self.exhaustive:
            self._require_exhaustive_sweep()
        known = {name for definition in self._candidates for name in definition.options}
        flags = {name for definition in self._candidates for name in definition.flags}
        for name in self.fixed.keys() - known:
            raise ValueError(f"cannot fix {name!r}; choose from {', '.join(sorted(known))}")
        for name in self.fixed.keys() & flags:
            if self.fixed[name] not in (True, False):
                raise ValueError(f"{name}={self.fixed[name]!r} must be True or False")

    @property
    def formats(self) -> list[Format]:
        """The types that were asked for by name."""
        names = [] if self.dtype in (None, "all") else str(self.dtype).split(",")
        return list(dict.fromkeys(format_of(name.strip()) for name in names))

    @property
    def assumed(self) -> Mapping[str, Any]:
        """The options that give the behaviour of the library in `like`."""
        assumed: dict[str, Any] = {}
        if self.like is not None:
            for definition in self._candidates:
                assumed.update(definition.library_defaults.get(self.like, {}))
        return assumed

    @property
    def _candidates(self) -> list[Definition]:
        return list((self.operators or DEFINITIONS).values())

    def _require_exhaustive_sweep(self) -> None:
        if len(self.operators) != 1 or not self._candidates[0].exhaustive_options(self.fixed):
            names = ", ".join(name for name, each in NAMED.items() if each.exhaustive_options({}))
            raise ValueError(
                f"--exhaustive is for one operator: {names}, "
                "or an elementwise Operator of one float32 vector"
            )
        if self.dtype and self.formats != [format_of("float32")]:
            raise ValueError("--exhaustive sweeps float32; --fix dtype=T chooses what it becomes")


# The false-alarm rate of the statistical tests is worked out for at most this many.
MOST_IMPLEMENTATIONS = 16

Source = Choice | Implementation
Progress = Callable[[str, float], None]
"""Told what is being checked, and the share of it that is done."""


class Session:
    def __init__(
        self, request: CheckRequest, progress: Progress = lambda what, share: None
    ) -> None:
        self._request = request
        self._progress = progress
        self._report = Report(
            request.seed, request.waived, request.like, request.require_all, request.may_skip
        )
        self._invalid: ValueError | None = None

    def run(self, sources: Sequence[Source]) -> Report:
        if len(sources) > MOST_IMPLEMENTATIONS:
            raise ValueError(f"at most {MOST_IMPLEMENTATIONS} implementations fit in one run")
        with ExitStack() as stack, np.errstate(all="ignore"):
            subjects = list(self._load(sources, stack))
            # Those that get the same cases share the reference's work, and run side by side.
            for _, alike in groupby(subjects, _kind):
                group = list(alike)
                operators = self._operators(group[0])
                for number, (name, definition) in enumerate(operators.items()):
                    self._check_operator(name, definition, group, number, len(operators))
                for subject in group:
                    subject.sandbox.close()
        if subjects and not self._report.rows:
            raise self._invalid or ValueError("no case has these operators, types and checks")
        return self._report

    def _load(self, sources: Sequence[Source], stack: ExitStack) -> Iterator[Subject]:
        for source in sources:
            sandbox = stack.enter_context(closing(Sandbox(source)))
            choice = source if isinstance(source, Choice) else Choice(source.name)
            label = choice.impl or f"lanewise:{choice.target or 'default'}"
            self._progress(f"loading {label}", 0)
            try:
                identity = sandbox.load(identify)
            except (NotInstalled, ValueError) as error:
                if choice.impl not in (None, *PEERS) or choice.abi:
                    raise
                self._report.skipped[label] = str(error)
                sandbox.close()
                continue
            self._report.versions[identity.name] = identity.version
            peer = choice.impl if choice is source and choice.impl in PEERS else None
            yield Subject(identity, sandbox, peer, _arguments(choice) if choice is source else ())

    def _operators(self, subject: Subject) -> Mapping[str, Definition]:
        identity = subject.identity
        if self._request.operators:
            return self._request.operators
        if identity.audience.origin != "user":
            return DEFINITIONS
        names = identity.operators or {identity.name.rpartition(":")[2]} & NAMED.keys()
        if len(names) != 1:
            raise ValueError(f"say which operator {identity.name} is: {', '.join(NAMED)}")
        return {name: NAMED[name] for name in names}

    def _check_operator(
        self, name: str, definition: Definition, subjects: list[Subject], done: int, count: int
    ) -> None:
        request, identity = self._request, subjects[0].identity
        wanted = request.formats or [format_of(each) for each in identity.types]
        formats = [each for each in wanted or definition.types if each in definition.types]
        if not formats and request.formats and len(request.operators) == 1:
            choices = ", ".join(each.name for each in definition.types)
            raise ValueError(f"{definition.name} takes no {wanted[0]}; choose from {choices}")
        audience = identity.audience
        if audience.origin == "own" and isinstance(definition, Operator):
            raise ValueError(f"Lanewise has no {definition.name}; name a kernel with --impl")
        if audience.origin == "own" and not request.dtype:
            self._report.sampled = not request.exhaustive
            if audience.device != "cpu":  # Device compilers take ten times as long.
                formats = [formats[0], formats[1 + request.seed % (len(formats) - 1)]]
        # Most kernels are for one type, and would misread the others.
        stops_early = identity.audience.origin == "user" and _is_named(name, definition)
        stops_early &= not (wanted or request.dtype or request.require_all)
        built_in = {**request.assumed, **request.fixed}
        earlier = len(self._report.rows)
        for number, format in enumerate(formats[:1] if request.exhaustive else formats):
            self._progress(f"{definition.name} {format}", (done + number / len(formats)) / count)
            sweep = Sweep(
                definition.name,
                format,
                identity.audience,
                {key: value for key, value in built_in.items() if key in definition.options},
                request.seed,
                named=bool(request.dtype),
                highest_rate=highest_rate(request.waived),
            )
            rows = self._check_type(name, definition, sweep, subjects)
            if stops_early and any(row.verdict != "not covered" for row in rows):
                self._report.rows += _untried(rows, formats[number + 1 :])
                break
        if audience.origin == "user":
            _require_cases(self._report.rows[earlier:], of_each_type=bool(request.formats))

    def _check_type(
        self, name: str, definition: Definition, sweep: Sweep, subjects: list[Subject]
    ) -> list[ReportRow]:
        request = self._request
        standard = Standard(definition, sweep.audience, request.waived, request.like)
        rows = [
            ReportRow(each.identity.name, definition.name, sweep.format.name) for each in subjects
        ]
        if sweep.is_user or isinstance(definition, Operator):
            for row in rows:
                row.tried = Tried(definition.tolerance)
        examiners = [
            Examiner(subject, standard, row, request.timeout)
            for subject, row in zip(subjects, rows, strict=True)
        ]
        if request.exhaustive:
            exhaustive.sweep(name, examiners, sweep, self._progress)
        else:
            cases = self._cases(standard, sweep, examiners)
            following = next(cases, None)
            while current := following:
                case, expected = current
                running = [each for each in examiners if each.begin(case, expected)]
                following = next(cases, None)  # The reference works while they do.
                for examiner in running:
                    assert expected is not None
                    examiner.finish(case, expected)
        for examiner in examiners:
            examiner.conclude()
            for diagnosis in examiner.diagnose(sweep.fixed):
                replay = self._replay(name, examiner.subject, sweep, diagnosis)
                examiner.row.findings.append(_finding(definition, diagnosis, replay))
            examiner.row.unjudged = definition.unjudged or examiner.row.unjudged
        rows = [row for row in rows if row.checks or row.unjudged]
        self._report.rows += rows
        return rows

    def _cases(
        self, standard: Standard, sweep: Sweep, examiners: list[Examiner]
    ) -> Iterator[tuple[Case, Expected | None]]:
        """Each case with its answer, unless nobody will run it."""
        cases = standard.definition.cases(sweep)
        is_crossed = sweep.is_user and standard.definition.takes_any_values
        for case in values.crossed(cases, sweep) if is_crossed else cases:
            is_wanted = self._request.only in (None, case.check) and not standard.skips(case)
            if is_wanted and (case.may_decline or case.layout.suits(sweep.audience)):
                is_needed = not all(each.objection(case) for each in examiners)
                try:
                    expected = standard.expect(case) if is_needed else None
                except ValueError as error:
                    self._invalid = self._invalid or error
                else:
                    yield case, expected

    def _replay(self, name: str, subject: Subject, sweep: Sweep, diagnosis: Diagnosis) -> str:
        request, case = self._request, diagnosis.fault.case
        # A pattern is drawn from the cases of every check.
        only = request.only if diagnosis.pattern else case.check
        definition = request.operators.get(name) or NAMED[name]
        if not subject.arguments or not (_is_named(name, definition) or ":" in name):
            return (
                f"the same call of assert_conforms, with dtype={sweep.format.name!r}, "
                f"seed={request.seed}, only={only!r}"
            )
        words = ["lanewise", "check", name, *subject.arguments]
        # Naming a type widens Lanewise's own sweep, which would draw other data.
        words += [] if sweep.is_quick else ["--dtype", sweep.format.name]
        fixed = {key: value for key, value in request.fixed.items() if key in sweep.fixed}
        if request.exhaustive:
            fixed.update(case.call.options)
        for key, value in fixed.items():
            words += ["--fix", f"{key}={_spelled(value)}"]
        limits = definition.added_limits if isinstance(definition, Operator) else {}
        for key, limit in limits.items():
            spelled = limit if isinstance(limit, int) else f"{limit[0]}:{limit[-1]}:{limit.step}"
            words += ["--limit", f"{key}={spelled}"]
        words += [word for point in request.waived for word in ("--waive", point)]
        words += ["--like", request.like] if request.like else []
        words += ["--timeout", f"{request.timeout:g}"] if request.timeout else []
        which = ["--exhaustive"] if request.exhaustive else ["--only", only] if only else []
        return command_line([*words, "--seed", str(request.seed), *which])


def _is_named(name: str, definition: Definition) -> bool:
    """Whether the bare name stands for this operator. A user's own may have the same name."""
    original = definition.original if isinstance(definition, Operator) else definition
    return NAMED.get(name) is original


def _kind(subject: Subject) -> object:
    return replace(subject.identity, name="", version="")


def _arguments(choice: Choice) -> tuple[str, ...]:
    arrays = None if choice.arrays == "numpy" else choice.arrays
    flags = {"--impl": choice.impl, "--abi": choice.abi, "--arrays": arrays}
    flags["--target"] = choice.target
    return tuple(word for pair in flags.items() if pair[1] for word in (pair[0], str(pair[1])))


def _spelled(value: Any) -> str:
    is_flat = isinstance(value, tuple) and len(value) > 1 and all(type(v) is int for v in value)
    return ",".join(map(str, value)) if is_flat else str(value)


def _require_cases(rows: list[ReportRow], of_each_type: bool) -> None:
    """A pass of another kernel, operator or type must not hide one that ran no case."""
    for name in {row.implementation for row in rows}:
        own = [row for row in rows if row.implementation == name]
        if of_each_type or not any(row.checked for row in own):
            for row in own if of_each_type else own[:1]:
                if not row.checked:
                    row.unjudged = row.unjudged or f"it ran no case of {row.operator}"


def _untried(rows: list[ReportRow], formats: Sequence[Format]) -> Iterator[ReportRow]:
    for tried in rows:
        for format in formats:
            row = ReportRow(tried.implementation, tried.operator, format.name)
            row.count("sizes", "not covered", f"only {tried.dtype} was tried; see --dtype")
            yield row


def _finding(definition: Definition, diagnosis: Diagnosis, replay: str) -> Finding:
    fault = diagnosis.fault
    call, layout = fault.case.call, fault.case.layout
    return Finding(
        verdict="convention" if fault.convention else "wrong",
        kind=fault.kind,
        message=fault.message,
        cause=diagnosis.cause.name if diagnosis.cause else fault.convention or diagnosis.pattern,
        checks=diagnosis.checks,
        inputs=list(map(Input.of, definition.argument_names(call), call.arrays)),
        options={name: repr(value) for name, value in call.options.items()},
        layout=None if layout == DENSE else f"input: {layout.source}; out: {layout.out}",
        position=fault.position,
        expected=fault.expected,
        actual=fault.actual,
        waiver=diagnosis.waiver,
        replay=replay,
    )


def assert_conforms(
    operator: str | Operator,
    implementation: Callable[..., Any] | str,
    *,
    dtype: Any = None,
    fixed: Mapping[str, Any] | None = None,
    waive: str | Iterable[str] = (),
    like: str | None = None,
    arrays: str = "numpy",
    abi: str | None = None,
    require_all: bool = False,
    seed: int = 0,
    only: str | None = None,
    timeout: float | None = None,
    limits: Mapping[str, int | range] | None = None,
) -> None:
    """Raises `AssertionError`, with the report, unless `implementation` is right.

    It also fails if no case was covered. `implementation` is a function, or anything that
    `lanewise check --impl` takes, and runs in a child process. The other arguments are that
    command's options.
    """
    __tracebackhide__ = True
    fixed = dict(fixed or {})
    if "dtype" in fixed:
        fixed["dtype"] = format_of(fixed["dtype"], "fixed['dtype']").name
    request = CheckRequest(
        operators=definitions_named([operator], limits),
        dtype=dtype if dtype is None or isinstance(dtype, str) else format_of(dtype).name,
        fixed=fixed,
        waived=parse_waivers([waive] if isinstance(waive, str) else waive),
        like=like,
        only=only,
        require_all=require_all,
        seed=seed,
        timeout=timeout,
    )
    report = Session(request).run([_source(implementation, abi, arrays, request)])
    if report.status:
        raise AssertionError(terminal.render(report))


def _source(implementation: Any, abi: str | None, arrays: str, request: CheckRequest) -> Source:
    choose = partial(Choice, abi=abi, arrays=arrays, fixed=request.fixed, assumed=request.assumed)
    if isinstance(implementation, str):
        return choose(implementation)
    if abi is not None:
        raise ValueError(f"abi={abi!r} needs a C symbol, given as 'lib.so:name'")
    name = getattr(implementation, "__qualname__", type(implementation).__name__)
    # CUDA cannot be used in a fork of a process that has started it, so the file is loaded anew.
    if arrays == "torch:cuda" and inspect.isfunction(implementation) and "<" not in name:
        return choose(f"{inspect.getfile(implementation)}:{name}")
    return UserFunction(implementation, name, request.fixed, arrays, request.assumed)
