"""Each module here lists its suites in SUITES, and imports optional peers only inside its trials."""

import pkgutil
from importlib import import_module

from benchmarks.case import Suite


def all_suites() -> list[Suite]:
    names = sorted(
        (module.name for module in pkgutil.iter_modules(__path__)), key=lambda name: name != "layers"
    )
    return [suite for name in names for suite in import_module(f"{__name__}.{name}").SUITES]
