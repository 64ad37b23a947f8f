"""Each module here lists its suites in SUITES, and imports optional peers only inside its trials."""

import pkgutil
from functools import cache
from importlib import import_module

from benchmarks.case import Suite

AREAS = {  # the headings of the summary, with their modules
    "Layers": ["layers"],
    "Pooling": ["pooling"],
    "Gradients and training": ["gradients", "networks", "learning"],
    "Whole programs and networks": ["programs", "torch_models"],
    "Convolving one image or signal": ["dropins"],
    "Other filters": ["linear_filters", "rank_filters", "fir_filters"],
    "Hard inputs": ["cliffs", "uneven"],
    "Scaling and call overhead": ["scaling"],
}


@cache
def areas() -> dict[str, list[Suite]]:
    placed = {name for names in AREAS.values() for name in names}
    others = sorted({module.name for module in pkgutil.iter_modules(__path__)} - placed)
    return {
        area: [suite for name in names for suite in import_module(f"{__name__}.{name}").SUITES]
        for area, names in (AREAS | {"Others": others}).items()
    }


def all_suites() -> list[Suite]:
    return [suite for suites in areas().values() for suite in suites]


def suite_named(name: str) -> Suite:
    return next(suite for suite in all_suites() if suite.name == name)
