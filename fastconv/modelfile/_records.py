"""What the records of all classes share."""

import inspect
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

Record = dict[str, Any]


class Kind(NamedTuple):
    describe: Callable[[type, dict[str, Any]], Record]  # from a class and an object's attributes
    build: Callable[[type, Record], Any]


@cache
def parameters(cls: type) -> dict[str, Any]:
    """The constructor's parameters, with their defaults."""
    return {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}


def other_attributes(attributes: dict[str, Any], covered: Collection[str]) -> dict[str, Any]:
    """The remaining public ones, such as a count of iterations or a user's own note."""
    return {key: value for key, value in attributes.items() if key not in covered and not key.startswith("_")}


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """A file never replaces a method, a property or anything private."""
    for key, item in attributes.items():
        if not key.startswith("_") and not hasattr(type(value), key):
            setattr(value, key, item)
