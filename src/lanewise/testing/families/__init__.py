"""One module for each family of operators: its cases, mistakes, conventions and benchmark.

Every module or package in this folder is a family, and lists its operators in `DEFINITIONS`.
Nothing else has to name it.
"""

import importlib
import pkgutil

from lanewise.testing.definition.cases import Definition


def _discover() -> dict[str, Definition]:
    definitions: list[Definition] = []
    for module in pkgutil.iter_modules(__path__):
        definitions += importlib.import_module(f"{__name__}.{module.name}").DEFINITIONS
    definitions.sort(key=lambda definition: definition.position)
    return {definition.name: definition for definition in definitions}


DEFINITIONS = _discover()
