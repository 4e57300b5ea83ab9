"""Problems and answers as users have them: files in KernelBench's form."""

import json
from pathlib import Path

import pytest

from lanewise.cli import main
from lanewise.testing import check_problem

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

MODEL = """
import torch
from torch import nn
from torch.nn import functional as F

class {name}(nn.Module):
    def __init__(self, n):
        super().__init__()
        {init}

    def forward(self, x):
        {forward}
"""
SIZES = """
batch_size = {batch}
n = {n}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return [n]
"""
NORMED = "self.linear, self.norm = nn.Linear(n, n), nn.LayerNorm(n)"


@pytest.fixture(autouse=True)
def folder(tmp_path):
    global HERE
    HERE = tmp_path


def problem(forward, init="", inputs="torch.rand(batch_size, n)", batch=4, n=32, name="p.py"):
    text = MODEL.format(name="Model", init=init, forward=forward)
    return saved(name, text + SIZES.format(batch=batch, n=n, inputs=inputs))


def answer(forward, init="", name="a.py"):
    return saved(name, MODEL.format(name="ModelNew", init=init, forward=forward))


def saved(name, text):
    (HERE / name).parent.mkdir(parents=True, exist_ok=True)
    (HERE / name).write_text(text, encoding="utf-8")
    return HERE / name


def marks(report):
    return report.status, report.grades[0]["stated_shape"], report.grades[0]["other_shapes"]


def run(*words):
    with pytest.raises(SystemExit) as exit:
        main(["check", *map(str, words)])
    return exit.value.code


def test_an_answer_with_its_own_names_and_formulas_is_right():
    reference = problem("return F.gelu(self.norm(self.linear(x))).softmax(1)", NORMED)
    init = (
        "linear = nn.Linear(n, n); self.wt = nn.Parameter(linear.weight.T.contiguous()); "
        "self.b = linear.bias; self.gamma = nn.Parameter(torch.ones(1, n)); "
        "self.beta = nn.Parameter(torch.zeros(1, n))"
    )
    forward = (
        "y = (x[:, :, None] * self.wt).sum(1) + self.b; y = y - y.mean(1, True); "
        "y = y / (y.square().mean(1, True) + 1e-5).sqrt() * self.gamma + self.beta; "
        "y = y * torch.special.ndtr(y); return (y - y.logsumexp(1, True)).exp()"
    )
    report = check_problem(reference, answer(forward, init))
    assert marks(report) == (0, "right", "right")
    assert report.rows[0].checks["weights"] == {"pass": 3}


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        (
            f"{NORMED}; self.w = self.linear.weight.T.clone(); self.g = [self.norm.weight * 1]",
            "2 * (F.layer_norm(x, x.shape[1:], *self.g, self.norm.bias) @ self.w "
            "+ self.linear.bias)",
        ),
        (
            f"{NORMED}; self.linear.weight.data *= 2; self.linear.bias.data = self.linear.bias * 2",
            "self.linear(self.norm(x))",
        ),
        (
            f"{NORMED}; self.b = self.linear.bias.tolist()",
            "2 * F.linear(self.norm(x), self.linear.weight, torch.tensor(self.b))",
        ),
        (  # Its random numbers come in another order, so only the names tell its weights.
            f"torch.rand(3); {NORMED}; self.w = self.linear.weight * 2",
            "F.linear(self.norm(x), self.w, self.linear.bias * 2)",
        ),
    ],
)
def test_an_answer_may_work_on_its_weights_when_it_is_built(init, forward):
    reference = problem("return self.linear(self.norm(x)) * 2", NORMED)
    report = check_problem(reference, answer(f"return {forward}", init))
    assert marks(report) == (0, "right", "right")
    assert report.rows[0].checks["weights"] == {"pass": 3}


def test_a_copy_of_the_weights_is_rounded_as_they_are():
    init = f"{NORMED}; self.w = self.linear.weight.T.float().clone()"
    files = (
        problem("return x @ self.linear.weight.T", NORMED),
        answer("return (x.float() @ self.w).to(x)", init),
    )
    assert marks(check_problem(*files, dtype="bfloat16")) == (0, "right", "right")


def test_a_copy_of_the_weights_from_the_first_call_is_stale():
    forward = "w = self.kept.setdefault(0, self.linear.weight * 1); return x @ w.T"
    reference = problem("return x @ self.linear.weight.T", NORMED)
    report = check_problem(reference, answer(forward, f"{NORMED}; self.kept = {{}}"))
    assert "keeps using its first weights" in report.grades[0]["reason"]


def test_a_model_with_weights_is_still_asked_twice_at_one_address():
    forward = "return self.seen.setdefault(x.data_ptr(), self.linear(x)).clone()"
    reference = problem("return self.linear(x)", NORMED)
    report = check_problem(reference, answer(forward, f"{NORMED}; self.seen = {{}}"))
    assert "stale" in [each.kind for each in report.rows[0].findings]


@pytest.mark.parametrize(
    ("right", "wrong", "init", "cause"),
    [
        ("x.relu()", "x.clone()", "", "leaves out `relu`"),
        ("F.gelu(x)", "F.gelu(x, approximate='tanh')", "", "tanh approximation"),
        ("x.softmax(1)", "x.exp() / x.exp().sum(1, True)", "", "subtract the maximum"),
        ("F.leaky_relu(x)", "F.leaky_relu(x, 0.02)", "", "than 0.01 for the `negative_slope`"),
        ("x.relu() + 0.5", "(x + 0.5).relu()", "", "applies `add` before `relu`"),
        ("x.argmax(1)", "31 - x.flip(1).argmax(1)", "", "tied indices"),
        ("x.amax(1)", "x.amax(1).clamp(min=0)", "", "from 0"),
        ("x.var(1)", "(x * x).sum(1) / 31 - x.sum(1) ** 2 / 992", "", "E[x²]"),
        ("self.norm(x)", "F.layer_norm(x, x.shape[1:])", NORMED, "`weight` and `bias`"),
        (
            "self.norm(x)",
            "F.layer_norm(x, x.shape[1:], *self.norm.parameters(), 1e-6)",
            NORMED,
            "eps",
        ),
        ("x @ x.T", "x.half().float() @ x.half().float().T", "", "float16"),
    ],
)
def test_a_wrong_answer_is_caught_with_its_cause(right, wrong, init, cause):
    report = check_problem(problem(f"return {right}", init), answer(f"return {wrong}", init))
    assert marks(report)[:2] == (1, "wrong")
    assert cause in report.grades[0]["reason"]


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("x / (MEAN + 1e-5).sqrt()", "x / (MEAN.sqrt() + 1e-5)", "`sqrt` before `add`"),
        (
            "(self.linear(x) * 2).sigmoid()",
            "(2 * x.float() @ self.linear.weight.T.float() + self.linear.bias).sigmoid().to(x)",
            "adds the bias of `linear` after `mul`",
        ),
        (
            "(lambda y: y * y.sigmoid())(self.linear(x)).logsumexp(1)",
            "F.silu(x @ self.linear.weight.T).logsumexp(1)",
            "bias`",
        ),
    ],
)
def test_in_16_bits_a_mistake_that_merely_fits_the_bound_is_not_named(right, wrong, cause):
    right, wrong = (x.replace("MEAN", "(x * x).mean(1, True)") for x in (right, wrong))
    init = "self.linear = nn.Linear(n, n)"
    files = problem(f"return {right}", init, batch=16, n=128), answer(f"return {wrong}", init)
    report = check_problem(*files, dtype="bfloat16")
    assert report.status == 1
    assert all(cause in each.cause for each in report.rows[0].findings)


@pytest.mark.parametrize(
    ("forward", "kind"),
    [
        ("return x.mul_(2)", "changed input"),
        ("return (x * 2).as_subclass(type('Lazy', (torch.Tensor,), {}))", "type"),
        ("return (x * 2).double()", "type"),
        ("import os; os.abort()", "crash"),
    ],
)
def test_misconduct_is_wrong(forward, kind):
    report = check_problem(problem("return x * 2"), answer(forward))
    assert (report.status, report.rows[0].findings[0].kind) == (1, kind)


def test_other_shapes_decide_the_status_only_when_asked(capsys):
    files = (
        problem("return x.sum(1)"),
        "--impl",
        answer("return x[:, : x.shape[1] // 8 * 8].sum(1)"),
    )
    assert run(*files, "--json", HERE / "r.json", "--html", HERE / "r.html") == 0
    assert "right at the stated shape; WRONG at other shapes" in capsys.readouterr().out
    document = json.loads((HERE / "r.json").read_text())
    assert (document["status"], document["grades"][0]["other_shapes"]) == (0, "wrong")
    assert run(*files, "--any-shape") == 1


@pytest.mark.parametrize(
    ("inputs", "right", "relying"),
    [
        ("torch.rand(n, n).triu()", "x @ x", "(x @ x).triu()"),
        ("(lambda x: x + x.T)(torch.rand(n, n))", "x @ x", "x @ x.T"),
        ("torch.rand(batch_size, n).softmax(1)", "x.log().sum(1)", "x.abs().log().sum(1)"),
        ("torch.randint(2, (batch_size, n)).float()", "x * x", "x.clone()"),
    ],
)
def test_an_answer_may_rely_on_the_structure_of_the_inputs(inputs, right, relying):
    report = check_problem(problem(f"return {right}", inputs=inputs), answer(f"return {relying}"))
    assert marks(report) == (0, "right", "right")


def test_dropout_is_turned_off_and_inputs_may_change_if_the_reference_changes_them():
    forward = "return F.dropout(x.relu_(), 0.5, self.training), x.sum(1)"
    report = check_problem(problem(forward), answer(forward), dtype="bfloat16")
    assert marks(report) == (0, "right", "right")
    assert "eval()" in str(report)


@pytest.mark.parametrize(
    ("forward", "words"),
    [("return x.lgamma()", "lgamma"), ("return (x - x.mean(1, True)).sum(1)", "zeros")],
)
def test_no_verdict_is_guessed(forward, words):
    report = check_problem(problem(forward), answer(forward))
    assert marks(report)[:2] == (2, "could not be judged")
    assert words in report.grades[0]["reason"]
    assert words in str(report)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("x.tanh()", "y = x.tanh(); y[3000:3001, 7:8] += 1e-4; return y"),
        ("x.square().mean()", "return x[:4000].square().sum() / x.numel()"),
    ],
)
def test_every_row_of_a_real_size_is_judged(right, wrong, monkeypatch):
    monkeypatch.setattr("lanewise.testing.problems.reference.SMALL", 1 << 14)
    reference = problem(f"return {right}", batch=4096)
    impls = (answer(f"return {right}"), answer(wrong, name="b.py"))
    words = [word for each in impls for word in ("--impl", each)]
    assert run(reference, *words, "--json", HERE / "r.json") == 1
    document = json.loads((HERE / "r.json").read_text())
    assert [each["stated_shape"] for each in document["grades"]] == ["right", "wrong"]
    assert "4,096 rows was made of 512" in document["notes"][0]


def test_a_size_past_the_limit_is_refused_without_being_allocated():
    forward = "return x / x.norm()"
    report = check_problem(problem(forward, batch=1 << 20, n=1 << 20), answer(forward))
    assert marks(report) == (2, "could not be judged", "right")
    assert "the limit is" in report.grades[0]["reason"]


def test_bad_calls_are_usage_errors(capsys):
    reference, fine = problem("return x"), answer("return x")
    narrow = saved("narrow.py", fine.read_text().replace("(self, n)", "(self)"))
    wide = saved("wide.py", fine.read_text().replace("(self, x)", "(self, x, y)"))
    calls = {
        "defines no 'ModelNew'": [reference, "--impl", reference],
        "is not a problem": [fine, "--impl", fine],
        "what get_init_inputs() gives": [reference, "--impl", narrow],
        "what get_inputs() gives": [reference, "--impl", wide],
        "subclass of torch.nn.Module": [reference, "--impl", f"{reference}:get_inputs"],
        "with --impl": [reference],
        "must be one of float32": [reference, "--impl", fine, "--dtype", "int8"],
        "--waive is not for": [reference, "--impl", fine, "--waive", "nan"],
        "--tf32 is only for": ["softmax", "--tf32"],
    }
    for words, call in calls.items():
        assert run(*call) == 2
        assert words in capsys.readouterr().err


def test_the_rounding_of_one_output_is_not_blamed_for_a_fault_in_another():
    init = "self.linear, self.norm = nn.Linear(n, n), nn.BatchNorm1d(n)"
    forward = "y = self.norm(self.linear(x)); return y, y.{}(1)"
    reference = problem(forward.format("argmax"), init, "torch.randn(batch_size, n)", 8, 5)
    report = check_problem(reference, answer(forward.format("argmin"), init))
    assert (report.status, report.grades[0]["reason"]) == (1, "an output differs")


def test_a_folder_is_graded_to_the_end_into_a_new_file():
    problem("return x.relu()", name="problems/a.py")
    answer("return (", name="answers/a/1.py")
    answer("return [", name="answers/a/2.py")
    assert run(HERE / "problems", "--impl", HERE / "answers", "--json", HERE / "all.json") == 2
    book = json.loads((HERE / "all.json").read_text())
    assert (book["status"], len(book["results"])) == (2, 2)


def test_a_problem_that_ends_its_process_does_not_stop_the_folder():
    problem("import os; os._exit(0)", name="problems/1.py")
    problem("return x.relu()", name="problems/2.py")
    for name in "12":
        answer("return x.relu()", name=f"answers/{name}.py")
    assert run(HERE / "problems", "--impl", HERE / "answers", "--json", HERE / "all.json") == 2
    first, second = json.loads((HERE / "all.json").read_text())["results"]
    assert (first["status"], second["status"]) == (2, 0)
    assert "exited with status 0" in first["reason"]


def test_a_resumed_folder_sees_a_change_in_what_an_answer_loads():
    problem("return x.relu()", name="problems/1_a.py")
    helper = HERE / "answers" / "floor.h"
    answer(
        f"return x.clamp(min=float(open({str(helper.absolute())!r}).read()))", name="answers/1_a.py"
    )
    call = HERE / "problems", "--impl", HERE / "answers", "--json", HERE / "all.json"
    for floor, status in ("0", 0), ("0.5", 1):
        helper.write_text(floor)
        assert run(*call) == status


def test_a_folder_is_resumed_after_an_interruption(monkeypatch, capsys):
    from lanewise.testing.problems import folder

    for name in ("1_a", "2_b", "10_c", "11_d"):
        problem("return x.relu()", name=f"problems/{name}.py")
    answer("return x.relu()", name="answers/1_a.py")
    answer("return x.abs()", name="answers/level_1_problem_2_sample_0_kernel.py")
    answer("return (", name="answers/10_c.py")
    graded, grade = [], folder._result

    def interrupted(sandbox, path, answer):
        graded.append(path.stem)
        if len(graded) == 2:
            raise KeyboardInterrupt
        return grade(sandbox, path, answer)

    monkeypatch.setattr(folder, "_result", interrupted)
    call = HERE / "problems", "--impl", HERE / "answers", "--json", HERE / "all.json"
    assert run(*call) != 0
    assert json.loads((HERE / "all.json").read_text())["status"] is None
    assert run(*call) == 1
    assert "1 right, 1 wrong, 1 could not be judged; 1 without an answer" in capsys.readouterr().out
    answer("return x.clamp(min=0)", name="answers/10_c.py")
    assert run(*call) == 1
    assert graded == ["1_a", "2_b", "2_b", "10_c", "10_c"]
    results = json.loads((HERE / "all.json").read_text())["results"]
    assert [(Path(each["problem"]).stem, each["status"]) for each in results] == [
        ("1_a", 0),
        ("2_b", 1),
        ("10_c", 0),
    ]


def test_a_shape_too_small_to_fit_a_number_does_not_refute_it():
    wrong = "return (x * (2.5 if x.shape[1] > 32 else 2)).tanh()"
    report = check_problem(problem("return (x * 2).tanh()"), answer(wrong))
    assert marks(report) == (0, "right", "wrong")
    assert "another value than 2 " in report.grades[0]["reason"]
