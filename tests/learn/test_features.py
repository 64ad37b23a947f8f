import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from pictures import stripes
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from fastconv import learn
from fastconv.learn import _images
from fastconv.learn._dictionaries import spherical_kmeans

IMAGES, LABELS = stripes(24)


def small(**settings):
    defaults = {"n_filters": 8, "kernel_size": 5, "filters": "kmeans", "n_patches": 2000, "random_state": 0}
    return learn.ConvFeatures(**defaults | settings)


@pytest.mark.parametrize("filters", ["autoencoder", "kmeans"])
def test_features_equal_the_steps_done_patch_by_patch(filters):
    model = small(filters=filters, kernel_size=(5, 4), max_iter=5, pool_grid=3)
    rng = np.random.RandomState(0)
    patches = learn.sample_patches(IMAGES, (5, 4), 2000, random_state=rng)
    every = sliding_window_view(IMAGES / 255, (5, 4), axis=(1, 2)).reshape(-1, 60)
    if filters == "autoencoder":
        zca = learn.ZCA().fit(patches)
        network = learn.SparseAutoencoder(8, max_iter=5, random_state=rng).fit(zca.transform(patches))
        maps = network.transform(zca.transform(every))
    else:

        def normalised(p):
            return (p - p.mean(axis=1, keepdims=True)) / np.sqrt(p.var(axis=1, keepdims=True) + 10 / 255**2)

        zca = learn.ZCA().fit(normalised(patches))
        centres = spherical_kmeans(zca.transform(normalised(patches)), 8, rng, 5)[0]
        z = zca.transform(normalised(every)) @ centres.T
        maps = np.maximum(np.hstack([z, -z]) - 0.25, 0)
    maps = maps.reshape(24, 16, 17, -1)
    cells = [cell for band in np.array_split(maps, 3, axis=1) for cell in np.array_split(band, 3, axis=2)]
    assert_allclose(
        model.fit_transform(IMAGES), np.hstack([cell.mean(axis=(1, 2)) for cell in cells]), atol=1e-4
    )
    assert_allclose(model.feature_maps(IMAGES[3]), maps[3].transpose(2, 0, 1), atol=1e-3)


def test_ready_filters_are_used_as_they_are():
    weight, bias = np.random.default_rng(0).normal(size=(2, 3, 20, 20)) / 30, np.array([1.0, -1.0])
    features = learn.ConvFeatures(filters=(weight, bias), pool_grid=1).fit_transform(IMAGES)
    assert_allclose(features, expit(np.einsum("nhwc,kchw->nk", IMAGES / 255, weight) + bias), atol=1e-5)


def test_patches_are_real_windows_drawn_from_everywhere(monkeypatch):
    monkeypatch.setattr(_images, "_BATCH_VALUES", 150)
    images = np.arange(5 * 2 * 6 * 5).reshape(5, 2, 6, 5)
    windows = sliding_window_view(images, (2, 3, 2), axis=(1, 2, 3)).reshape(-1, 12)
    patches = learn.sample_patches(images, (3, 2), 2000, layout="NCHW", random_state=0)
    assert_array_equal(np.unique(patches, axis=0), windows)


def test_kmeans_recovers_planted_filters():
    rng = np.random.RandomState(0)
    planted = np.linalg.qr(rng.normal(size=(16, 4)))[0].T
    patches = planted[rng.randint(4, size=3000)] * rng.normal(size=(3000, 1)) + rng.normal(
        0, 0.01, (3000, 16)
    )
    filters, curve = spherical_kmeans(patches, 12, rng, 10)
    assert np.abs(planted @ filters.T).max(axis=1).min() > 0.999
    assert curve == sorted(curve, reverse=True)


@pytest.mark.parametrize("filters", ["autoencoder", "kmeans", "patches", "gaussian"])
def test_every_kind_of_filter_classifies_in_a_grid_search(filters):
    pipeline = make_pipeline(
        small(filters=filters, n_filters=24, max_iter=10), learn.CalibratedRidgeClassifier()
    )
    search = GridSearchCV(pipeline, {"convfeatures__pool_grid": [1, 2]}, cv=2, error_score="raise")
    assert search.fit(IMAGES, LABELS).score(*stripes(20, seed=1)) == 1


@pytest.mark.parametrize("preset", ["ufldl", "fast", "accurate"])
@pytest.mark.parametrize("shape", [(16, 16), (17, 31, 3)])
def test_presets_take_small_grey_and_colour_images(preset, shape):
    model = learn.make_classifier(preset, random_state=0)
    model.set_params(features__n_filters=48, features__n_patches=2000, features__max_iter=30)
    assert model.fit(*stripes(60, shape)).score(*stripes(40, shape, seed=1)) >= 0.95


def test_mirror_images_are_averaged_only_where_the_labels_allow():
    diagonals = stripes(60, classes=("rising", "falling"))
    assert not small(mirror="auto").fit(*diagonals).mirror_
    assert not small(mirror="auto").fit(IMAGES).mirror_
    rng = np.random.default_rng(0)
    noise, labels = rng.random((200, 12, 12)), np.arange(200) % 2
    noise[labels == 1, :6] *= 0.8
    model = small(mirror="auto").fit(noise, labels)
    assert model.mirror_
    assert_array_equal(model.transform(noise), model.transform(noise[:, :, ::-1]))


@pytest.mark.parametrize("filters", ["autoencoder", "kmeans"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        lambda x: x.astype(np.int64),
        lambda x: x.astype(">f8"),
        lambda x: x * np.uint16(257),
        lambda x: x.astype(np.uint16) * 16,
        lambda x: x * 40.0,
        lambda x: list(x),
    ],
    ids=["unit", "int64", "floats to 255", "16-bit", "12-bit", "counts", "list"],
)
def test_the_pixel_scale_does_not_change_the_features(filters, convert):
    images = IMAGES.copy()
    images[:, 8:12, 8:12] = 255
    expected = small(filters=filters, max_iter=3).fit_transform(images)
    assert_allclose(small(filters=filters, max_iter=3).fit_transform(convert(images)), expected, atol=2e-3)


def test_layouts_and_grey_batches_agree():
    last = small().fit_transform(IMAGES).reshape(24, 3, 3, 16)
    first = small(layout="NCHW").fit_transform(IMAGES.transpose(0, 3, 1, 2)).reshape(24, 16, 3, 3)
    assert_allclose(first.transpose(0, 2, 3, 1), last, atol=1e-5)
    assert_array_equal(small().fit_transform(IMAGES[..., 0]), small().fit_transform(IMAGES[..., :1]))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_square_root_then_context(layout):
    shape, regions = ((24, 9, 16), 1) if layout == "NHWC" else ((24, 16, 9), 2)
    roots = np.sqrt(small(layout=layout).fit_transform(IMAGES[..., 0])).reshape(shape)
    features = small(layout=layout, sqrt=True, context=2).fit_transform(IMAGES[..., 0])
    assert_allclose(features.reshape(shape), roots + 2 * roots.mean(axis=regions, keepdims=True), rtol=1e-5)


def test_blank_images_and_empty_batches():
    model = small(filters="patches").fit(np.zeros((3, 9, 9)))
    assert_array_equal(model.transform(np.zeros((2, 12, 30))), np.zeros((2, 144)))
    assert model.transform(np.zeros((0, 9, 9))).shape == (0, 144)


def test_images_are_never_all_floats_at_once(monkeypatch):
    monkeypatch.setattr(_images, "_BATCH_VALUES", 1 << 16)
    images = np.random.default_rng(0).integers(256, size=(2000, 32, 32, 3), dtype=np.uint8)
    tracemalloc.start()
    features = small(pool_grid=1).fit_transform(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < features.nbytes + images.nbytes  # as float32 they would take four times images.nbytes


def test_a_dask_array_gives_a_lazy_result():
    da = pytest.importorskip("dask.array")
    model, reads = small(sqrt=True).fit(IMAGES), []
    lazy = da.from_array(IMAGES, chunks=(7, 10, 20, 2))
    watched = lazy.map_blocks(lambda block: reads.append(1) or block, meta=IMAGES[:0])
    features = model.transform(watched)
    assert isinstance(features, da.Array)
    assert (features.shape, features.dtype, reads) == ((24, 144), np.float32, [])
    # A batch of another size may take another algorithm, which rounds differently.
    assert_allclose(features.compute(), model.transform(IMAGES), atol=1e-5)
    assert_array_equal(small(sqrt=True).fit(lazy).filters_, model.filters_)
    grey = small().fit(IMAGES[..., 0])
    assert_allclose(grey.transform(lazy[..., 0]).compute(), grey.transform(IMAGES[..., 0]), atol=1e-5)


def test_hdf5_images_are_read_in_place(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "images.h5", "w") as file:
        stored = file.create_dataset("images", data=IMAGES)
        assert_array_equal(small().fit_transform(stored), small().fit_transform(IMAGES))


def test_conventions_of_scikit_learn():
    """check_estimator feeds 2-D data, so only the checks that need no data apply."""
    for name in ("no_attributes_set_in_init", "parameters_default_constructible", "get_params_invariance"):
        getattr(estimator_checks, f"check_{name}")("ConvFeatures", learn.ConvFeatures())
    with pytest.raises(NotFittedError):
        small().transform(IMAGES)
    before = IMAGES.copy()
    model = small().fit(IMAGES)
    assert_array_equal(
        pickle.loads(pickle.dumps(model)).transform(IMAGES), clone(model).fit_transform(IMAGES)
    )
    assert len(model.get_feature_names_out()) == 144
    assert_array_equal(IMAGES, before)


def with_nan():
    images = IMAGES / 255
    images[5, 0, 0] = np.nan
    return images


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (with_nan(), "image 5 holds NaN"),
        (IMAGES.reshape(24, -1), r"got shape \(24, 1200\)"),
        (IMAGES.transpose(0, 3, 1, 2), 'layout="NCHW"'),
        (IMAGES[..., :2], "3 channels"),
        (IMAGES.astype(float), "divide by 255"),
        ([IMAGES[0], IMAGES[0, 1:]], "differ in shape"),
        (np.ma.masked_greater(IMAGES, 200), "masked"),
    ],
)
def test_bad_images_are_named(images, message):
    with pytest.raises(ValueError, match=message):
        small().fit(IMAGES).transform(images)


@pytest.mark.parametrize(
    "setting",
    [{"filters": "pca"}, {"activation": "swish"}, {"pool": None}, {"pool_grid": 99}, {"n_filters": 0}],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        small(**setting).fit(IMAGES)
