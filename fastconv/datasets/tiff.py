"""TIFF, through tifffile: which of a file's axes are its bands, and what its tags say of the values."""

import math
import warnings
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPageSeries

from fastconv._io.pixels import full_scale, has_bands_at_other_end
from fastconv.datasets.pixels import Shape, over_white, swaps_sides, upright

_ORIENTATION, _X_RESOLUTION, _SAMPLE_FORMAT, _NO_DATA = 274, 282, 339, 42113
# Pixel scale, tie points, transformation, GeoTIFF's keys, and GDAL's own two.
_MAP_TAGS = (33550, 33922, 34264, 34735, 42112, _NO_DATA)
_TIFFFILE = "tifffile.py"
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


class Tiff:
    """The first image of an open TIFF file, with every band."""

    def __init__(self, file: TiffFile) -> None:
        self._page = page = _main_page(file)
        if not page.size or not (page.is_contiguous or len(page.dataoffsets) >= math.prod(page.chunked)):
            raise ValueError("its pixels are missing")  # tifffile would give zeros for them
        if _is_cut_short(file):
            raise ValueError("the file is truncated")
        self._orientation = page.tags.valueof(_ORIENTATION)
        # Finding the series costs as much as decoding a small tile, and one plain page needs none.
        self._source: Any = _series(file, page) if file.pages.is_multipage or file.is_imagej else page
        if file.is_ome and self._source.size > len(file.pages) * page.size:  # the rest is in other files
            self._source = page
        axes = self._source.axes
        if page.software == _TIFFFILE:  # its plain pages are an array's planes, not a document's
            axes = axes.replace("I", "Q")
        self._axes = _named_axes(axes, self._source.shape)
        sides = list(zip(self._axes, self._source.shape, strict=True))
        self.stored_bytes = math.prod(self._source.shape) * page.bitspersample // 8
        self._bands = math.prod(length for axis, length in sides if axis in "CS")
        self._size = tuple(dict(sides).get(axis, 1) for axis in "YX")
        if any(length > 1 for axis, length in sides if axis not in "YXCS"):
            warnings.warn(
                "some TIFF files hold several frames (pages, depths or times); the first of each is used",
                stacklevel=1,
            )

    @property
    def needs_colour_conversion(self) -> bool:
        """Whether its samples are indices, inks or packed bits, which Pillow turns into grey or RGB."""
        page = self._page
        if page.photometric == PHOTOMETRIC.YCBCR:
            return page.compression != COMPRESSION.JPEG
        if page.photometric == PHOTOMETRIC.PALETTE or page.bitspersample < 8:
            return self._bands == 1 and page.bitspersample <= 8
        return page.photometric in (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB)

    @property
    def shape(self) -> Shape:
        height, width = self._size[::-1] if swaps_sides(self._orientation) else self._size
        return height, width, self._bands - self._is_transparent()

    def read(self, channels: int | None = None) -> np.ndarray:
        """The upright pixels. `channels` is how many the caller hopes for."""
        stored = self._source.asarray(maxworkers=1)  # files are read in parallel already
        pixels = stored[tuple(slice(None) if axis in "YXCS" else 0 for axis in self._axes)]
        axes = [axis for axis in self._axes if axis in "YXCS"]
        order = sorted(range(len(axes)), key=lambda index: "YXCS".index(axes[index]))
        pixels = pixels.transpose(order).reshape(*self._size, self._bands)
        missing = self._no_data(pixels)
        if (outside := self._outside_mask()) is not None:
            missing = np.broadcast_to(outside[..., None], pixels.shape) | (missing is not None and missing)
        if self._page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u":
            pixels = pixels.dtype.type(2**self._page.bitspersample - 1) - pixels
        if self._is_transparent() or (channels in (1, 3) and self._ends_in_cutout(pixels)):
            pixels = over_white(pixels, self._page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA)
        if missing is not None and missing.any():
            pixels = np.ma.array(pixels, mask=missing[..., : pixels.shape[2]])
        return upright(pixels, self._orientation)

    def _no_data(self, pixels: np.ndarray) -> np.ndarray | None:
        missing = np.isnan(pixels) if pixels.dtype.kind == "f" else None
        # Not the page's `nodata`, which is 0 for "-9999.0" among integers and for a value out of range.
        if text := self._page.tags.valueof(_NO_DATA, "").strip():
            value = float(text.replace(",", "."))
            if missing is None:
                return pixels == value
            limit = float(np.finfo(pixels.dtype).max)
            if 0.9999 * limit < abs(value) < math.inf:  # the type's limit, often rounded to a few digits
                return missing | (pixels * math.copysign(1, value) > 0.9999 * limit)
            return missing | (pixels == pixels.dtype.type(value))
        return missing

    def _outside_mask(self) -> np.ndarray | None:
        """Where a page of its own marks no data in every band, as GDAL writes beside lossy compression."""
        pages = self._page.parent.pages
        if not pages.is_multipage or len(pages) <= self._page.index + 1:
            return None
        mask = pages.get(self._page.index + 1)
        return mask.asarray(maxworkers=1) == 0 if mask.is_mask and mask.shape == self._size else None

    def _claims_alpha(self) -> bool:
        extras = self._page.extrasamples
        whole = self._bands == self._page.samplesperpixel
        return whole and self._bands in (2, 4) and len(extras) == 1 and extras[0] in _ALPHAS

    def _is_transparent(self) -> bool:
        """GDAL and tifffile call any fourth band alpha, near infrared too, so theirs stays a band."""
        if not self._claims_alpha():
            return False
        page = self._page
        by_gdal = _SAMPLE_FORMAT in page.tags and _X_RESOLUTION not in page.tags
        measured = by_gdal or page.software == _TIFFFILE or any(tag in page.tags for tag in _MAP_TAGS)
        return page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA or not (measured or page.parent.is_ome)

    def _ends_in_cutout(self, pixels: np.ndarray) -> bool:
        """Whether a doubtful alpha is only ever clear or opaque, as no measured band is."""
        return self._claims_alpha() and bool(
            np.isin(pixels[..., -1], (0, full_scale(pixels.dtype) or 1)).all()
        )


def _main_page(file: TiffFile) -> Any:
    """The first page that is no thumbnail."""
    first = file.pages.first
    if not first.is_reduced:
        return first
    pages: Any = map(file.pages.get, range(len(file.pages)))
    return next((page for page in pages if not (page.is_reduced or page.is_mask)), first)


def _series(file: TiffFile, page: Any) -> Any:
    """The pages that go with `page`. Planes that tifffile wrote one at a time are one array's."""
    if page.index:
        return page
    first, *others = file.series
    if others and first.kind == "shaped" and first.axes == "YX":
        planes = [
            part.keyframe for part in file.series if (part.shape, part.dtype) == (page.shape, page.dtype)
        ]
        if len(planes) > 1:
            return TiffPageSeries(planes, (len(planes), *page.shape), page.dtype, "IYX")
    return first


def _is_cut_short(file: TiffFile) -> bool:
    """Whether the last page points on. tifffile gives the pages before a cut, which may be one band."""
    pointer = file.pages.next_page_offset
    if pointer is None:
        return True
    file.filehandle.seek(pointer)
    return file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize)


def _named_axes(axes: str, shape: tuple[int, ...]) -> str:
    """tifffile's axes, with the bands ("C") found in an array that was saved without naming its axes."""
    if axes.endswith("QYX") and "C" not in axes:
        return axes[:-3] + ("CYX" if has_bands_at_other_end(shape[-3:], "NHWC") else "YXC")
    return axes.replace("E", "C").replace("H", "C")  # wavelengths and lifetimes
