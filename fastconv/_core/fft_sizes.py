"""The lengths that the FFT takes, and the cheapest passes for each."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

# The butterflies that the kernels have, with the measured cycles that each takes for a point.
_RADICES = {1: 2.0, 2: 2.2, 3: 2.8, 4: 2.4, 5: 3.4, 6: 3.0, 7: 4.0, 8: 3.1, 9: 4.2, 10: 3.9, 12: 3.7}
_TWIDDLE_CYCLES = 1.2
_PASS_CYCLES = 14.0  # calls and loop ends
MOST_PASSES = 5
LARGEST = 12**MOST_PASSES


class Transform(NamedTuple):
    size: int
    radices: tuple[int, ...] = ()  # ascending; at least two, for an FFT
    cycles: float = 0.0  # for one line of vectors


def _priced(radices: tuple[int, ...], registers: int) -> Transform:
    size = math.prod(radices)
    spilled = sum([max(0, 2 * radix + 2 - registers) for radix in radices])
    twiddled = 0 if math.lcm(*radices) == size else len(radices) - 1
    per_point = sum(map(_RADICES.__getitem__, radices)) + 0.25 * spilled + twiddled * _TWIDDLE_CYCLES
    return Transform(size, radices, size * per_point + len(radices) * _PASS_CYCLES)


@functools.cache
def transform(size: int, registers: int) -> Transform | None:
    """None if no few enough butterflies multiply to this size."""
    choices: list[tuple[int, ...]] = [
        (a, size // a) for a in _RADICES if size / a in _RADICES and a * a <= size
    ]
    for radix in () if choices else _RADICES:
        rest = radix > 1 and size % radix == 0 and transform(size // radix, registers)
        if rest and len(rest.radices) < MOST_PASSES:
            choices.append(tuple(sorted((*rest.radices, radix))))
    return min(
        (_priced(radices, registers) for radices in set(choices)), key=lambda t: (t.cycles, t), default=None
    )


@functools.cache
def smooth_sizes(multiple: int = 1) -> list[int]:
    """The multiples of a power of two that have no prime factor above 7, in order."""
    sizes = [multiple]
    for prime, most in (7, 2), (5, 3), (3, 4), (2, 18):
        sizes = [size * prime**power for size in sizes for power in range(most + 1)]
    return sorted(size for size in sizes if size <= LARGEST)
