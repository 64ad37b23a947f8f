"""One image file, decoded with every band and bit. Its first bytes choose the library, whatever its name."""

import io
import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, PpmImagePlugin, UnidentifiedImageError
from tifffile import TiffFile

from fastconv._io.files import FileFormatError, StrPath, parsing
from fastconv.datasets.pixels import (
    Shape,
    Size,
    check_channels,
    conform,
    over_white,
    stretched,
    swaps_sides,
    upright,
)
from fastconv.datasets.tiff import Tiff

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".btf", ".webp", ".avif"),
    *(".jp2", ".j2k", ".jpf", ".jpx", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".heic", ".heif"),
)
MAX_DECODED_BYTES = 1 << 32
_SHARP_MARGIN = 4
_PNG, _JPEG, _JPEG_END = b"\x89PNG", b"\xff\xd8\xff", b"\xff\xd9"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000 = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")

# They log a line for each odd tag or colour profile, and raise when pixels cannot be read.
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def read_image(path: StrPath, shape: Shape | None = None) -> np.ndarray:
    """One image as (height, width, channels), with every band, in the file's own type.

    It is upright, and over white where transparent. If it has no-data pixels, it is a masked array.
    `shape` stretches it, and turns grey to colour or back.
    """
    return (
        _read(path, None, True) if shape is None else conform(read_for_shape(path, shape, sharp=True), shape)
    )


def read_for_shape(path: StrPath, shape: Shape, sharp: bool = False, masks: bool = True) -> np.ndarray:
    """As `read_image`, except that grey is not yet repeated into colour.

    JPEG decodes many times faster at a fraction of its size. `sharp` keeps a wide margin over `shape`.
    Without `masks`, an integer image keeps the values of its no-data pixels.
    """
    pixels = _read(path, shape, sharp)
    if not masks and pixels.dtype.kind != "f":
        pixels = np.ma.getdata(pixels)
    if pixels.shape == shape:
        return pixels
    try:
        check_channels(pixels.shape[2], shape[2])
    except ValueError as error:
        raise FileFormatError(path, str(error)) from None
    return conform(pixels, shape) if pixels.shape[2] > shape[2] else stretched(pixels, shape[:2])


def image_shape(path: StrPath) -> Shape:
    """The upright shape of an image file, from its header."""
    with _opened(path) as (stream, signature):
        if signature.startswith(_JPEG_2000):  # Pillow knows no more than four bands
            return _jpeg_2000(stream.read()).shape  # type: ignore[return-value]
        if signature.startswith(_TIFF):
            with TiffFile(stream) as file:
                if not (tiff := Tiff(file)).needs_colour_conversion:
                    return tiff.shape
        image = _pillow_header(stream, signature)
        # Pillow reports a TIFF's size upright already.
        turned = image.format != "TIFF" and swaps_sides(_stated_orientation(image))
        height, width = image.size if turned else image.size[::-1]
        return height, width, 1 if _is_grey(image) else 3


@contextmanager
def _opened(path: StrPath) -> Iterator[tuple[IO[bytes], bytes]]:
    with parsing(path, "image"), open(path, "rb") as stream:
        yield stream, stream.peek(12)[:12]


def _read(path: StrPath, shape: Shape | None, sharp: bool) -> np.ndarray:
    with _opened(path) as (stream, signature):
        pixels = _decode(stream, signature, shape, sharp)
    if pixels.dtype.kind not in "buif" or not pixels.size:
        raise FileFormatError(path, f"holds {pixels.dtype} of shape {pixels.shape}, not an image")
    if pixels.dtype.kind == "f" and not np.isfinite(np.ma.filled(pixels, 0)).all():
        raise FileFormatError(path, "holds NaN or infinite pixels")
    return pixels


def _decode(stream: IO[bytes], signature: bytes, shape: Shape | None, sharp: bool) -> np.ndarray:
    size, channels = (shape[:2], shape[2]) if shape else (None, None)
    if signature.startswith(_JPEG_2000):
        return _jpeg_2000(stream.read())
    if signature.startswith(_TIFF):
        with TiffFile(stream) as file:
            if not (tiff := Tiff(file)).needs_colour_conversion:
                _check_size(tiff.stored_bytes)
                return tiff.read(channels)
    image = _pillow_header(stream, signature)
    _check_size(4 * math.prod(image.size))
    if image.format == "PNG":
        return _png(image, stream)
    if image.format == "JPEG" and image.mode != "CMYK" and size in (None, image.size[::-1]):
        # Pillow's pixels, a third sooner. But only Pillow scales as it decodes, or reports a cut file.
        stream.seek(0)
        if (content := stream.read()).endswith(_JPEG_END):
            return upright(np.atleast_3d(imagecodecs.jpeg8_decode(content)), _stated_orientation(image))
    if image.format == "PPM" and image.mode == "RGB" and (deep := _deep_ppm(image, stream)) is not None:
        return deep
    if sharp and size:
        image.draft(None, (_SHARP_MARGIN * max(size),) * 2)
    return _by_pillow(image, None if sharp else size)


def _check_size(decoded_bytes: int) -> None:
    if decoded_bytes > MAX_DECODED_BYTES:
        raise ValueError(f"it would take {decoded_bytes / 2**30:,.1f} GiB; the limit for one image is 4")


def _pillow_header(stream: IO[bytes], signature: bytes) -> Image.Image:
    stream.seek(0)
    # Named outright because Image.open stops at 179 megapixels, which phones' cameras pass.
    if signature.startswith(_JPEG):
        return _jpeg_header(stream)
    if signature.startswith(_PNG):
        return PngImagePlugin.PngImageFile(stream)
    try:
        return Image.open(stream, formats=_other_formats())
    except UnidentifiedImageError:
        if signature[4:11] in (b"ftyphei", b"ftypmif") and "HEIF" not in _other_formats():
            raise ValueError("HEIC needs a plugin: pip install pillow-heif") from None
        raise ValueError("its format is unknown" if signature else "the file is empty") from None


_lifting_limit = threading.Lock()


def _jpeg_header(stream: IO[bytes]) -> Image.Image:
    with suppress(Image.DecompressionBombError):
        return JpegImagePlugin.JpegImageFile(stream)
    # Pillow 13 applies its limit here too. It has only a global one, so that is lifted for just this header.
    with _lifting_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            stream.seek(0)
            return JpegImagePlugin.JpegImageFile(stream)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@cache
def _other_formats() -> list[str]:
    Image.init()
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return [name for name in Image.ID if name not in ("EPS", "WMF")]  # these two run the file as a program


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _stated_orientation(image: Image.Image) -> object:
    if image.info.keys().isdisjoint(("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif")):
        return None
    # The base class's method, since PNG's own decodes the whole image in search of a later tag.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation)


def _png(header: Image.Image, stream: IO[bytes]) -> np.ndarray:
    stream.seek(0)
    content = stream.read()
    try:
        pixels = np.atleast_3d(imagecodecs.png_decode(content))
    except imagecodecs.PngError as error:
        raise ValueError(error if b"IEND" in content else "the file is truncated") from error
    if "exif" not in header.info and b"eXIf" in content:  # after the pixels, where the header does not reach
        header.load()
    return upright(over_white(pixels) if pixels.shape[2] in (2, 4) else pixels, _stated_orientation(header))


def _deep_ppm(header: Any, stream: IO[bytes]) -> np.ndarray | None:
    """Pillow keeps more than 8 bits only of grey, so it is given the samples as grey of thrice the width."""
    (decoder, _, start, settings), (width, height) = header.tile[0], header.size
    if decoder == "raw" or (white := settings[1]) < 256:
        return None
    stream.seek(start)
    grey = b"P%d %d %d %d\n" % (2 if decoder == "ppm_plain" else 5, 3 * width, height, white) + stream.read()
    return _by_pillow(PpmImagePlugin.PpmImageFile(io.BytesIO(grey)), None).reshape(height, width, 3)


def _jpeg_2000(content: bytes) -> np.ndarray:
    pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(content))
    # Only a box of channel definitions makes a band alpha. Without one, it may be near infrared.
    transparent = pixels.dtype == np.uint8 and pixels.shape[2] in (2, 4) and b"cdef" in content[:4096]
    return over_white(pixels) if transparent else pixels


def _by_pillow(image: Image.Image, size: Size | None) -> np.ndarray:
    # Pillow turns a TIFF upright itself.
    orientation = None if image.format == "TIFF" else _stated_orientation(image)
    wanted = size and (size if swaps_sides(orientation) else size[::-1])
    box = None
    if wanted and wanted != image.size and (drafted := image.draft(None, wanted)):
        box = drafted[1]  # a last row or column that is only partly covered is left out
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        pixels = np.asarray(image).astype(np.uint16)  # Pillow's own conversions clip these at 255
    elif image.mode in ("I", "F"):
        pixels = np.asarray(image)
    elif image.has_transparency_data:
        pixels = over_white(np.asarray(image.convert("LA" if _is_grey(image) else "RGBA")))
    else:
        if image.mode not in ("L", "RGB"):
            image = image.convert("L" if _is_grey(image) else "RGB")
        if wanted and wanted != image.size:
            image = image.resize(wanted, Image.Resampling.BICUBIC, box)
        pixels = np.asarray(image)
    return upright(pixels if pixels.ndim == 3 else pixels[..., None], orientation)
