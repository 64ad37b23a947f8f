"""A layer (convolution, bias, activation, pooling), its data and its float64 answer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

THRESHOLD = 0.25  # of split_relu


@dataclass(frozen=True)
class Layer:
    batch: tuple[int, int, int, int]  # images, channels, height, width
    filters: int
    kernel: int
    activation: str | None = None
    pool: str | None = None
    pool_size: int | None = None
    pool_grid: int | None = None  # 1 or 2, where the peers can split as fastconv does
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    normalize: float | None = None
    dtype: str = "float32"

    def __str__(self) -> str:
        words = ["x".join(map(str, self.batch)), f"{self.filters} {self.kernel}x{self.kernel}"]
        for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1), ("groups", 1)):
            words += [f"{name} {getattr(self, name)}"] * (getattr(self, name) != usual)
        window = f"grid {self.pool_grid}" if self.pool_grid else self.pool_size
        words += [self.normalize and "normalize", self.activation, self.pool and f"{self.pool} {window}"]
        return ", ".join(word for word in words if word) + (", float64" if self.dtype == "float64" else "")

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def maps(self) -> tuple[int, ...]:
        """Height and width before pooling."""
        return tuple((size + 2 * self.padding - self.span) // self.stride + 1 for size in self.batch[2:])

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
        taps = self.batch[1] // self.groups * self.kernel**2
        return 2 * self.outputs * taps * np.dtype(self.dtype).itemsize / 4

    @property
    def geometry(self) -> dict[str, int]:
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
        weight = rng.standard_normal((self.filters, self.batch[1] // self.groups, self.kernel, self.kernel))
        weight *= 2 / math.sqrt(weight[0].size)
        return x, weight.astype(self.dtype), rng.standard_normal(self.filters).astype(self.dtype)

    def reference(
        self, image: np.ndarray, weight: np.ndarray, bias: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """The float64 result for one image and the filters in `rows`, patch by patch."""
        padded = np.pad(image.astype(float), [(0, 0), *[(self.padding, self.padding)] * 2])
        windows = sliding_window_view(padded, (self.span, self.span), axis=(1, 2))
        windows = windows[:, :: self.stride, :: self.stride, :: self.dilation, :: self.dilation]
        if self.normalize:
            centred = windows - windows.mean(axis=(0, 3, 4), keepdims=True)
            windows = centred / np.sqrt(windows.var(axis=(0, 3, 4), ddof=0, keepdims=True) + self.normalize)
        by_group = windows.reshape(self.groups, -1, *windows.shape[1:])
        groups = rows * self.groups // self.filters
        z = np.empty((len(rows), *self.maps))
        for group in set(groups):
            filters = weight[rows[groups == group]].astype(float)
            for y in range(self.maps[0]):  # a row at a time keeps the copied patches small
                z[groups == group, y] = np.tensordot(filters, by_group[group, :, y], [(1, 2, 3), (0, 2, 3)])
        return self.pooled(self.activated(z + bias[rows, None, None]))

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
