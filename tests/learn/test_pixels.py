"""Pixel values mean the same to `learn` and `nn`: scales, fill values, masks and the order of the axes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pictures import stripes
from PIL import Image
from sklearn.base import clone

from fastconv import datasets, learn, nn
from fastconv.learn import _images

IMAGES, LABELS = stripes(40, (16, 16, 3))
IMAGES[:, 0, :4] = 255
UNIT = IMAGES / 255


class Features:
    def __init__(self, **options):
        self.model = learn.ConvFeatures(
            6, 5, "kmeans", n_patches=1000, normalize=None, random_state=0, **options
        )

    def fit(self, images):
        self.model.fit(images)
        return self

    def __call__(self, images):
        return self.model.transform(images)


class Network:
    def __init__(self, **options):
        self.model = nn.Sequential(
            [nn.Conv2d(4, 5, activation="tanh"), nn.Dense(2)], random_state=0, **options
        )

    def fit(self, images):
        self.model.fit(np.moveaxis(images, -1, 1), LABELS, epochs=1)
        return self

    def __call__(self, images):
        return self.model.decision_function(np.moveaxis(images, -1, 1))


@pytest.fixture(params=[Features, Network])
def make(request):
    return request.param


def assert_alike(found, expected):
    assert_allclose(found, expected, atol=2e-3)


FORMS = {
    "unit floats": UNIT,
    "int64": IMAGES.astype(np.int64),
    "floats to 255": IMAGES.astype(np.float32),
    "16 bits": IMAGES * np.uint16(257),
    "12 bits": IMAGES.astype(np.uint16) * 16,
    "int16": IMAGES.astype(np.int16) * 40,
    "tiny": UNIT * 1e-35,
    "vast": UNIT * 1e60,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_scale_of_the_training_images_does_not_matter(make, form):
    assert_alike(make().fit(FORMS[form])(FORMS[form]), make().fit(IMAGES)(IMAGES))


def test_images_of_zeros_and_ones_have_one_meaning(make):
    masks = IMAGES > 128
    expected = make().fit(masks * 1.0)(masks * 1.0)
    for trained in np.int64, np.uint8, bool, np.float32:
        model = make().fit(masks.astype(trained))
        for given in np.int64, np.uint8, bool, np.float32:
            assert_alike(model(masks.astype(given)), expected)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ("unit floats", IMAGES),
        ("unit floats", FORMS["int64"]),
        ("floats to 255", IMAGES),
        ("floats to 255", FORMS["16 bits"]),
        ("int64", UNIT),
        ("16 bits", IMAGES),
        ("12 bits", IMAGES * 16.0),
        ("12 bits", IMAGES * 16.0 / 65535),
        ("int16", IMAGES.astype(np.uint16) * 40),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_the_same_images_in_another_type(make, trained, given):
    model = make().fit(FORMS[trained])
    assert_alike(model(given), model(FORMS[trained]))
    assert_alike(model(given[:1]), model(FORMS[trained][:1]))


def test_each_band_may_have_its_own_unit(make):
    one, other = UNIT * [1, 3000, 0.01] + [0, 200, 0], UNIT * [20, 1e-3, 1] + [270, 6.371e3, -0.5]
    model = make().fit(one)
    assert_alike(make().fit(other)(other), model(one))
    with pytest.raises(ValueError, match=r"band 0 .* order and units"):
        model(one[..., [1, 0, 2]])
    with pytest.raises(ValueError, match="band 1"):
        model(one / [1, 1000, 1])


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(
    ("trained", "given", "advice"),
    [
        ("floats to 255", UNIT, "multiply by 255"),
        ("unit floats", FORMS["floats to 255"], "divide by 255"),
        ("unit floats", UNIT / 255, "multiply by 255"),
        ("12 bits", FORMS["16 bits"], "that scale"),
        ("int16", UNIT, "that scale"),
    ],
    ids=range(5),
)
def test_another_scale_gets_a_message(make, trained, given, advice, count):
    model = make().fit(FORMS[trained])
    with pytest.raises(ValueError, match=advice):
        model(given[:count])
    model.model.check_images = False
    assert np.isfinite(model(given[:count])).all()


def test_one_image_on_another_scale_is_named(make):
    mixed = UNIT.copy()
    mixed[17] *= 255
    for call in (make().fit(UNIT), lambda images: make().fit(images)(images)):
        with pytest.raises(ValueError, match="image 17 is on another scale"):
            call(mixed)


def test_dark_blank_and_bright_images_are_no_other_scale(make):
    make().fit(IMAGES)(IMAGES[:1] // 200)
    model = make().fit(UNIT)
    for images in UNIT * 0, UNIT / 4, UNIT * 3, UNIT[:1] / 30, UNIT * [1, 1, 0], UNIT[:0]:
        model(images)
    uneven = UNIT * np.geomspace(1e-3, 1e2, 40)[:, None, None, None]
    model = make().fit(uneven)
    for rows in slice(10), slice(1), slice(-10, None), slice(-1, None):
        model(uneven[rows])


def test_near_black_training_images_do_not_hide_another_scale(make):
    resized = UNIT * 254.5
    resized[:3] /= 400
    with pytest.raises(ValueError, match="multiply by 255"):
        make().fit(resized)(UNIT)


def test_a_rare_bright_object_is_no_other_scale(make):
    images = UNIT.copy()
    images[17, 4:10, 4:10] += 200
    assert np.isfinite(make().fit(images)(images)).all()


def test_an_offset_is_taken_off(make):
    assert_alike(make().fit(UNIT * 250 - 1000)(UNIT * 250 - 1000), make().fit(UNIT + 3)(UNIT + 3))


def test_a_list_may_mix_types():
    model = Features().fit(IMAGES)
    assert_alike(model([IMAGES[0], UNIT[1], FORMS["16 bits"][2]]), model(IMAGES[:3]))
    assert_alike(model([IMAGES[0], FORMS["int64"][1]]), model(IMAGES[:2]))


def test_a_folder_may_mix_depths(tmp_path, monkeypatch):
    monkeypatch.setattr(_images, "_BATCH_VALUES", 16 * 16 * 10)
    for number, image in enumerate(IMAGES[..., 0]):
        Image.fromarray(image if number < 20 else image * np.uint16(257)).save(tmp_path / f"{number:02}.png")
    mixed, grey = datasets.load(tmp_path).images, IMAGES[..., :1]
    assert_alike(Features().fit(mixed)(mixed), Features().fit(grey)(grey))


def test_an_untrained_network_goes_by_the_type():
    network, masks = nn.Sequential([nn.Dense(2)], (16, 16)), IMAGES[..., 0] > 128
    for given in masks, masks * 1, masks * 255:
        assert_alike(network.decision_function(given), network.decision_function(masks * 1.0))
    with pytest.raises(ValueError, match="0 to 255"):
        network.predict(masks * 300)
    with pytest.raises(ValueError, match=r"input_shape is \(channels"):
        nn.Sequential([nn.Conv2d(2, 5)], (32, 32, 3))


def with_gaps(images, every):
    gaps = np.zeros(images.shape, bool)
    gaps[3::every, 9:12, 5:11] = True
    return np.ma.array(images, mask=gaps)


@pytest.mark.parametrize("every", [100, 1])
@pytest.mark.parametrize(
    ("images", "fill"),
    [
        *(
            (UNIT.astype(np.float32), fill)
            for fill in (-9999, -999.9, -1234, 9999, -3.4028235e38, 9.96921e36)
        ),
        (FORMS["int16"], -9999),
        (FORMS["int16"], -32768),
        (UNIT * [1, 3000, 1], -9999),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_a_fill_value_is_a_missing_pixel(make, images, fill, every):
    masked = with_gaps(images, every)
    expected = make(no_data="fill").fit(masked)(masked)
    assert_alike(make().fit(masked.filled(fill))(masked.filled(fill)), expected)


def test_a_gap_takes_the_mean_of_its_band(make):
    masked, model = with_gaps(UNIT, 2), make(no_data="fill").fit(UNIT)
    expected = model(np.where(masked.mask, masked.mean(axis=(1, 2), keepdims=True), UNIT))
    for given in (
        masked,
        masked.filled(np.nan),
        masked.filled(-9999),
        masked.filled(-5000),
        with_gaps(IMAGES, 2),
    ):
        assert_alike(model(given), expected)
    assert np.isfinite(model(UNIT * np.nan)).all()
    with pytest.raises(ValueError, match="image 3 holds infinite"):
        model(masked.filled(np.inf))


def test_stray_pixels_do_not_set_the_scale():
    images = FORMS["12 bits"].copy()
    images[::2, 3:6, 3:6] = 65535
    images[:, 9, 9] = np.arange(20_000, 60_000, 1000)[:, None]
    model = Features().fit(images).model
    assert_allclose(model.white_ * 65535, 4080)
    assert model.scale_images(images).max() <= 64


def test_a_value_within_the_data_is_no_fill():
    images = (IMAGES.astype(np.int16) - 128) * 120
    images[:, 5, 5] = -9999
    model = Features().fit(images).model
    assert_allclose(model.scale_images(images)[:, 5, 5] * model.white_, -9999, rtol=1e-6)


@pytest.mark.parametrize("source", ["list", "bands", "dask", "netcdf"])
def test_whatever_holds_masks_behaves_as_one_masked_array(source, tmp_path):
    given = masked = with_gaps(UNIT, 100)[::-1]
    if source == "list":
        given = list(masked)
    elif source == "bands":
        given = [list(image) for image in masked]
    elif source == "dask":
        given = pytest.importorskip("dask.array").from_array(masked, chunks=(7, 8, 16, 3), asarray=False)
    else:
        file = pytest.importorskip("netCDF4").Dataset(tmp_path / "images.nc", "w")
        axes = [file.createDimension(name, length) for name, length in zip("nhwc", masked.shape, strict=True)]
        given = file.createVariable("images", "f8", axes, fill_value=0.123)
        given[:] = masked
    for call in (Features().fit, Features().fit(UNIT), lambda x: learn.sample_patches(x, 3, 999)):
        with pytest.raises(ValueError, match="image 36 has masked pixels"):
            np.asarray(call(given))
    with pytest.raises(ValueError, match="image 36 has masked pixels"):
        nn.Sequential([nn.Dense(2)]).fit(given, LABELS)
    assert_alike(
        np.asarray(Features(no_data="fill").fit(given)(given)), Features(no_data="fill").fit(masked)(masked)
    )


@pytest.mark.parametrize("shape", [(13, 32, 32), (8, 20, 30), (40, 16, 16), (3, 32, 48)])
def test_channels_at_the_wrong_end_get_a_message(shape):
    first = np.random.default_rng(0).random((6, *shape), np.float32)
    last = np.moveaxis(first, 1, -1)
    features = learn.ConvFeatures(2, 1, "gaussian", n_patches=99)
    with pytest.raises(ValueError, match='layout="NCHW"'):
        features.fit(first)
    with pytest.raises(ValueError, match='layout="NCHW"'):
        features.fit(last).transform(first)
    with pytest.raises(ValueError, match='layout="NHWC"'):
        clone(features).set_params(layout="NCHW").fit(last)
    features.set_params(check_images=False).fit(first)

    network = nn.Sequential([nn.Conv2d(2, 3), nn.Dense(2)])
    with pytest.raises(ValueError, match=r"NCHW.*transpose\(0, 3, 1, 2\)"):
        network.fit(last, np.arange(6) % 2)
    with pytest.raises(ValueError, match=r"NCHW.*transpose\(0, 3, 1, 2\)"):
        network.fit(first, np.arange(6) % 2, epochs=1).predict(last)
    nn.Sequential([nn.Dense(2)]).fit(last, np.arange(6) % 2, epochs=1)


@pytest.mark.parametrize(
    "shape", [(9, 9, 200), (16, 24, 100), (64, 20, 13), (20, 64, 13), (32, 32, 32), (4, 90, 3)]
)
def test_many_bands_and_long_strips_are_no_mistake(shape):
    learn.ConvFeatures(2, 1, "gaussian", n_patches=99).fit(np.ones((2, *shape)))


def test_a_network_keeps_its_first_scale(tmp_path):
    counts = FORMS["12 bits"][..., 0]
    network = nn.Sequential([nn.Conv2d(2, 5), nn.Dense(2)]).fit(counts, LABELS, epochs=1)
    network.fit(counts // 3, LABELS, epochs=1, optimizer=nn.SGD(0.0))
    learn.save(network, tmp_path / "network.npz")
    loaded = learn.load(tmp_path / "network.npz")
    assert_allclose(loaded.pixel_scale_.white * 65535, 4080)
    assert_array_equal(loaded.predict_proba(counts), network.predict_proba(counts))


def test_one_missing_pixel_among_photographs(data_dir):
    data = datasets.load(data_dir / "stl10-64", "train").subset(slice(1200))
    images, labels = np.asarray(data.images)[:, ::2, ::2] / np.float32(255), data.labels
    model = learn.make_classifier("fast", 0).set_params(features__n_filters=48, features__n_patches=20_000)
    clean = model.fit(images[:800], labels[:800]).score(images[800:], labels[800:])
    images[7, 10, 10] = -9999
    assert model.fit(images[:800], labels[:800]).score(images[800:], labels[800:]) > clean - 0.02 > 0.35


def test_fractions_among_counts_are_named(make):
    mixed = IMAGES.astype(np.float32)
    model = make().fit(mixed)
    mixed[3], mixed[4], mixed[5] = 0, 1e-6, mixed[5] / 400  # blank and near-black ones pass
    model(mixed)
    mixed[25:] /= 255
    for use in (model, make().fit):
        with pytest.raises(ValueError, match=r"image \d+ is on another scale.*stops at 1,"):
            use(mixed)
    make(check_images=False).fit(mixed)(mixed)


def test_one_tile_of_reflectances_for_a_model_of_counts_with_a_band_in_metres(make):
    tiles = np.concatenate([IMAGES.astype(np.int16) * 30, 500 + IMAGES[..., :1].astype(np.int16)], axis=3)
    model = make().fit(tiles)
    model(tiles[:1] / [1, 1, 1, 1000])  # one band may well be near zero
    with pytest.raises(ValueError, match="image 0 is on another scale"):
        model(tiles[:1] / [1e4, 1e4, 1e4, 1])
