"""Pictures of what was learned. Each function returns a matplotlib Figure, and none needs a display."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastconv._io.extras import needs_extra

with needs_extra("learn", "fastconv.plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

__all__ = ["confusion_matrix", "feature_maps", "filters", "loss_curve"]

_MAX_NAMED_CLASSES, _MAX_COUNTED_CLASSES = 50, 20


def filters(weight: ArrayLike, limit: int = 400, columns: int | None = None) -> Figure:
    """The first `limit` filters of a (K, C, h, w) array, each at full contrast with zero as mid-grey.

    Three channels show as colour; any other number is laid side by side in grey.
    """
    tiles = np.asarray(weight, np.float64)
    if tiles.ndim != 4 or not tiles.size:
        raise ValueError(f"weight must be (K, C, h, w), got shape {tiles.shape}")
    tiles = tiles[:limit].transpose(0, 2, 3, 1)
    if tiles.shape[3] != 3:
        tiles = np.concatenate(list(np.moveaxis(tiles, 3, 0)), axis=2)[..., None]
    sheet = _sheet((1 + _unit_peak(tiles)) / 2, columns, gap=0.0)
    figure = Figure(figsize=(8, 8 * sheet.shape[0] / sheet.shape[1]))
    _show(figure.add_axes((0, 0, 1, 1)), sheet, "gray")
    return figure


def feature_maps(image: ArrayLike, maps: ArrayLike, limit: int = 36) -> Figure:
    """An (H, W) or (H, W, C) image beside `limit` of its (K, h, w) maps, each scaled to its own range."""
    picture, tiles = np.atleast_3d(np.asarray(image, np.float64)), np.asarray(maps, np.float64)
    if picture.ndim != 3 or tiles.ndim != 3 or not tiles.size:
        raise ValueError(f"expected one image and (K, h, w) maps, got {np.shape(image)} and {tiles.shape}")
    if picture.shape[2] != 3:
        picture = picture.mean(axis=2, keepdims=True)
    shown = tiles[:limit, ..., None]
    figure = Figure(figsize=(10, 7.4), layout="compressed")
    left, right = figure.subplots(1, 2, width_ratios=(1, 2.2))
    _show(left, _unit_peak((picture - picture.min())[None])[0], "gray")
    _show(right, _sheet(_unit_peak(shown - shown.min(axis=(1, 2), keepdims=True)), None, np.nan), "magma")
    left.set_title("Image")
    right.set_title(f"Feature maps ({len(shown)} of {len(tiles)})")
    return figure


def loss_curve(curves: dict[str, Sequence[float]]) -> Figure:
    """One panel for each named curve of costs."""
    figure = Figure(figsize=(5 * len(curves), 3.6), layout="constrained")
    for axes, (title, curve) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        axes.plot(range(1, len(curve) + 1), curve, marker="o" if len(curve) <= 30 else "")
        wide_range = len(curve) and 0 < 10 * min(curve) < max(curve)
        axes.set(title=title, xlabel="Iteration", ylabel="Cost", yscale="log" if wide_range else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    return figure


def confusion_matrix(truth: ArrayLike, predicted: ArrayLike) -> Figure:
    """Counts of each true class (rows) and predicted class (columns), shaded by their share of the row."""
    classes, indices = np.unique(np.stack([np.ravel(truth), np.ravel(predicted)]), return_inverse=True)
    n = len(classes)
    counts = np.zeros((n, n), np.int64)
    np.add.at(counts, tuple(indices.reshape(2, -1)), 1)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = min(4 + 0.35 * n, 14)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {100 * counts.trace() / counts.sum():.1f} %")
    if n <= _MAX_NAMED_CLASSES:
        names = [str(name).encode(errors="replace").decode()[:30] for name in classes]
        axes.set_xticks(range(n), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(n), names, parse_math=False)
    if n <= _MAX_COUNTED_CLASSES:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.5 else "black" if count else "silver"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)
    return figure


def _unit_peak(tiles: np.ndarray) -> np.ndarray:
    peaks = np.abs(tiles).max(axis=(1, 2, 3), keepdims=True)
    return tiles / np.where(peaks > 0, peaks, 1)


def _sheet(tiles: np.ndarray, columns: int | None, gap: float) -> np.ndarray:
    """(K, h, w, C) tiles as one picture, with lines of the value `gap` between them."""
    count, height, width, channels = tiles.shape
    columns = columns or math.ceil(math.sqrt(count * height / width))
    rows = math.ceil(count / columns)
    framed = np.pad(tiles, ((0, rows * columns - count), (1, 0), (1, 0), (0, 0)), constant_values=gap)
    grid = framed.reshape(rows, columns, height + 1, width + 1, channels).swapaxes(1, 2)
    sheet = grid.reshape(rows * (height + 1), columns * (width + 1), channels)
    return np.pad(sheet, ((0, 1), (0, 1), (0, 0)), constant_values=gap)


def _show(axes: Axes, picture: np.ndarray, colours: str) -> None:
    axes.imshow(picture, cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()
