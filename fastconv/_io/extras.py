"""Errors that say which optional extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of an optional feature, so that a missing package names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "fastconv").partition(".")[0]
        if package == "fastconv":
            raise
        raise ModuleNotFoundError(
            f'{feature} needs {package}, from the "{extra}" extra: pip install "fastconv[{extra}]"',
            name=package,
        ) from error
