"""The one meaning of pixel values: how a model brings images to the range that it was trained on.

Values pass through two steps. The *unit* of their type takes them to the training images' units, in which
uint8 and uint16 run from 0 to 1 and other types are as they are. Each band's `black` and `white` then take
those to about 0 to 1. `pixel_survey.py` finds all of these from the training images.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import DTypeLike

from fastconv._io import no_data
from fastconv._io.pixels import full_scale

Numbers = Sequence[int] | np.ndarray

SAMPLE_IMAGES = 32  # of a call, spread over it, decide what its values mean
MANY_IMAGES = 8  # one image may well be dark; that so many all are says more
_TOO_BRIGHT = 8  # times the brightest training image
_TOO_DIM, _FAR_TOO_DIM = 6, 100  # times less than the dimmest training image, and than a typical one
_UNIT_SLIP = 30  # values that stop at 1 are suspect from this many times less than a typical image's
_FAR_BELOW = 1000  # ranges of a band, where no measurement lies
# A band that usually reaches the first, and in every image the second, holds counts rather than fractions.
COUNTS_HIGH, COUNTS_DIMMEST = 64, 12
_OVERRIDE = "To go on anyway, set check_images=False on the model"


@cache
def type_of(dtype: np.dtype) -> str:
    return dtype.name if full_scale(dtype) else "float" if dtype.kind == "f" else "integer"


def spread_rows(count: int, most: int) -> np.ndarray:
    """Rows from all over a set that may be sorted or periodic, the same ones every time."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def extremes(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value of each image's bands, but for a few stray pixels; NaN if it has none."""
    ordered = np.sort(planes, axis=2)  # NaN goes last
    last = np.maximum(planes.shape[2] - 1 - np.isnan(ordered).sum(axis=2, keepdims=True), 0)
    stray = np.minimum(1 + last // 1000, last // 8)
    least, low, high, most = (
        np.take_along_axis(ordered, at, 2)[..., 0] for at in (0 * last, stray, last - stray, last)
    )
    # In a nearly empty image, those few pixels are all there is.
    return np.where(low < high, low, least), np.where(low < high, high, most)


def near_black(high: np.ndarray) -> np.ndarray:
    """The peak up to which an image is merely dark among counts that reach `high`, rather than in [0, 1]."""
    return np.maximum(200 / np.maximum(high, 255), 0.05)


def _all_bands(value: float) -> Callable[[], np.ndarray]:
    return partial(np.full, 1, value, np.float64)


@dataclass(frozen=True, eq=False)
class PixelScale:
    """Each array has a value for each band, or one for all. The defaults suit an untrained model."""

    units: dict[str, list[float]]  # what each type of image may have to be divided by, likeliest first
    black: np.ndarray = field(default_factory=_all_bands(0))
    white: np.ndarray = field(default_factory=_all_bands(1))
    limit: float = math.inf  # scaled values are clipped to this, either side of zero
    trained_on: str | None = None
    whole_numbers: bool = False
    fills: list[float] = field(default_factory=list)  # seen in training, beyond the usual ones
    # What the training images' bands usually span, and the magnitudes that single images reach.
    low: np.ndarray = field(default_factory=_all_bands(-math.inf))
    high: np.ndarray = field(default_factory=_all_bands(math.inf))
    dimmest: np.ndarray = field(default_factory=_all_bands(0))
    typical: np.ndarray = field(default_factory=_all_bands(0))
    brightest: np.ndarray = field(default_factory=_all_bands(math.inf))  # after scaling

    @classmethod
    def by_type(cls, integers: float = 1, floats: float = 1) -> PixelScale:
        """The scale that an image's type implies, with these whites for the types that imply none."""
        return cls({"uint8": [255], "uint16": [65535], "bool": [1], "integer": [integers], "float": [floats]})

    @cached_property
    def _plain(self) -> tuple[float, float]:
        """The white of all bands, or NaN if they differ; and the magnitude that needs no clipping and is no
        surprise."""
        shared = not self.black.any() and np.ptp(self.white) == 0 and 1e-30 < self.white[0] < 1e30
        white = float(self.white[0]) if shared else math.nan
        return white, white * min(self.limit, _TOO_BRIGHT * float(self.brightest.min()))

    @cached_property
    def _bright_enough(self) -> tuple[float, np.ndarray]:
        """Peaks that put a few images, and each band of many, beyond suspicion."""
        return float(self.typical.max()) / _UNIT_SLIP, np.maximum(
            self.typical / _UNIT_SLIP, self.dimmest / _TOO_DIM
        )

    def divisor(self, batch: np.ndarray, unit: float, least_peak: float = 0.0) -> float | None:
        """The one number that scales this batch, if that is all it needs."""
        white, most = self._plain
        if type(batch) is not np.ndarray or math.isnan(white):
            return None
        if not batch.size or (batch.itemsize == 1 and not least_peak and most * unit >= 255):
            return unit * white
        low, high = float(np.minimum.reduce(batch, None)), float(np.maximum.reduce(batch, None))
        if not least_peak * unit <= max(-low, high) < most * unit:  # false for NaN
            return None
        may_be_fill = low <= no_data.LEAST_NEGATIVE_FILL or (
            high >= no_data.LEAST_POSITIVE_FILL and high > self.high.min() * unit
        )
        return None if may_be_fill and self.trained_on else unit * white

    def quick_divisor(self, batch: np.ndarray, band_axis: int) -> float | None:
        """What `unit_of` and `apply` come to for ordinary images, in microseconds. None if they are not."""
        kind = type_of(batch.dtype)
        unit, (of_few, of_many) = self.units[kind][0], self._bright_enough
        if kind == "float" and len(self._under_one(batch, band_axis, unit)):
            return None
        if len(batch) < MANY_IMAGES:
            return self.divisor(
                batch, unit, 0.0 if kind == self.trained_on and batch.itemsize == 1 else of_few
            )
        if not (divisor := self.divisor(batch, unit)):
            return None
        others = tuple(axis for axis in range(batch.ndim) if axis != band_axis or len(of_many) == 1)
        return divisor if (batch[:MANY_IMAGES].max(others) >= of_many * unit).all() else None

    def unit_of(self, sample: np.ndarray, band_axis: int, check: bool = True) -> float:
        """The first unit of the images' type under which they resemble the training images."""
        units = self.units[type_of(sample.dtype)]
        if not sample.size or (len(units) == 1 and not check) or self.quick_divisor(sample, band_axis):
            return units[0]
        faults = []
        for unit in units:
            planes = no_data.as_planes(sample, band_axis)
            planes[self._find_fills(planes, unit)[0]] = np.nan
            faults.append(self._fault(planes, unit, sample.dtype))
            if faults[-1] is None:
                return unit
        if check:
            raise ValueError(f"{faults[0]}. {_OVERRIDE}")
        return units[0]

    @cached_property
    def _least_counting_unit(self) -> float:
        """The unit from which most bands hold counts."""
        with np.errstate(divide="ignore", over="ignore"):
            units = np.maximum(COUNTS_HIGH / np.maximum(self.high, 0), COUNTS_DIMMEST / abs(self.dimmest))
        return float(np.sort(units)[len(units) // 2])

    def _under_one(self, batch: np.ndarray, band_axis: int, unit: float) -> Numbers:
        """The images that, at a glance, stop at 1 in most bands, if the model expects counts."""
        if unit < self._least_counting_unit or batch.dtype.kind != "f" or batch.ndim != 4 or not batch.size:
            return ()
        glance = np.ma.filled(np.moveaxis(batch, band_axis, 1)[..., ::4, ::4], 0)
        return np.flatnonzero((~(glance > 1).any(axis=(2, 3))).mean(axis=1) > 0.5)

    def check_each(self, batch: np.ndarray, band_axis: int, unit: float, numbers: Numbers) -> None:
        """Refuse an image in [0, 1] among counts, which `unit_of` misses as it judges them together."""
        for image in self._under_one(batch, band_axis, unit):
            planes = no_data.as_planes(batch[image : image + 1], band_axis)
            planes[self._find_fills(planes, unit)[0]] = np.nan
            peaks = np.fmax.reduce(abs(planes[0]), axis=1)
            slipped = (peaks <= 1) & (planes[0] % 1 > 0).any(axis=1) & (self.dimmest * unit >= COUNTS_DIMMEST)
            high = np.broadcast_to(self.high * unit, peaks.shape)
            if slipped.mean() > 0.5 and (lit := slipped & (peaks > near_black(high))).any():
                band = int(lit.argmax())
                raise ValueError(
                    f"image {numbers[image]} is on another scale than the training images: its band {band} "
                    f"stops at {peaks[band]:.4g}, where theirs reaches about {high[band]:.4g}. {_OVERRIDE}"
                )

    def _find_fills(self, planes: np.ndarray, unit: float) -> tuple[np.ndarray, np.ndarray]:
        return no_data.find_fills(planes, self.low * unit, self.high * unit, self.fills)

    def _scaled(self, values: np.ndarray, unit: float) -> np.ndarray:
        """In place, for (images, bands, pixels)."""
        values -= self.black[:, None] * unit
        with np.errstate(over="ignore"):
            values /= (self.white - self.black)[:, None] * unit
        return values

    def _fault(self, planes: np.ndarray, unit: float, dtype: np.dtype) -> str | None:
        """How these values are plainly on another scale than the training images', if they are."""
        ends = np.nan_to_num(bounds := np.stack(extremes(planes), axis=2))
        scaled = np.nan_to_num(abs(self._scaled(bounds, unit))).max(axis=2)
        bright = (scaled / _TOO_BRIGHT > self.brightest).sum(axis=0) > (scaled > 0).sum(axis=0) / 2

        peak, many = abs(ends).max(axis=(0, 2)) / unit, len(planes) >= MANY_IMAGES
        unseen = peak < self.dimmest / (_TOO_DIM if many else 2)
        fractions = self.whole_numbers and unit == 1 and bool(np.nansum(planes % 1))
        far_below = (peak > 0) & (peak < self.typical / _FAR_TOO_DIM) & (unseen | fractions)
        if dtype.kind == "f" and 0 < peak.max() * unit <= 1:
            slipped = (peak > 0) & (peak < self.typical / _UNIT_SLIP)
            far_below |= slipped & (peak.max() * unit > 0.25) & (unseen | fractions | many)
        if dtype.itemsize == 1 and type_of(dtype) == self.trained_on:  # its type leaves little doubt
            dim = far_below & many & (far_below | (peak == 0)).all()
        elif (((unseen & many) | far_below) | (peak == 0)).all():
            dim = peak > 0
        else:
            dim = far_below & unseen & many
        if not (wrong := bright | dim).any():
            return None

        band = int(wrong.argmax())
        which = "the pixels" if wrong.all() else f"the pixels of band {band}"
        low, high = (np.broadcast_to(end, wrong.shape)[band] * unit for end in (self.low, self.high))
        known = (
            f"values from about {low:.4g} to {high:.4g}" if self.trained_on else "values from about 0 to 1"
        )
        ratio = abs(ends[:, band]).max() / (max(-low, high) or 1 if self.trained_on else 1)
        advice = "bring them to that scale" if wrong.all() else "check the bands' order and units"
        if wrong.all() and 100 < max(ratio, 1 / ratio) < 1000:
            advice = f"you may have to {'divide' if ratio > 1 else 'multiply'} by 255"
        return (
            f"{which} run from {ends[:, band].min():.4g} to {ends[:, band].max():.4g}, but from its training "
            f"the model expects {dtype.name} {known}: {advice}"
        )

    def apply(
        self,
        batch: np.ndarray,
        band_axis: int,
        unit: float,
        numbers: Numbers,
        *,
        fill: bool,
        check: bool,
        dtype: DTypeLike = np.float32,
    ) -> np.ndarray:
        """The batch scaled, clipped, and with its gaps filled. `numbers` name its images in messages."""
        if divisor := self.divisor(batch, unit):
            with np.errstate(over="ignore"):
                return np.divide(batch, divisor, dtype=dtype, order="C")
        no_data.check_present(batch, numbers, fill)
        planes = no_data.as_planes(batch, band_axis)
        stray, missing = self._find_fills(planes, unit)
        planes[missing] = np.nan
        self._scaled(planes, unit)
        if check:
            # A bright object leaves most of its image as it was; another scale moves all but the zeros.
            sizes = np.where(stray, 0, abs(planes))
            outside, lit = (sizes > self.limit).sum(axis=2), (sizes > 0).sum(axis=2)
            far_off = (outside > 0.75 * lit) & ((sizes > _TOO_BRIGHT * self.limit).mean(axis=2) > 0.02)
            far_off &= self.typical > 0
            for image, band in np.argwhere(far_off)[:1]:
                given = no_data.as_planes(batch[image : image + 1], band_axis)[0, band]
                raise ValueError(
                    f"image {numbers[image]} is on another scale than the training images: its band {band} "
                    f"runs from {np.nanmin(given):.4g} to {np.nanmax(given):.4g}. {_OVERRIDE}"
                )
        if self.trained_on:  # a fill value that training did not show
            planes[planes < -_FAR_BELOW] = np.nan
        np.clip(planes, -self.limit, self.limit, out=planes)
        middle = (
            ((self.low + self.high) / 2 - self.black) / (self.white - self.black) if self.trained_on else 0.5
        )
        no_data.fill_gaps(planes, np.asarray(middle))
        shape = np.moveaxis(batch, band_axis, 1).shape
        return np.moveaxis(planes.reshape(shape), 1, band_axis).astype(dtype, order="C")
