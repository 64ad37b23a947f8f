"""Plain NumPy pooling, and the Hypothesis strategies that the pooling tests share."""

import itertools
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from hypothesis import strategies as st

TYPES = ["f4", "f4", "f4", "f8", "f8", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "?"]
VIEWS = [
    "dense",
    "dense",
    "dense",
    "fortran",
    "last",
    "reversed",
    "spaced",
    "cropped",
    "swapped",
    "misaligned",
]


def random_array(seed, shape, dtype, special=False):
    """Signed values over the type's whole range. `special` adds ties, and NaNs and infinities to floats."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    if dtype.kind != "f":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    x = rng.standard_normal(shape).astype(dtype)
    if special:
        x = np.round(x, out=x)
        for value in (np.nan, -np.nan, np.inf, -np.inf):
            x[rng.random(shape) < 0.01] = value
    return x


def stored_as(x, view):
    """The same values, laid out in memory in another way."""
    if view == "fortran":
        return np.array(x, order="F")
    if view == "last" and x.ndim > 2:
        return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    if view == "reversed":
        return np.flip(np.flip(x).copy())
    if view in ("spaced", "cropped"):
        room = np.ones((*x.shape[:-1], 2 * x.shape[-1] + 1), x.dtype)
        part = room[..., 1::2] if view == "spaced" else room[..., 1 : x.shape[-1] + 1]
    elif view == "misaligned":
        part = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    else:
        return x.astype(x.dtype.newbyteorder()) if view == "swapped" else x
    part[...] = x
    return part


@dataclass(frozen=True)
class Case:
    shape: tuple
    kernel: tuple
    stride: tuple
    padding: tuple
    dilation: tuple
    ceil_mode: bool = False

    @property
    def arguments(self):
        return self.kernel, self.stride, self.padding

    def pairs(self):
        if self.padding != "same":
            return [pad if isinstance(pad, tuple) else (pad, pad) for pad in self.padding]
        sizes, strides = np.array(self.shape[2:]), np.array(self.stride)
        last_taps = (sizes - 1) // strides * strides + (np.array(self.kernel) - 1) * self.dilation
        return [(total // 2, (total + 1) // 2) for total in np.maximum(last_taps + 1 - sizes, 0)]

    def axes(self):
        return zip(self.shape[2:], self.kernel, self.stride, self.pairs(), self.dilation, strict=True)

    def positions(self):
        """For each axis, the (output, tap) table of positions."""
        tables = []
        for size, kernel, stride, (before, after), dilation in self.axes():
            last_start = size + after - (kernel - 1) * dilation - 1 + (stride - 1) * self.ceil_mode
            starts = np.arange(-before, min(last_start + 1, size), stride)
            tables.append(starts[:, None] + np.arange(kernel) * dilation)
        return tables

    def is_valid(self):
        tables = zip(self.positions(), self.shape[2:], strict=True)
        return all(len(table) and ((table >= 0) & (table < n)).any(1).all() for table, n in tables)

    def taps(self):
        """Yield, for each tap in order, each window's flat index and whether it is in the data or padding."""
        sizes = self.shape[2:]
        for columns in itertools.product(*(table.T for table in self.positions())):
            grid = np.meshgrid(*columns, indexing="ij")
            inside = np.all([(g >= 0) & (g < n) for g, n in zip(grid, sizes, strict=True)], 0)
            padded = np.all([g < n + p for g, n, (_, p) in zip(grid, sizes, self.pairs(), strict=True)], 0)
            yield np.ravel_multi_index(grid, sizes, mode="clip"), inside, padded


@st.composite
def cases(draw, axes=(1, 2, 2, 2, 3), dilated=False, any_padding=False):
    count = draw(st.sampled_from(axes))
    # Hypothesis favours small and repeated numbers, and the kernels' branches lie all over these ranges.
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    sizes = rng.integers(1, [None, 300, 70, 14][count], count)
    kernel = rng.integers(1, rng.choice([4, 4, [None, 120, 18, 8][count]]) + 1, count)
    if rng.random() < 0.2:
        kernel[:] = 2
    stride = [kernel, kernel, kernel**0, kernel**0 * 2, rng.integers(1, kernel + 3)][rng.integers(5)]
    padding = rng.integers(0, kernel // 2 + 1) * rng.integers(2)
    dilation = rng.integers(1, 4 if dilated and rng.random() < 0.3 else 2, count)
    sizes = np.maximum(sizes, (kernel - 1) * dilation + 1 - 2 * padding)
    if rng.random() < 0.3:
        sizes = np.maximum(sizes // kernel // rng.integers(1, 9), 1) * kernel * dilation
    shape = (rng.integers(1, 4), rng.choice([1, 2, 3, 5, 8, 16, 17, 40]), *sizes)
    parts = (shape, kernel, stride, padding, dilation)
    case = Case(*(tuple(map(int, part)) for part in parts), bool(rng.random() < 0.3))
    if any_padding and rng.random() < 0.5:
        pairs = rng.integers(0, (kernel - 1) * dilation + 1, (2, count)).T.tolist()
        sizes = rng.integers(1, sizes + 1) if rng.random() < 0.5 else sizes  # even less than a window
        padding = "same" if rng.random() < 0.3 else tuple(map(tuple, pairs))
        case = replace(case, shape=case.shape[:2] + tuple(sizes.tolist()), padding=padding)
    return case if case.is_valid() else draw(cases(axes, dilated, any_padding))


def max_pool(x, case):
    flat, best, where = x.reshape(*x.shape[:2], -1), None, None
    for index, inside, _ in case.taps():
        value = flat[:, :, index]
        if best is None:
            best, where = value, np.full(value.shape, -1)
        wins = inside & ((where < 0) | (value > best) | (value != value))
        best, where = np.where(wins, value, best), np.where(wins, index, where)
    return best, where


def divisors(case, count_include_pad=True, divisor_override=None):
    return divisor_override or sum(
        1 * (padded if count_include_pad else inside) for _, inside, padded in case.taps()
    )


def avg_pool(x, case, *options):
    flat = x.reshape(*x.shape[:2], -1).astype(np.longdouble)
    with np.errstate(invalid="ignore"):
        return sum(np.where(inside, flat[:, :, i], 0) for i, inside, _ in case.taps()) / divisors(
            case, *options
        )


@cache
def remembered_results(case):
    """Maxima, their indices, and means without the padding, for the float32 array of seed 0."""
    x = random_array(0, case.shape, "f4")
    return *max_pool(x, case), avg_pool(x, case, False).astype(np.float64)


def scatter(values, indices, shape):
    total = np.zeros((*shape[:2], np.prod(shape[2:])))
    images, channels = np.indices(values.shape)[:2]
    np.add.at(total, (images, channels, indices), values)
    return total.reshape(shape)


def assert_close(actual, expected, scale):
    """The library's accuracy contract; `scale` bounds the sum of the terms' magnitudes."""
    assert actual.shape == expected.shape
    tolerance = (4e-6 if actual.dtype == np.float32 else 1e-14) * scale
    np.testing.assert_allclose(actual, np.asarray(expected, np.float64), rtol=0, atol=tolerance)


def largest(x):
    return float(np.abs(x[np.isfinite(x)].astype(np.float64)).max(initial=0))


def to_layout(x, last):
    return np.moveaxis(x, 1, -1).copy() if last else x


def from_layout(y, last):
    return np.moveaxis(y, -1, 1) if last else y
