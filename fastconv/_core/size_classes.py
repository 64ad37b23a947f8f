"""Lets one plan serve many shapes, so that a new shape seldom needs a new plan.

A size class is a range of shapes, named by its largest. A plan is made for that shape, and the kernels cut it
to the arrays at hand. The class depends on the call alone, so the plan and the result's last bits do too.

Lengths are counted from `least`, which gives one output. An axis of just that length keeps it, as does every
axis if one is shorter.
"""

from __future__ import annotations

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels

# Planning takes the same time for any call, so the quicker a call is, the more shapes must share a plan.
_QUARTER_OCTAVES_FROM = 200_000
_EXACT_FROM = 12_000_000


def broad_class(shape: Shape, least: Shape) -> Shape:
    """Whole octaves. They suit every algorithm but the FFT, and show whether that will run."""
    return kernels.round_up_shape(shape, least, 0)


def fft_class(shape: Shape, least: Shape, cycles: float) -> Shape:
    """The class of a call that takes about so many cycles. A large tile wastes much if it fits badly."""
    if cycles > _EXACT_FROM:
        return shape
    return kernels.round_up_shape(shape, least, 0 if cycles < _QUARTER_OCTAVES_FROM else 2)
