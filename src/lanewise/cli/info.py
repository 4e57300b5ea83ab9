"""`lanewise info`."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from importlib import metadata

import llvmlite.binding
import typer

import lanewise
from lanewise.cli.options import refusing_bad_calls
from lanewise.peers import PEERS, Choice, install_command
from lanewise.peers.base import NotInstalled
from lanewise.runtime.backend import backend_of
from lanewise.runtime.selection import target_for
from lanewise.system.machine import processor_name
from lanewise.targets import TARGETS, cache


def info() -> None:
    """Show the targets, threads, versions and peers that this machine has."""
    with refusing_bad_calls():
        sections = {
            "Lanewise": dict(_installation()),
            "Targets": {name: _target_state(name) for name in TARGETS},
            "Peers": dict(_peers()),
        }
    for title, facts in sections.items():
        typer.echo(title)
        for name, fact in facts.items():
            typer.echo(f"  {name:12} {fact}")


def _installation() -> Iterator[tuple[str, str]]:
    yield "version", lanewise.__version__
    yield "processor", f"{processor_name()} ({platform.machine()})"
    yield "system", f"{platform.system()} {platform.release()}"
    yield "threads", str(lanewise.get_num_threads())
    yield "cache", cache.describe()
    yield "python", platform.python_version()
    llvm = ".".join(map(str, llvmlite.binding.llvm_version_info))
    yield "llvmlite", f"{llvmlite.__version__} (LLVM {llvm})"


def _target_state(name: str) -> str:
    target = TARGETS[name]
    if reason := backend_of(target).unavailable(target):
        return f"not usable: {' '.join(reason.split())}"
    return "usable, the default" if target is target_for("cpu") else "usable"


def _peers() -> Iterator[tuple[str, str]]:
    """Read from what is installed: importing the peers would take many seconds."""
    distributions = metadata.packages_distributions()
    for name, modules in PEERS.items():
        if missing := [module for module in modules if module not in distributions]:
            yield name, f"not installed: {install_command(missing)}"
        elif not modules:  # It is a C library, which loads quickly.
            try:
                yield name, Choice(name).load().version
            except NotInstalled as error:
                yield name, str(error).removeprefix(f"{name} is ")
        else:
            first, *rest = (distributions[module][0] for module in modules)
            others = (f"with {each} {metadata.version(each)}" for each in rest)
            yield name, " ".join([metadata.version(first), *others])
