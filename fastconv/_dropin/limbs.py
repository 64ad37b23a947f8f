"""Exact sums of integers, through transforms in float64.

Rounding recovers a transform's exact sums only while they are small. Larger values are split into limbs, a
few bits each, whose sums are exact and are then shifted and added, wrapping as integers do.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastconv._core.dtypes import FLOAT64
from fastconv._dropin.correlation import Run

# A transform's error is below 1e-14 of sum(|w|) * max(|x|), which must stay well under a half.
_EXACT_BITS = 44


class Split(NamedTuple):
    """An operand as `limbs` digits of so many bits. The last one has the sign, and all that is left."""

    limbs: int
    bits: int

    def parts(self, array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each limb, after the shift that it needs."""
        for limb in range(self.limbs - 1):
            yield limb * self.bits, (array >> limb * self.bits if limb else array) & ((1 << self.bits) - 1)
        shift = (self.limbs - 1) * self.bits
        yield shift, array >> shift if shift else array


def _bits(array: np.ndarray) -> int:
    return max(int(array.max()), -int(array.min())).bit_length()


def splits(x: np.ndarray, weight: np.ndarray) -> tuple[Split, Split]:
    """Those that need the fewest transforms."""
    gain = int(np.abs(weight, dtype=FLOAT64).sum()).bit_length()
    whole = Split(1, 64)
    if gain + 8 * x.itemsize <= _EXACT_BITS or gain + (x_bits := _bits(x)) <= _EXACT_BITS:
        return whole, whole
    options, weight_bits = [], _bits(weight)
    for limbs in range(1, weight_bits + 1):
        bits = -(-weight_bits // limbs)
        room = _EXACT_BITS - (gain if limbs == 1 else bits + weight.size.bit_length())
        if room > 0:
            options.append((Split(max(-(-x_bits // room), 1), room), Split(-(-weight_bits // bits), bits)))
    return min(options, key=lambda pair: pair[0].limbs * pair[1].limbs, default=(whole, whole))


def sum_by_limbs(
    transform: Run,
    x: np.ndarray,
    weight: np.ndarray,
    out: np.ndarray,
    threads: int,
    split: tuple[Split, Split],
) -> None:
    total = out if out.itemsize == 8 else np.empty(out.shape, np.int64)
    sums = np.empty(out.shape, total.dtype)
    for (x_shift, x_limb), (shift, limb) in itertools.product(split[0].parts(x), split[1].parts(weight)):
        if x_shift + shift == 0:  # the first pair
            transform(x_limb, limb, total, threads, None)
        elif x_shift + shift < 8 * out.itemsize:  # the others have left the result's bits
            transform(x_limb, limb, sums, threads, None)
            sums <<= x_shift + shift
            total += sums
    if total is not out:
        np.copyto(out, total, casting="unsafe")
