"""Pictures of what was learned. Each function returns a matplotlib Figure, and none needs a display."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._io.extras import needs_extra

with needs_extra("learn", "fastconv.plot"):
    from matplotlib.axes import Axes
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
    from scipy.linalg import qr
    from sklearn.metrics import r2_score

__all__ = ["confusion_matrix", "feature_maps", "filters", "loss_curve", "predictions"]

_MAX_SHOWN_CLASSES, _MAX_COUNTED_CLASSES = 150, 20
_MAX_BAND_TILES, _MAX_PANELS = 640, 24


def filters(weight: ArrayLike, limit: int = 400, columns: int | None = None) -> Figure:
    """The first `limit` filters of a (K, C, h, w) array, each at full contrast with zero as mid-grey.

    Three channels show as colour; any other number is laid side by side in grey, for as many filters as
    stay legible.
    """
    tiles = np.asarray(weight, np.float64)
    if tiles.ndim != 4 or not tiles.size:
        raise ValueError(f"weight must be (K, C, h, w), got shape {tiles.shape}")
    tiles = tiles[:limit].transpose(0, 2, 3, 1)
    if tiles.shape[3] not in (1, 3):
        return _filters_by_band(
            tiles[: max(1, _MAX_BAND_TILES // tiles.shape[3])], len(np.asarray(weight)), columns
        )
    sheet = _sheet((1 + _unit_peak(tiles)) / 2, columns, gap=0.0)
    figure = Figure(figsize=(8, 8 * sheet.shape[0] / sheet.shape[1]))
    _show(figure.add_axes((0, 0, 1, 1)), sheet, "gray")
    return figure


def _filters_by_band(tiles: np.ndarray, total: int, columns: int | None) -> Figure:
    """A row for each filter and a column for each band, in several panels."""
    count, height, width, bands = tiles.shape
    panels = min(count, columns or max(1, round(math.sqrt(count / bands * height / width))))
    rows = math.ceil(count / panels)
    aspect = rows * (height + 1) / (panels * (bands + 1) * (width + 1))
    figure = Figure(figsize=(11, min(1 + 10 * aspect, 16)), layout="compressed")
    shades = (1 + _unit_peak(tiles)) / 2
    for first in range(0, count, rows):
        axes = figure.add_subplot(1, panels, 1 + first // rows)
        part = np.moveaxis(shades[first : first + rows], 3, 1).reshape(-1, height, width, 1)
        extent = (0.5, bands + 0.5, first + len(part) / bands + 0.5, first + 0.5)
        axes.imshow(
            _sheet(part, bands, 0.0),
            "gray",
            vmin=0,
            vmax=1,
            extent=extent,
            aspect=height / width,
            interpolation="nearest",
        )
        axes.set(xlabel="Band", ylim=(first + rows + 0.5, first + 0.5), anchor="N", frame_on=False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    figure.suptitle(f"Filters ({count} of {total}), one to a row")
    return figure


def feature_maps(image: ArrayLike, maps: ArrayLike, limit: int = 36) -> Figure:
    """An (H, W) or (H, W, C) image beside the `limit` most varied of its (K, h, w) maps, at full contrast.

    Three channels show as colour, and any other number as their mean. No-data pixels are left blank.
    """
    picture = np.atleast_3d(np.ma.filled(np.ma.asarray(image, np.float64), np.nan))
    tiles = np.asarray(maps, np.float64)
    if picture.ndim != 3 or tiles.ndim != 3 or not tiles.size:
        raise ValueError(f"expected one image and (K, h, w) maps, got {np.shape(image)} and {tiles.shape}")
    bands = picture.shape[2]
    if bands != 3:  # each at full contrast first, as their units may differ
        picture = np.mean([_full_contrast(band) for band in np.moveaxis(picture, 2, 0)], axis=0)[..., None]
    shown = np.stack([_full_contrast(tile) for tile in tiles[_most_telling(tiles, limit)]])[..., None]
    sheet = _sheet(shown, None, np.nan)
    figure = Figure(
        figsize=(10.5, min(0.6 + 7.6 * sheet.shape[0] / sheet.shape[1], 12)), layout="constrained"
    )
    left, right = figure.subplots(1, 2, width_ratios=(1, 3))
    picture = _full_contrast(picture)
    _show(left, np.nan_to_num(picture, nan=1.0) if bands == 3 else picture, "gray")
    _show(right, np.sqrt(sheet), "viridis")  # the root brings out weak responses
    left.set(title="Image" if bands in (1, 3) else f"Image (mean of {bands} bands)", anchor="N")
    right.set(
        title=f"Feature maps ({len(shown)} of {len(tiles)})" if len(shown) < len(tiles) else "Feature maps",
        anchor="N",
    )
    return figure


def _most_telling(maps: np.ndarray, count: int) -> np.ndarray:
    """Each adds the most to those before it. Rectified maps are often all but empty, or alike."""
    rows = maps.reshape(len(maps), -1)[:, :: 1 + maps[0].size // 4096]
    rows = np.nan_to_num(rows - rows.mean(axis=1, keepdims=True), posinf=0, neginf=0)
    lively = np.argsort(-rows.std(axis=1), kind="stable")[: 10 * count]
    return np.sort(lively[qr(rows[lively].T, mode="r", pivoting=True)[1][:count]])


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
    """Counts of each true class (rows) and predicted class (columns), shaded by their share of the row.

    Of more than 150 classes, those in the most mistakes are shown.
    """
    classes, indices = np.unique(np.stack([np.ravel(truth), np.ravel(predicted)]), return_inverse=True)
    pairs, total = indices.reshape(2, -1), len(classes)
    right = pairs[0] == pairs[1]
    mistakes = np.bincount(pairs[:, ~right].ravel(), minlength=total)
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MAX_SHOWN_CLASSES])
    n = len(shown)
    counts = np.zeros((n, n), np.int64)
    np.add.at(counts, tuple(np.searchsorted(shown, pairs[:, np.isin(pairs, shown).all(axis=0)])), 1)
    shares = counts / np.maximum(np.bincount(pairs[0], minlength=total)[shown, None], 1)
    side = max(min(4 + 0.35 * n, 11), 3 + 0.125 * n)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    counted = n <= _MAX_COUNTED_CLASSES
    # With no counts to read, the square root keeps a few mistakes from fading to white.
    picture = axes.imshow(shares, cmap="Blues", norm=PowerNorm(1 if counted else 0.5, 0, 1))
    part = f"; the {n} most confused of {total:,} classes" if n < total else ""
    axes.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {100 * right.mean():.1f} %{part}")
    names = [_legible(name) for name in classes[shown]]
    font: dict[str, Any] = {"fontsize": 10 if n <= 40 else 7.5, "parse_math": False}
    axes.set_xticks(
        range(n),
        names,
        rotation=45 if counted else 90,
        ha="right",
        va="top" if counted else "center",
        rotation_mode="anchor",
        **font,
    )
    axes.set_yticks(range(n), names, **font)
    if counted:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.5 else "black" if count else "silver"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)
    else:
        axes.set_xticks(np.arange(4.5, n - 1, 5), minor=True)
        axes.set_yticks(np.arange(4.5, n - 1, 5), minor=True)
        axes.tick_params(which="minor", length=0)
        axes.grid(which="minor", color="silver", linewidth=0.5)
        figure.colorbar(picture, shrink=0.3, pad=0.01, label="Share of the true class")
    return figure


def predictions(truth: ArrayLike, predicted: ArrayLike, names: Sequence[str] | None = None) -> Figure:
    """Predicted against true values, with R²: (N,) of one target, or (N, K) for up to 24 panels."""
    true, guessed = (
        np.asarray(values, np.float64).reshape(len(np.atleast_1d(values)), -1)
        for values in (truth, predicted)
    )
    if true.shape != guessed.shape:
        raise ValueError(f"truth and predicted differ in shape: {np.shape(truth)} and {np.shape(predicted)}")
    count = min(true.shape[1], _MAX_PANELS)
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4.4 * columns, 4.4 * rows), layout="constrained")
    for index, (x, y) in enumerate(zip(true.T[:count], guessed.T, strict=False)):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.scatter(x, y, s=14, alpha=min(0.8, max(0.05, 12 / math.sqrt(len(x)))), linewidths=0)
        ends = min(x.min(), y.min()), max(x.max(), y.max())
        axes.plot(ends, ends, color="black", linewidth=0.8)
        name = f"{_legible(names[index])}: " if names else ""
        axes.set_title(f"{name}R² {r2_score(x, y):.3f}", parse_math=False)
        axes.set(xlabel="True", ylabel="Predicted", box_aspect=1)
        axes.grid(alpha=0.3)
    return figure


def _legible(name: object) -> str:
    """Long names often share their start, so the middle is what goes."""
    text = " ".join(str(name).encode(errors="replace").decode().split())
    return text if len(text) <= 30 else f"{text[:14]}…{text[-15:]}"


def _full_contrast(values: np.ndarray) -> np.ndarray:
    """Stretched to [0, 1], with the few most extreme values clipped so that they do not darken the rest."""
    known = values[np.isfinite(values)]
    if not known.size:
        return values
    low, high = np.percentile(known, (0.5, 99.5))
    if low == high:
        low, high = known.min(), known.max()
    return np.clip((values - low) / (high - low or 1), 0, 1)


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
