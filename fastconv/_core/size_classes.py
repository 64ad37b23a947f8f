"""Lets one plan serve many shapes, so that a new shape seldom needs a new plan.

A size class is a range of shapes, named by its largest. A plan is made for that shape, and the kernels cut it
to the arrays at hand. The class depends on the call alone, so the plan and the result's last bits do too.

Lengths are counted from `least`, which gives one output. An axis of just that length keeps it, as does every
axis if one is shorter.
"""

from __future__ import annotations

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels

# Planning takes the same time for any call, and is a small share of only a long one.
_HALF_OCTAVES_FROM, _QUARTER_OCTAVES_FROM = 1_000_000, 6_000_000  # cycles
_SHORT_ROWS_FROM = 30_000  # cycles
_EIGHTH_OCTAVES_FROM, _EXACT_FROM = 2_000_000, 12_000_000  # cycles


def broad_class(shape: Shape, least: Shape) -> Shape:
    """Whole octaves. They suit a short call, and show which algorithm will run, and for how long."""
    return kernels.round_up_shape(shape, least, 0)


def narrow_class(shape: Shape, least: Shape, cycles: float) -> Shape:
    """The class of a call that takes about so many cycles, by any other algorithm than the FFT."""
    bits = 2 if cycles > _QUARTER_OCTAVES_FROM else 1 if cycles > _HALF_OCTAVES_FROM else 0
    return kernels.round_up_shape(shape, least, bits)


def short_row_class(shape: Shape, least: Shape, cycles: float) -> Shape:
    """The same, where the lanes would run along rows of a few vectors.

    A class's longest row fills them best, and would win for rows that other lanes take much sooner.
    """
    narrow = narrow_class(shape, least, cycles)
    return (
        (*narrow[:-1], kernels.round_up_shape(shape, least, 2)[-1]) if cycles > _SHORT_ROWS_FROM else narrow
    )


def fft_class(shape: Shape, least: Shape, cycles: float, windows: Shape | None = None) -> Shape:
    """The class of a call that takes about so many cycles. A large tile wastes much if it fits badly.

    Give the lengths of the `windows` if padding makes `least` shorter than they are.
    """
    if cycles > _EXACT_FROM:
        return shape
    bits, ones = 3 if cycles > _EIGHTH_OCTAVES_FROM else 2, (1,) * len(shape)
    # Counted from zero too, so that the round sizes that people favour are classes of their own.
    fine = map(min, kernels.round_up_shape(shape, least, bits), kernels.round_up_shape(shape, ones, bits))
    # A length of many windows is cut into many tiles, whatever it is.
    axes = zip(fine, broad_class(shape, least), windows or least, strict=True)
    return tuple([close if close < 24 * window + 48 else broad for close, broad, window in axes])
