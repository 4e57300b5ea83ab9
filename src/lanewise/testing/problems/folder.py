"""Grading a folder of answers against a folder of problems, in a run that can be resumed."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import lanewise
from lanewise.testing.problems.grading import Grading, grade, worst_status
from lanewise.testing.reports.report import printable
from lanewise.testing.running.sandbox import Died, Sandbox
from lanewise.testing.running.trial import describe
from lanewise.testing.session import Progress

_FORMAT, _FORMAT_VERSION = "lanewise-grades", 1
_KERNELBENCH_NAME = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel")
_MOST_REASON = 100
_SECONDS_FOR_A_PROBLEM = 24 * 3600.0
_CODE_SUFFIXES = ".py", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".ptx", ".so", ".dll"


@dataclass
class Gradebook:
    """A result for each answer that is graded so far."""

    grading: Grading
    results: list[dict[str, Any]] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    """The files among the answers that belong to no problem."""
    is_complete: bool = False

    @property
    def status(self) -> int:
        return worst_status([each["status"] for each in self.results])

    def to_json(self) -> str:
        document = {
            "format": _FORMAT,
            "format_version": _FORMAT_VERSION,
            "status": self.status if self.is_complete else None,
            **vars(self),
            "grading": asdict(self.grading),
        }
        return json.dumps(document, indent=1) + "\n"

    def __str__(self) -> str:
        table = [["problem", "answer", "stated shape", "other shapes", "why"]]
        for each in self.results:
            marks = (
                each[key].replace("wrong", "WRONG") for key in ("stated_shape", "other_shapes")
            )
            names = (printable(Path(each[key]).stem) for key in ("problem", "answer"))
            table.append([*names, *marks, printable(each["reason"] or "", _MOST_REASON)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += ["", *(printable(f"{name} matches no problem.") for name in self.unmatched)]
        counts = Counter(each["status"] for each in self.results)
        total = f"{counts[0]:,} right, {counts[1]:,} wrong, {counts[2]:,} could not be judged"
        unanswered = f"; {len(self.unanswered):,} without an answer" if self.unanswered else ""
        return "\n".join([*lines, f"{total}{unanswered} (seed {self.grading.seed})."])


def saved_run(path: Path) -> dict[str, Any]:
    """What an earlier run left in the file, or nothing if the file is something else."""
    try:
        document = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError:
        return {}
    is_ours = isinstance(document, dict) and document.get("format") == _FORMAT
    return document if is_ours and document.get("format_version") == _FORMAT_VERSION else {}


def grade_folder(
    problems: Path,
    answers: Path,
    grading: Grading,
    earlier: dict[str, Any],
    save: Callable[[Gradebook], None],
    progress: Progress,
) -> Gradebook:
    """Keeps each of the `earlier` results whose files and options are unchanged."""
    book = Gradebook(grading)
    pairs = _pairs(problems, answers, book)
    kept = {each["digest"]: each for each in earlier.get("results", ())}
    named = _files_by_name(problems, answers)
    digests = [_digest(_with_named_files(pair, named), grading) for pair in pairs]
    results = {digest: kept[digest] for digest in digests if digest in kept}
    with closing(Sandbox(grading)) as sandbox:
        for done, ((problem, answer), digest) in enumerate(zip(pairs, digests, strict=True)):
            if digest not in results:
                progress(f"{problem.stem} {answer.stem}", done / len(pairs))
                results[digest] = {"digest": digest, **_result(sandbox, problem, answer)}
                book.results = [results[each] for each in digests if each in results]
                save(book)
    book = replace(book, results=[results[each] for each in digests], is_complete=True)
    save(book)
    return book


def _result(sandbox: Sandbox, problem: Path, answer: Path) -> dict[str, Any]:
    """Whatever one problem does, even to its process, the others are still graded."""
    try:
        result = sandbox.run(_SECONDS_FOR_A_PROBLEM, _graded, problem, answer)
    except Died as error:
        result = _unjudged(answer, f"the process that ran the problem {error}")
    return {"problem": str(problem), **result}


def _graded(grading: Grading, problem: Path, answer: Path) -> dict[str, Any]:
    try:
        report = grade(problem, [str(answer)], grading)
    except Exception as error:
        return _unjudged(answer, str(error) if isinstance(error, ValueError) else describe(error))
    return {**report.grades[0], "report": json.loads(report.to_json())}


def _unjudged(answer: Path, reason: str) -> dict[str, Any]:
    marks = dict.fromkeys(("stated_shape", "other_shapes"), "could not be judged")
    return {"answer": str(answer), "status": 2, **marks, "reason": reason, "report": None}


def _files_by_name(*folders: Path) -> dict[str, list[Path]]:
    """The code in the folders, under the word by which a program would import or load each file."""
    named: dict[str, list[Path]] = {}
    for path in sorted({each for folder in folders for each in folder.rglob("*")}):
        if path.suffix in _CODE_SUFFIXES and path.is_file():
            name = path.parent.name if path.stem == "__init__" else path.name
            named.setdefault(re.split(r"\W", name)[0], []).append(path)
    return named


def _with_named_files(files: Sequence[Path], named: dict[str, list[Path]]) -> list[Path]:
    """The files, and all that they may use. A name that is only a coincidence costs a new grade."""
    found = list(files)
    for path in found:
        words = dict.fromkeys(re.findall(r"\w+", path.read_text("utf-8", "replace")))
        meant = (each for word in words for each in named.get(word, ()))
        found += [each for each in meant if each not in found and not _is_a_cousin(each, path)]
    return found


def _is_a_cousin(named: Path, user: Path) -> bool:
    """Whether it only shares the user's name, as when each answer's folder has a kernel.py."""
    return named.name == user.name and named.stem != "__init__"


def _digest(paths: Sequence[Path], grading: Grading) -> str:
    files = [(str(each), each.read_bytes()) for each in paths]
    return hashlib.sha256(repr((files, grading, lanewise.__version__)).encode()).hexdigest()


def _pairs(problems: Path, answers: Path, book: Gradebook) -> list[tuple[Path, Path]]:
    if not answers.is_dir():
        raise ValueError(
            f"--impl {answers} must be a folder of answers, since {problems} is a folder"
        )
    given = _python_files(answers)
    is_inside = answers.resolve() != problems.resolve()
    excluded = {each.resolve() for each in given} if is_inside else set()
    names = {
        each.relative_to(problems).with_suffix(""): each
        for each in _python_files(problems)
        if each.resolve() not in excluded
    }
    answered: dict[Path, list[Path]] = {each: [] for each in names.values()}
    for answer in given:
        problem = next(_problems_of(answer.relative_to(answers).with_suffix(""), names), None)
        if problem is None:
            book.unmatched.append(str(answer))
        else:
            answered[problem].append(answer)
    book.unanswered = [str(problem) for problem, own in answered.items() if not own]
    if len(book.unanswered) == len(answered):
        raise ValueError(
            f"no file in {answers} answers one in {problems}; for NAME.py, an answer is NAME.py, "
            "NAME/any.py or level_L_problem_N_sample_S_kernel.py"
        )
    return [(problem, answer) for problem, own in answered.items() for answer in own]


def _problems_of(answer: Path, problems: dict[Path, Path]) -> Iterator[Path]:
    yield from (problems[name] for name in (answer, answer.parent) if name in problems)
    if match := _KERNELBENCH_NAME.fullmatch(answer.name):
        for name, path in problems.items():
            level = re.fullmatch(r"level(\d+)", path.resolve().parent.name)
            if name.name.startswith(f"{match[2]}_") and (level is None or level[1] == match[1]):
                yield path


def _python_files(folder: Path) -> list[Path]:
    """With numbers in their order, so that 2 comes before 10."""
    files = (each for each in folder.rglob("[!_.]*.py") if each.is_file())
    return sorted(files, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(12), str(each)))
