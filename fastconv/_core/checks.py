"""Checks on the arguments that are not arrays. Each returns a plain value, which can key a cache."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.extension import kernels

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

# Kernel sizes, strides, dilations and paddings stop here, so that products of two fit in 64 bits.
MAX_EXTENT = 2**31 - 1

# The names of each layout for one, two and three spatial axes, and whether it has channels last.
_LAYOUTS = {name: name[-1] == "C" for name in ("NCW", "NCL", "NCHW", "NCDHW", "NWC", "NLC", "NHWC", "NDHWC")}
# Whether raw arguments can key a typed cache: a tensor can change, and (2.0,) equals (2,).
are_plain = kernels.are_plain


def plain_values(value: Any) -> Any:
    """A snapshot with tuples for lists and arrays, and Python's numbers for NumPy's and for tensors."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (tuple, list)):
        return tuple(map(plain_values, value))
    return operator.index(value) if hasattr(value, "__index__") and type(value) is not bool else value


def is_channels_last(layout: str) -> bool:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise ValueError(f'layout must be "NCHW" or "NHWC", not {layout!r}')
    return _LAYOUTS[layout]


def integer(value: Any, name: str, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= MAX_EXTENT:
        raise ValueError(f"{name} must be between {least} and {MAX_EXTENT}, not {number}")
    return number


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def per_axis(value: Any, axes: int, name: str, least: int = 1) -> tuple[int, ...]:
    """One integer for each axis, from one for all of them or a sequence."""
    if not is_sequence(value):
        return (integer(value, name, least),) * axes
    if len(value) not in (1, axes):
        raise ValueError(f"{name} must be one integer or {axes} of them, not {value!r}")
    return tuple([integer(v, name, least) for v in value]) * (axes // len(value))


def padding_pairs(padding: Any, axes: int) -> tuple[tuple[int, int], ...] | None:
    """The padding before and after each axis, or None for "same"."""
    if isinstance(padding, str):
        return None if choice(padding, ("valid", "same"), "a named padding") == "same" else ((0, 0),) * axes
    if not is_sequence(padding):
        return ((integer(padding, "padding", least=0),) * 2,) * axes
    entries = list(padding)
    if axes == 1 and len(entries) == 2:
        entries = [entries]
    if len(entries) not in (1, axes):
        raise ValueError(f"padding must have one entry, or one for each of {axes} axes, not {padding!r}")
    pairs = [per_axis(entry, 2, "padding", least=0) for entry in entries]
    return tuple((before, after) for before, after in pairs) * (axes // len(entries))


def choice(value: Any, choices: tuple[str | None, ...], name: str) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def finite(value: Any, name: str) -> float:
    if type(value) is not float:
        value = plain_values(value)
    if not isinstance(value, (float, numbers.Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return float(value)
