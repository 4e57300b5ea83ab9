"""Finding what a user names as `file.py:name` or `module:name`."""

from __future__ import annotations

import importlib.util
import sys
from functools import cache, reduce
from pathlib import Path
from typing import Any

from lanewise.ops.registry import OPERATORS, is_fused, operator_of


def resolve(reference: str) -> Any:
    """The object that `file.py:name` or `module:name` names."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"{reference}: there is no file {source}")
    try:
        module = _import(source)
    except (Exception, SystemExit) as error:
        raise ValueError(f"{source} cannot be loaded: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ValueError(f"{reference}: {source} defines no {name!r}") from None


@cache
def fused_function(reference: str) -> Any:
    """The fused function that `file.py:name` or `module:name` names, or None if it is not one."""
    found = resolve(reference) if ":" in reference else None
    return found if is_fused(found) else None


def registered_name(text: str, found: object) -> str:
    """The name of the declared operator that was found at `text`."""
    declaration = operator_of(found)
    if declaration is None:
        raise ValueError(
            f"{text} is not a declared operator or a fused function; to check or time a plain "
            "function, give it as --impl"
        )
    if OPERATORS[declaration.name] is not declaration:
        raise ValueError(f"{text}: another operator is called {declaration.name}; rename yours")
    return declaration.name


def _import(source: str) -> object:
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).resolve()
    spec = importlib.util.spec_from_file_location(f"_checked_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(path.parent))  # It finds its neighbours, as a script does.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
