"""A layer (convolution, bias, activation, pooling), its data and its float64 answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.case import error_against

THRESHOLD = 0.25  # of split_relu
COPIED = 500_000  # values of patches that the reference copies at a time


def channels_last(batch: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(batch, 1, -1))


def channels_last_view(batch: np.ndarray) -> np.ndarray:
    """The same shape, with the channels last in memory."""
    return np.moveaxis(channels_last(batch), -1, 1)


def _spread_over(count: int, samples: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, samples).astype(int))


@dataclass(frozen=True)
class Layer:
    batch: tuple[int, ...]  # images, channels, then one to three sides
    filters: int
    kernel: int | tuple[int, ...]
    activation: str | None = None
    pool: str | None = None
    pool_size: int | None = None
    pool_grid: int | None = None  # 1 or 2, where the peers can split as fastconv does
    stride: int = 1
    padding: int | tuple[int, ...] = 0
    dilation: int = 1
    groups: int = 1
    normalize: float | None = None
    dtype: str = "float32"

    def __str__(self) -> str:
        taps = "x".join(map(str, self.taps)) if self.axes > 1 else f"of {self.taps[0]} taps"
        words = ["x".join(map(str, self.batch)), f"{self.filters} {taps}"]
        for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1), ("groups", 1)):
            words += [f"{name} {getattr(self, name)}"] * (getattr(self, name) != usual)
        window = f"grid {self.pool_grid}" if self.pool_grid else self.pool_size
        words += [self.normalize and "normalize", self.activation, self.pool and f"{self.pool} {window}"]
        return ", ".join(word for word in words if word) + (", float64" if self.dtype == "float64" else "")

    @property
    def axes(self) -> int:
        return len(self.batch) - 2

    def _on_each_axis(self, value: int | tuple[int, ...]) -> tuple[int, ...]:
        return value if isinstance(value, tuple) else (value,) * self.axes

    @property
    def taps(self) -> tuple[int, ...]:
        return self._on_each_axis(self.kernel)

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple(self.dilation * (taps - 1) + 1 for taps in self.taps)

    @property
    def maps(self) -> tuple[int, ...]:
        """The sides before pooling."""
        axes = zip(self.batch[2:], self._on_each_axis(self.padding), self.spans, strict=True)
        return tuple((side + 2 * padding - span) // self.stride + 1 for side, padding, span in axes)

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(
            math.ceil(size / self.pool_grid) if self.pool_grid else self.pool_size for size in self.maps
        )

    @property
    def outputs(self) -> int:
        return self.batch[0] * self.filters * math.prod(self.maps)

    @property
    def flops(self) -> float:
        taps = self.batch[1] // self.groups * math.prod(self.taps)
        return 2 * self.outputs * taps * np.dtype(self.dtype).itemsize / 4

    @property
    def geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of conv2d and FilterBank."""
        names = ("activation", "pool", "pool_size", "pool_grid", "normalize")
        options = {name: getattr(self, name) for name in names if getattr(self, name)}
        return self.geometry | options | ({"threshold": THRESHOLD} if self.activation == "split_relu" else {})

    def data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Images in [0, 1] that uint8 holds exactly, filters and biases."""
        rng = np.random.default_rng(0)
        x = rng.integers(0, 256, self.batch, np.uint8).astype(self.dtype) / 255
        weight = rng.standard_normal((self.filters, self.batch[1] // self.groups, *self.taps))
        weight *= 2 / math.sqrt(weight[0].size)
        return x, weight.astype(self.dtype), rng.standard_normal(self.filters).astype(self.dtype)

    def reference(
        self,
        image: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray,
        rows: np.ndarray,
        lines: np.ndarray | None = None,
    ) -> np.ndarray:
        """The float64 result for one image, the filters in `rows` and the `lines` of the first axis."""
        axes, lines = range(1, self.axes + 1), np.arange(self.maps[0]) if lines is None else lines
        padded = np.pad(image.astype(float), [(0, 0), *((n, n) for n in self._on_each_axis(self.padding))])
        steps = [np.s_[:: self.stride]] * self.axes + [np.s_[:: self.dilation]] * self.axes
        windows = sliding_window_view(padded, self.spans, axis=tuple(axes))[(slice(None), *steps)]
        by_group, groups = np.split(windows, self.groups), rows * self.groups // self.filters
        within, z = (0, *range(-self.axes, 0)), np.empty((len(rows), len(lines), *self.maps[1:]))
        step = max(1, COPIED // by_group[0][:, 0].size)
        for group, start in product(set(groups), range(0, len(lines), step)):
            patches = by_group[group][:, lines[start : start + step]]
            if self.normalize:
                patches -= patches.mean(within, keepdims=True)
                patches /= np.sqrt(patches.var(within, keepdims=True) + self.normalize)
            filters = weight[rows[groups == group]].astype(float)
            z[groups == group, start : start + step] = np.tensordot(
                filters, patches, [(1, *within[1:]), within]
            )
        return self.pooled(self.activated(z + np.expand_dims(bias[rows], tuple(axes))))

    def error(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> Callable[[Any], float]:
        """The last image and a spread of filters and lines show a wrong result at a fraction of the cost."""
        rows = _spread_over(self.filters, 12)
        maps = np.concatenate([rows, rows + self.filters]) if self.activation == "split_relu" else rows
        lines = None if self.pool else _spread_over(self.maps[0], (500, 12, 3)[self.axes - 1])
        part = maps if self.pool else (maps[:, None], lines)
        check = cache(lambda: error_against(self.reference(x[-1], weight, bias, rows, lines), part))
        return lambda result: check()(result[-1])

    def activated(self, z: np.ndarray) -> np.ndarray:
        if self.activation == "split_relu":
            return np.maximum(np.concatenate([z, -z]) - THRESHOLD, 0)
        functions = {"sigmoid": lambda z: 1 / (1 + np.exp(-z)), "tanh": np.tanh, "relu": lambda z: z.clip(0)}
        return functions[self.activation](z) if self.activation else z

    def pooled(self, maps: np.ndarray) -> np.ndarray:
        if not self.pool:
            return maps
        for axis, window in enumerate(self.window, 1):
            count = self.pool_grid or maps.shape[axis] // window
            regions = np.split(maps, window * np.arange(1, count + 1), axis)[:-1]
            maps = np.stack([getattr(region, self.pool)(axis) for region in regions], axis)
        return maps
