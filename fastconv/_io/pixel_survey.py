"""Finds a model's `PixelScale` from its training images, unmoved by fill values and stray pixels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastconv._io import no_data
from fastconv._io.pixel_scale import (
    COUNTS_DIMMEST,
    COUNTS_HIGH,
    SAMPLE_IMAGES,
    PixelScale,
    extremes,
    near_black,
    spread_rows,
    type_of,
)
from fastconv._io.pixels import full_scale

_MOST_IMAGES, _MOST_VALUES = 512, 1 << 25
# Images whose white lies in this range, standardised ones included, suit the models' settings as they are.
_DIMMEST_WHITE, _BRIGHTEST_WHITE = 0.25, 8.0
_LEAST_LIMIT, _MOST_LIMIT = 8.0, 64.0


Reader = Callable[[np.ndarray], np.ndarray]  # from rows to their images, of four axes


class _Levels(NamedTuple):
    """The arrays are (images, bands)."""

    lows: np.ndarray  # but for stray pixels
    highs: np.ndarray
    least: np.ndarray
    most: np.ndarray
    fills: list[float]
    whole_numbers: bool
    any_left_out: bool


class _Sample:
    """Some of the training images, read a part at a time, and again only if they hold fill values."""

    def __init__(self, read: Reader, count: int, band_axis: int, batch_size: int) -> None:
        self.read, self.band_axis = read, band_axis
        first = read(np.arange(1))
        self.dtype = first.dtype
        rows = spread_rows(count, int(np.clip(_MOST_VALUES // first.size, SAMPLE_IMAGES, _MOST_IMAGES)))
        # Several float64 copies of a part are held at once.
        self.parts = np.array_split(rows, min(len(rows), math.ceil(8 * len(rows) / batch_size)))

    def levels(self, left_out: Callable[[np.ndarray], np.ndarray]) -> _Levels:
        found, whole_numbers, any_left_out = [], True, False
        for rows in self.parts:
            planes = no_data.as_planes(batch := self.read(rows), self.band_axis)
            if batch.dtype != self.dtype:  # a folder may mix 8-bit and 16-bit files
                planes *= (full_scale(self.dtype) or 1) / (full_scale(batch.dtype) or 1)
            if self.dtype.itemsize > 1 and (unwanted := left_out(planes)).any():
                planes[unwanted], any_left_out = np.nan, True
            whole_numbers = whole_numbers and (
                self.dtype.kind != "f" or not (planes > np.floor(planes)).any()
            )
            least, most = np.fmin.reduce(planes, 2), np.fmax.reduce(planes, 2)
            outer = np.stack([least, most], axis=2)
            may_hold_fills = (least <= no_data.LEAST_NEGATIVE_FILL) | (most >= no_data.LEAST_POSITIVE_FILL)
            ends = [
                no_data.ends_of(band) for band in (planes if may_hold_fills.any() else outer).swapaxes(0, 1)
            ]
            found.append(([*extremes(planes), least, most], ends))
        by_image, by_band = zip(*found, strict=True)
        fills = {
            fill
            for ends in zip(*by_band, strict=True)
            for fill in no_data.unusual_fills(np.concatenate(ends))
        }
        lows, highs, least, most = np.concatenate(by_image, axis=1)
        return _Levels(lows, highs, least, most, sorted(fills), whole_numbers, any_left_out)

    def without_fills(self) -> _Levels:
        found = self.levels(lambda planes: no_data.is_fill(planes, ()))
        if fills := found.fills:
            found = self.levels(lambda planes: no_data.is_fill(planes, fills))
        if found.any_left_out:  # those that lie within the data's range are data after all
            low, high = _usual_range(found.lows, found.highs)
            found = self.levels(lambda planes: no_data.find_fills(planes, low, high, fills)[0])
        return found._replace(fills=fills)


def _over_images(values: np.ndarray, counted: np.ndarray, share: float) -> np.ndarray:
    """For each band, the value that this share of its counted images stay under; 0 if it has none."""
    bands = (band[used] for band, used in zip(values.T, counted.T, strict=True))
    return np.array([np.quantile(band, share, method="lower") if band.size else 0.0 for band in bands])


def _usual_range(lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lit = np.maximum(-lows, highs) > 0
    return 0 - _over_images(-lows, lit, 0.9), _over_images(highs, lit, 0.9)


def _fractions_among_counts(peaks: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The images that stop at 1 in most bands, where a wide gap parts them from all the others."""
    apart = (high >= COUNTS_HIGH) & ((peaks <= 1) | (peaks >= COUNTS_DIMMEST)).all(axis=0)
    found = apart & (peaks <= 1)
    found &= found.mean(axis=1, keepdims=True) > 0.5
    return found & (found & (peaks > near_black(high))).any()


def _shared_white(peak: float, by_type: bool, brighten: bool) -> float:
    white = 1.0 if by_type or peak <= _BRIGHTEST_WHITE else max(peak, 255.0)
    return peak if brighten and 0 < peak < _DIMMEST_WHITE * white else white


def _are_alike(low: np.ndarray, high: np.ndarray) -> bool:
    """Whether one white serves every band, and zero serves as black. That keeps the ratios of colours."""
    varies, peak = high > low, np.maximum(-low, high)
    if not varies.any():
        return True
    spans, reach = (high - low)[varies], high[varies].max() - low[varies].min()
    return bool(reach <= 2 * spans.min() and peak.max() <= 2 * reach)


def _units(dtype: np.dtype, white: float, whole_numbers: bool) -> dict[str, list[float]]:
    """What images of each type may mean to a model trained on this type: first what their type implies, then
    the very numbers that it was trained on."""
    implied = {"uint8": 255.0, "uint16": 65535.0, "bool": 1.0}
    if own := full_scale(dtype):
        units = {name: [unit, own] for name, unit in implied.items()} | {
            "integer": [own, 1],
            "float": [1, own],
        }
        if (
            own == 255 and white * own > _BRIGHTEST_WHITE
        ):  # floats of 0 to 255 are too common a slip to guess at
            units["float"] = [1]
    elif white <= _BRIGHTEST_WHITE:
        units = {name: [unit, 1] for name, unit in implied.items()}
        units |= {"integer": [1, 255] if whole_numbers else [255, 1], "float": [1]}
    else:
        units = {name: [unit / max(white, 255), 1] for name, unit in implied.items()}
        units["uint16"].reverse()
        units |= {"integer": [1], "float": [1, 1 / 255] if dtype.kind != "f" and white <= 255 else [1]}
    return {name: list(dict.fromkeys(map(float, found))) for name, found in units.items()}


def survey(read: Reader, count: int, band_axis: int, batch_size: int, adapt: bool = True) -> PixelScale:
    """The scale of `count` images, of which `batch_size` fit in memory as floats. Without `adapt`, as for
    filters that were made for images from 0 to 1, all bands share one white, and dim images stay dim."""
    sample = _Sample(read, count, band_axis, batch_size)
    found, dtype = sample.without_fills(), sample.dtype
    lows, highs, least, most = (
        values / (full_scale(dtype) or 1) for values in (found.lows, found.highs, found.least, found.most)
    )
    low, high = _usual_range(lows, highs)

    photographs = dtype.itemsize == 1 and dtype.kind != "i" and len(low) <= 3
    if photographs or not adapt or _are_alike(low, high):
        shared = _shared_white(np.maximum(-low, high).max(), full_scale(dtype) is not None, adapt)
        black, white = np.zeros(len(low)), np.full(len(low), shared)
    else:
        black, white = low, np.where(high > low, high, low + np.maximum(abs(low), 1))

    def scaled_peaks(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        return np.maximum(black - lows, highs - black) / (white - black)

    peaks = np.maximum(-lows, highs)
    lit = peaks > 0
    usual = lit if found.whole_numbers else lit & ~_fractions_among_counts(peaks, high)
    reached = _over_images(scaled_peaks(least, most), lit, 0.98).max()
    return PixelScale(
        _units(dtype, float(abs(white).max()), found.whole_numbers),
        black,
        white,
        limit=float(np.clip(2 * reached, _LEAST_LIMIT, _MOST_LIMIT)),
        trained_on=type_of(dtype),
        whole_numbers=found.whole_numbers and not full_scale(dtype),
        fills=found.fills,
        low=low,
        high=high,
        dimmest=_over_images(peaks, usual, 0),
        typical=_over_images(peaks, lit, 0.5),
        brightest=np.maximum(_over_images(scaled_peaks(lows, highs), lit, 1), 1),
    )
