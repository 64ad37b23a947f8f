"""From scaled images to their rows of features: the pooled responses, and what is added to them."""

from typing import NamedTuple

import numpy as np

import fastconv as fc


def feature_count(bank: fc.FilterBank, image_shape: tuple[int, int, int], band_statistics: bool) -> int:
    layout, sizes = bank.options["layout"], dict(zip("NHWC", (1, *image_shape), strict=True))
    pooled = dict(zip(layout, bank.explain([sizes[axis] for axis in layout]).out_shape, strict=True))
    return pooled["H"] * pooled["W"] * (pooled["C"] + (3 * sizes["C"] if band_statistics else 0))


class Summariser(NamedTuple):
    """The fields are `ConvFeatures`'s settings."""

    bank: fc.FilterBank
    mirror: bool
    sqrt: bool
    context: float
    band_statistics: bool

    def __call__(self, batch: np.ndarray, workers: int | None = None) -> np.ndarray:
        layout = self.bank.options["layout"]
        regions, bands = (layout.index("H"), layout.index("W")), layout.index("C")
        views = (batch, np.flip(batch, regions[1])) if self.mirror else (batch,)
        pooled = _mean([self.bank(view, workers=workers) for view in views])
        if self.sqrt:
            pooled = np.copysign(np.sqrt(np.abs(pooled)), pooled)
        if self.band_statistics:
            grid = {axis: pooled.shape[axis] for axis in regions}
            pooled = np.concatenate(
                [pooled, _mean([_statistics(view, grid, bands) for view in views])], bands
            )
        if self.context:
            pooled += self.context * pooled.mean(axis=regions, keepdims=True)
        return pooled.reshape(len(batch), -1)


def _mean(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else (arrays[0] + arrays[1]) / 2


def _statistics(batch: np.ndarray, grid: dict[int, int], bands: int) -> np.ndarray:
    """Each band's mean, standard deviation and mean slope, in so many regions along each axis."""

    def region_means(values: np.ndarray) -> np.ndarray:
        for axis, count in grid.items():
            values = np.stack([part.mean(axis) for part in np.array_split(values, count, axis)], axis)
        return values

    level = batch.mean(tuple(grid), np.float64, keepdims=True).astype(np.float32)
    centred = batch - level  # or a faint texture would be lost in the squares of its level
    means = region_means(centred)
    deviations = np.sqrt(np.maximum(region_means(centred**2) - means**2, 0))
    slopes = (np.gradient(batch, axis=axis) ** 2 for axis in grid if batch.shape[axis] > 1)
    slope = np.sqrt(sum(slopes, np.zeros_like(batch)))
    return np.concatenate([means + level, deviations, region_means(slope)], bands)
