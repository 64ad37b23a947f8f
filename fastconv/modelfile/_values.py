"""Python values as JSON. Anything that JSON lacks becomes {kind: content}, and arrays are kept beside it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv.modelfile import _classes, _limits


def encode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # labels from pandas, for one
        return {"objects": encode(value.tolist(), arrays)}
    if isinstance(value, np.ndarray | np.generic):
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": [encode(list(pair), arrays) for pair in value.items()]}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return {"dtype": np.dtype(value).str}
    if isinstance(value, np.random.RandomState):
        return {"random_state": encode(value.get_state(), arrays)}
    name, record = _classes.describe(value)
    return {"object": [name, encode(record, arrays)]}


def decode(
    description: Any, read_array: Callable[[str], np.ndarray], build: Callable[[str, dict[str, Any]], Any]
) -> Any:
    def array(name: str) -> np.ndarray:
        return _limits.check_array(read_array(name))

    # Each kind's content must be of one type: tuple() of an array, say, would take many times its memory.
    builders: dict[str, tuple[type, Callable[[Any], Any]]] = {
        "array": (str, array),
        "scalar": (str, lambda name: array(name)[()]),
        "objects": (list, _object_array),
        "tuple": (list, tuple),
        "dict": (list, dict),
        "dtype": (str, _plain_dtype),
        "random_state": (tuple, _random_state),
        "object": (list, lambda content: build(*content)),
    }

    def value_of(node: Any) -> Any:
        if isinstance(node, list):
            return [value_of(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        expected, builder = builders[kind]
        if type(content := value_of(content)) is not expected:
            raise ValueError(f"{kind!r} is followed by a {type(content).__name__}")
        return builder(content)

    return value_of(description)


def _object_array(items: list[Any]) -> np.ndarray:
    def check(item: Any) -> None:
        if isinstance(item, list | tuple):
            for inner in item:
                check(inner)
        elif hasattr(item, "__len__") and not isinstance(item, str | bytes | dict):
            raise ValueError(f"an array of objects holds a {type(item).__name__}")

    check(items)
    return np.array(items, dtype=object)


def _plain_dtype(text: str) -> np.dtype:
    if len(text) > 16 or (dtype := np.dtype(text)).kind == "V":
        raise ValueError(f"{text[:20]!r} is no plain type")
    return dtype


def _random_state(state: tuple) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator
