"""Pixels that hold no measurement: masked ones, NaN, and fill values such as -9999."""

from collections.abc import Sequence

import numpy as np

from fastconv._io.pixels import first_not_finite

NO_DATA_CHOICES = ("raise", "fill")
LEAST_NEGATIVE_FILL, LEAST_POSITIVE_FILL = -99, 999
# What formats and programs write for a missing value. One counts only where it lies outside the data's range.
_NINES = (999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999)
USUAL_FILLS = (*_NINES, *(-n for n in _NINES), -32768, -32767, 32767, 65535, -(2**31), 2**31 - 1, 2**32 - 1)
_HUGE = 1e19
# A high value this many ranges above the data says nothing of their scale. It may yet be a saturated spot
# rather than a gap, unless it is much further off still.
_STRAY_RANGES, _MISSING_RANGES = 4, 1000


def check_present(batch: np.ndarray, numbers: Sequence[int] | np.ndarray, fill: bool) -> None:
    """Refuse infinities, and masked pixels and NaN unless they are to be filled. `numbers` name images."""
    advice = 'pass no_data="fill" to the model if they stand for missing data, or fill them yourself'
    if fill:
        if (infinite := np.ma.filled(np.isinf(batch), False)).any():
            raise ValueError(f"image {numbers[np.argwhere(infinite)[0, 0]]} holds infinite pixels")
    elif np.ma.is_masked(batch):
        raise ValueError(
            f"image {numbers[np.argwhere(np.ma.getmask(batch))[0, 0]]} has masked pixels; {advice}"
        )
    elif (bad := first_not_finite(batch)) is not None:
        raise ValueError(f"image {numbers[bad]} holds NaN or infinite pixels; {advice}")


def as_planes(batch: np.ndarray, band_axis: int) -> np.ndarray:
    """A float64 copy as (images, bands, pixels), with NaN for whatever is masked or not finite."""
    planes = np.moveaxis(np.ma.getdata(batch), band_axis, 1).astype(np.float64, order="C")
    if np.ma.is_masked(batch):
        planes[np.moveaxis(np.ma.getmaskarray(batch), band_axis, 1)] = np.nan
    planes[np.isinf(planes)] = np.nan
    return planes.reshape(*planes.shape[:2], -1)


@np.errstate(over="ignore")
def is_fill(values: np.ndarray, fills: Sequence[float]) -> np.ndarray:
    found = (values <= LEAST_NEGATIVE_FILL) | (values >= LEAST_POSITIVE_FILL)
    # In float32, since a file of that type has rounded them.
    found[found] = np.isin(values[found].astype(np.float32), np.array([*USUAL_FILLS, *fills], np.float32))
    return found


def ends_of(band: np.ndarray) -> np.ndarray:
    """The few lowest and highest distinct values, which are all that `unusual_fills` looks at."""
    values = np.unique(band[~np.isnan(band)])
    return values if len(values) <= 8 else np.delete(values, np.s_[4:-4])


def unusual_fills(band: np.ndarray) -> list[float]:
    """The lowest and highest values of a band, where a wide gap parts them from all of its others."""
    fills, values = [], ends_of(band)
    for _ in range(3):
        if len(values) < 3:
            break
        inner = values[1:-1] if len(values) > 3 else values[np.argsort(abs(values))[:2]]
        gap = np.ptp(inner) * _STRAY_RANGES
        low = values[0] <= LEAST_NEGATIVE_FILL and inner.min() - values[0] > gap / 2
        high = values[-1] >= LEAST_POSITIVE_FILL and values[-1] - inner.max() > gap
        fills += values[[0, -1]][[low, high]].tolist()
        values = values[int(low) : len(values) - int(high)]
    return fills


def find_fills(
    planes: np.ndarray, low: np.ndarray, high: np.ndarray, fills: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Where planes, whose bands usually run from `low` to `high`, hold a fill value; and where that is sure
    to mean a missing pixel."""
    low, high = low[:, None], high[:, None]
    span = np.where(high > low, high - low, np.inf)
    huge = abs(planes) >= np.maximum(_HUGE, _MISSING_RANGES * np.maximum(abs(low), abs(high)))
    stray = (planes < np.minimum(low, 0)) | (planes > high + _STRAY_RANGES * span)
    stray[stray] = is_fill(planes[stray], fills)
    return stray | huge, huge | (stray & ((planes < 0) | (planes > high + _MISSING_RANGES * span)))


def fills_among(values: np.ndarray) -> np.ndarray:
    """Which of some measurements are fill values, judged by the range of the others."""
    others = values[~is_fill(values, ()) & (abs(values) < _HUGE)]
    if not others.size:
        return np.zeros(len(values), bool)
    low, high = others.min(), others.max()
    if low < 0:  # then -999 may be just the lowest of them
        low -= (high - low) / 2
    return find_fills(values[None], np.array([low]), np.array([high]), ())[0][0]


def fill_gaps(planes: np.ndarray, otherwise: np.ndarray) -> None:
    """Give each NaN the mean of its own image's band, which adds the least contrast, or else `otherwise`."""
    if (gaps := np.isnan(planes)).any():
        counts = planes.shape[2] - gaps.sum(axis=2)
        means = np.where(counts, np.nansum(planes, axis=2) / np.maximum(counts, 1), otherwise)
        np.copyto(planes, means[..., None], where=gaps)
