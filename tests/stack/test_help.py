"""`--help` explains every command, argument and option."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest
import typer

from lanewise.cli import COMMANDS, main


def shown(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main([*arguments, "--help"])
    assert exit.value.code == 0
    return re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)


def test_the_overview_lists_the_commands_and_exit_statuses(capsys):
    text = shown(capsys)
    assert [word for word in (*COMMANDS, "Exit status") if word not in text] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command(capsys, name):
    function, app = (
        getattr(importlib.import_module(f"lanewise.cli.{name}"), name),
        typer.Typer(add_completion=False),
    )
    app.command(name)(function)
    parameters, text = typer.main.get_command(app).params, shown(capsys, name)
    assert " ".join(inspect.getdoc(function).split()[:3]) in text
    assert [parameter.name for parameter in parameters if not parameter.help] == []
    flags = [flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")]
    assert [flag for flag in flags if flag not in text] == []


def test_the_list_of_commands_imports_none_of_them():
    script = """
import atexit, sys, lanewise.cli
atexit.register(lambda: print("loaded:", *{"numpy", "llvmlite"} & set(sys.modules)))
lanewise.cli.main(["--help"])
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert child.stdout.splitlines()[-1] == "loaded:"


def test_the_function_targets_is_not_hidden_by_the_package_of_its_name():
    script = "import lanewise.targets.cuda, lanewise as lw; assert 'scalar' in lw.targets()"
    subprocess.run([sys.executable, "-c", script], check=True)
