"""The activations that the kernels have. src/kernels/math/activation.hpp is the table."""

from __future__ import annotations

from typing import NamedTuple

from fastconv._core.extension import kernels


class Activation(NamedTuple):
    code: int
    costly: bool


ACTIVATIONS: dict[str | None, Activation] = {
    traits["name"].decode() or None: Activation(code, traits["costly"])
    for code, traits in enumerate(kernels.activations())
}
