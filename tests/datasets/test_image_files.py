"""Every band and every bit of each kind of image file."""

import io
import itertools
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from pictures import write_geotiff
from PIL import Image, ImageOps
from scipy.io import savemat

from fastconv import datasets
from fastconv.datasets import FileFormatError, images, read_image

# What a file with each orientation stores, for an upright image.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def noise(dtype, bands, size=(18, 22), most=None):
    rng = np.random.default_rng(bands)
    if np.dtype(dtype).kind == "f":
        return (1000 * rng.standard_normal((*size, bands))).astype(dtype)
    return rng.integers(
        np.iinfo(dtype).min, most or np.iinfo(dtype).max, (*size, bands), dtype, endpoint=True
    )


def assert_reads(path, expected):
    assert_array_equal(read_image(path), expected, strict=True)
    assert images.image_shape(path) == expected.shape


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 13])
def test_sweep_of_tiffs(tmp_path, dtype, bands):
    pixels, path = noise(dtype, bands), tmp_path / "a.tif"
    ways = itertools.product(("contig", "separate"), (None, "lzw", "zlib", "zstd", "packbits"), "<>")
    for index, (planes, compression, order) in enumerate(ways):
        for orientation in (1, 2 + index % 7):
            write_geotiff(
                path,
                STORED[orientation](pixels),
                planarconfig=planes,
                compression=compression,
                byteorder=order,
                photometric="rgb" if bands in (3, 4) and index % 3 else "minisblack",
                predictor=compression == "zlib",
                tile=(16, 16) if index % 4 == 1 else None,
                bigtiff=index % 5 == 2,
                extratags=[(274, "H", 1, orientation)],
            )
            assert_reads(path, pixels)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["L.tif", "P.tif", "CMYK.tif", "RGB.png", "RGB.webp", "RGB.jpg", "RGB.avif"])
def test_orientations(tmp_path, orientation, kind):
    mode, path = kind.partition(".")[0], tmp_path / kind
    upright = np.kron(np.arange(0, 240, 40, np.uint8).reshape(2, 3), np.ones((16, 16), np.uint8))
    exif = Image.Exif()
    exif[274] = orientation
    options = {} if kind.endswith("tif") else {"lossless": True, "quality": 100}
    Image.fromarray(STORED[orientation](upright)).convert(mode).save(path, exif=exif, **options)
    assert images.image_shape(path)[:2] == upright.shape
    assert_allclose(read_image(path)[..., 0], upright.astype(int), atol=2 * (kind[-3:] in ("jpg", "vif")))
    assert_allclose(read_image(path, (8, 12, 1))[2::4, 2::4, 0], upright[::16, ::16].astype(int), atol=8)


def test_the_orientations_here_are_pillows():
    pixels = noise("u1", 3)
    for orientation, store in STORED.items():
        image = Image.fromarray(store(pixels))
        image.getexif()[274] = orientation
        assert_array_equal(ImageOps.exif_transpose(image), pixels)


def test_an_orientation_after_the_pixels_of_a_png(tmp_path):
    exif, pixels = Image.Exif(), noise("u1", 3)
    exif[274] = 6
    content, chunk = imagecodecs.png_encode(np.rot90(pixels).copy()), b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(content[:-12] + chunk + content[-12:])
    assert_array_equal(read_image(tmp_path / "a.png"), pixels)


@pytest.mark.parametrize(
    ("name", "bands"), [("a.png", 1), ("a.png", 3), ("a.tif", 3), *(("a.jp2", n) for n in (1, 3, 4, 6))]
)
def test_twelve_bits_in_sixteen(tmp_path, name, bands):
    pixels = noise("u2", bands, most=4095)
    write = tifffile.imwrite if name == "a.tif" else imagecodecs.imwrite
    write(tmp_path / name, pixels.squeeze(), **{"reversible": True} if "jp2" in name else {})
    assert_reads(tmp_path / name, pixels)


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {"photometric": "minisblack"}])
@pytest.mark.parametrize("bands", [2, 3, 5])
def test_channels_on_pages_of_their_own(tmp_path, options, bands):
    pixels = noise("u2", bands)
    axes = {} if "photometric" in options else {"metadata": {"axes": "CYX"}, "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(pixels, 2, 0), **options | axes)
    assert_reads(tmp_path / "a.tif", pixels)


@pytest.mark.parametrize("bands", [1, 2, 4, 13])
def test_an_array_saved_with_tifffiles_defaults(tmp_path, bands):
    tifffile.imwrite(tmp_path / "a.tif", noise("u2", bands))
    assert_reads(tmp_path / "a.tif", noise("u2", bands))


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {"compression": "zlib"}])
def test_a_cut_file_does_not_pass_for_one_of_fewer_bands(tmp_path, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.moveaxis(noise("u2", 3), 2, 0), photometric="minisblack", **options)
    path.write_bytes(path.read_bytes()[:1800])
    with pytest.raises(FileFormatError, match="truncated"):
        read_image(path)


def test_frames_give_the_first_with_a_warning_and_overviews_none(tmp_path):
    pixels, path = noise("u2", 2), tmp_path / "a.tif"
    planes = np.moveaxis(pixels, 2, 0)
    tifffile.imwrite(path, np.stack([planes, planes // 2]), imagej=True, metadata={"axes": "ZCYX"})
    with pytest.warns(UserWarning, match="several frames"):
        assert_reads(path, pixels)
    write_geotiff(path, pixels)
    write_geotiff(path, pixels[::2, ::2], append=True, subfiletype=1)
    assert_reads(path, pixels)


@pytest.mark.parametrize("extra", ["unassalpha", "unspecified"])
def test_near_infrared_is_a_band_and_not_alpha(tmp_path, extra):
    pixels, path = noise("u1", 4), tmp_path / "a.tif"
    write_geotiff(path, pixels, photometric="rgb", planarconfig="contig", extrasamples=[extra])
    assert_reads(path, pixels)
    with pytest.raises(FileFormatError, match=r"a\.tif: has 4 channels where .* 3"):
        read_image(path, (18, 22, 3))


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp", "a.jp2"])
def test_real_transparency_is_blended(tmp_path, name):
    image = Image.fromarray(noise("u1", 4))
    image.save(tmp_path / name, **{"lossless": True} if "webp" in name else {})
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert_reads(tmp_path / name, np.asarray(expected))


def test_a_map_with_a_cutout_suits_a_colour_model(tmp_path):
    pixels = noise("u1", 4)
    pixels[..., 3] = 255 * (pixels[..., 3] > 99)
    write_geotiff(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    expected = np.where(pixels[..., 3:], pixels[..., :3], 255)
    assert_array_equal(read_image(tmp_path / "a.tif", (18, 22, 3)), expected)


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        ("u1", 0, "0"),
        ("u2", 65535, "65535"),
        ("i2", -9999, "-9999.0"),
        ("f4", -9999.9, "-9999.9"),
        ("f4", np.nan, "nan"),
        ("f4", np.nan, None),
        ("f4", -np.inf, "-inf"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f8", np.finfo("f8").min, "-1.7976931348623157e+308"),
    ],
)
def test_no_data_is_masked_and_does_not_bleed(tmp_path, dtype, value, tag):
    pixels = np.full((16, 16, 2), 100, dtype)
    write_geotiff(tmp_path / "whole.tif", pixels, tag)
    pixels[:8, :4, 1] = value
    write_geotiff(tmp_path / "gap.tif", pixels, tag)
    image = read_image(tmp_path / "gap.tif")
    assert image.dtype == dtype
    assert_array_equal(image.mask, pixels != 100)
    small = read_image(tmp_path / "gap.tif", (8, 8, 2))
    assert_array_equal(small.mask, image.mask[::2, ::2])
    assert_allclose(small.compressed(), 100, rtol=1e-6)
    both = np.stack([np.where(pixels == 100, 100, np.nan), np.full(pixels.shape, 100)])
    data = datasets.load(tmp_path)
    for source in (data, data.decoded({})):
        assert_array_equal(np.asarray(source.images), both)


@pytest.mark.parametrize(("dtype", "fill"), [("i2", -32768), ("f4", -9999), ("f4", -3.4e38), ("f8", -1e308)])
def test_a_fill_value_without_a_tag_is_not_smeared_by_resizing(tmp_path, dtype, fill):
    pixels = np.full((16, 16, 2), 100, dtype)
    pixels[:8, :4] = fill
    write_geotiff(tmp_path / "a.tif", pixels)
    assert_allclose(
        read_image(tmp_path / "a.tif", (8, 8, 2)),
        pixels[::2, ::2].astype(float).clip(np.finfo("f4").min),
        rtol=1e-6,
    )


def test_a_no_data_value_that_the_type_cannot_hold_masks_nothing(tmp_path):
    write_geotiff(tmp_path / "a.tif", np.zeros((4, 4, 1), np.uint8), -9999)
    assert not np.ma.is_masked(read_image(tmp_path / "a.tif"))


@pytest.mark.parametrize(
    ("types", "values", "expected"),
    [
        (("u1", "u2"), (255, 65535), (65535, 65535)),
        (("u2", "f4"), (65535, 0.5), (1, 0.5)),
        (("u2", "i2"), (3000, 3000), (3000, 3000)),
        (("u2", "f4"), (3000, 3000), (3000, 3000)),
    ],
)
def test_files_of_several_types_share_one_scale(tmp_path, types, values, expected):
    for index, (dtype, value) in enumerate(zip(types, values, strict=True)):
        write_geotiff(tmp_path / f"{index}.tif", np.full((4, 4, 2), value, dtype))
    data = datasets.load(tmp_path)
    for source in (data, data.decoded({})):
        assert_array_equal(np.asarray(source.images)[:, 0, 0, 0], expected)


def test_white_is_zero_and_one_bit(tmp_path):
    pixels = noise("u1", 1)
    tifffile.imwrite(tmp_path / "a.tif", 255 - pixels[..., 0], photometric="miniswhite")
    assert_reads(tmp_path / "a.tif", pixels)
    Image.fromarray(pixels[..., 0] > 99).save(tmp_path / "a.tif", compression="group4")
    assert_reads(tmp_path / "a.tif", np.uint8(255) * (pixels > 99))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0, "keep_rgb": True}])
@pytest.mark.parametrize("trailer", [b"", b"a phone's video"])
def test_jpegs_give_pillows_pixels(tmp_path, mode, options, trailer):
    path = tmp_path / "a.jpg"
    Image.fromarray(noise("u1", 3)).convert(mode).save(path, **options)
    path.write_bytes(path.read_bytes() + trailer)
    with Image.open(path) as image:
        assert_reads(path, np.atleast_3d(image.convert("L" if mode == "L" else "RGB")))


def test_a_jpeg_whose_resolution_is_text(tmp_path):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.new("L", (30, 20), 77).save(tmp_path / "a.jpg", exif=exif)
    assert_reads(tmp_path / "a.jpg", np.full((30, 20, 1), 77, np.uint8))


def test_a_200_megapixel_jpeg_and_a_header_past_the_limit(tmp_path):
    Image.new("L", (16320, 12240), 77).save(tmp_path / "a.jpg")
    assert_array_equal(np.asarray(datasets.load(tmp_path).images), np.full((1, 83, 111, 1), 77))
    content = (tmp_path / "a.jpg").read_bytes()[:999]
    (tmp_path / "a.jpg").write_bytes(content.replace(struct.pack(">HH", 12240, 16320), b"\xf0" * 4))
    with pytest.raises(FileFormatError, match="the limit for one image"):
        read_image(tmp_path / "a.jpg")


def test_heic_with_and_without_its_plugin(tmp_path, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    upright = np.kron(np.arange(0, 240, 40, np.uint8).reshape(2, 3), np.ones((32, 32), np.uint8))
    image = Image.fromarray(np.rot90(upright)).convert("RGB")
    exif = Image.Exif()
    exif[274] = 6
    pillow_heif.from_pillow(image).save(tmp_path / "a.HEIC", quality=-1, exif=exif.tobytes())
    assert_allclose(np.asarray(datasets.load(tmp_path).images)[0, ..., 0], upright.astype(int), atol=3)
    monkeypatch.setattr(images, "_other_formats", lambda: ["BMP"])
    with pytest.raises(FileFormatError, match="pip install pillow-heif"):
        read_image(tmp_path / "a.HEIC")


def test_content_decides_the_format_and_not_the_name(tmp_path):
    (tmp_path / "a.jpg").write_bytes(imagecodecs.png_encode(noise("u2", 3)))
    assert_reads(tmp_path / "a.jpg", noise("u2", 3))


def test_one_colour_file_among_many_grey_ones_is_seen(tmp_path):
    for index in range(230):
        Image.new("RGB" if index == 229 else "L", (4, 4), "red").save(tmp_path / f"{index:03}.png")
    data = datasets.load(tmp_path)
    assert data.images[:2].shape[1:] == data.image_shape == data.decoded({}).image_shape == (4, 4, 3)


def test_matlab_types(tmp_path):
    """MATLAB writes a double array of small whole numbers as bytes, under the class of double."""
    pixels = noise("u1", 3, (6, 8), most=1)
    savemat(tmp_path / "logical.mat", {"images": pixels.astype(bool), "unrelated": 1j})
    stream = io.BytesIO()
    savemat(stream, {"images": pixels})
    content = bytearray(stream.getvalue())
    assert content[144] == 9  # mxUINT8_CLASS
    content[144] = 6  # mxDOUBLE_CLASS
    (tmp_path / "double.mat").write_bytes(content)
    for name, dtype in (("logical.mat", bool), ("double.mat", float)):
        expected = np.moveaxis(pixels, 2, 0)[..., None].astype(dtype)
        assert_array_equal(datasets.load(tmp_path / name).images, expected, strict=True)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_bands_that_were_appended_one_at_a_time(tmp_path, compression):
    pixels, path = noise("u2", 5), tmp_path / "a.tif"
    for plane in np.moveaxis(pixels, 2, 0):
        tifffile.imwrite(path, plane, append=True, compression=compression)
    assert_reads(path, pixels)


def test_a_thumbnail_before_the_image(tmp_path):
    pixels, path = noise("u2", 1), tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as writer:
        writer.write(noise("u1", 3, (5, 6)), subfiletype=1, metadata=None)
        writer.write(pixels[..., 0], metadata=None)
    assert_reads(path, pixels)


def test_a_page_that_masks_every_band(tmp_path):
    pixels, path = noise("u1", 3), tmp_path / "a.tif"
    valid = np.tri(*pixels.shape[:2], dtype=bool)
    with tifffile.TiffWriter(path) as writer:
        writer.write(pixels, metadata=None)
        writer.write(valid, subfiletype=4, photometric="mask", metadata=None)
        writer.write(pixels[::2, ::2], subfiletype=1, metadata=None)
    image = read_image(path)
    assert_array_equal(image.data, pixels)
    assert_array_equal(image.mask, np.dstack([~valid] * 3))


@pytest.mark.parametrize("white", [65535, 4095])
@pytest.mark.parametrize("plain", [False, True])
def test_deep_colour_netpbm_keeps_every_bit(tmp_path, white, plain):
    pixels = np.random.default_rng(0).integers(0, white + 1, (5, 7, 3))
    body = " ".join(map(str, pixels.flat)).encode() + b"\n" if plain else pixels.astype(">u2").tobytes()
    (tmp_path / "a.ppm").write_bytes(b"P%d\n# a comment\n7 5\n%d\n" % (3 if plain else 6, white) + body)
    image = read_image(tmp_path / "a.ppm")
    assert image.dtype == np.uint16
    np.testing.assert_array_equal(image, np.round(pixels / white * 65535))
