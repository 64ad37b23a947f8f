import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from fastconv import learn
from fastconv.learn import _least_squares


def problem(n, features=30):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, features)) * rng.uniform(1, 3, features) + 5
    return X, X @ rng.normal(size=(features, 2)) + rng.normal(size=(n, 2)), rng.exponential(size=n)


@pytest.mark.parametrize("n", [20, 50], ids=["wide", "tall"])
def test_weighted_ridge_matches_refitting_without_each_sample(n):
    X, y, weights = problem(n)
    model = learn.RidgeRegressor(7.0).fit(X, y, weights)
    Z = X / _least_squares.Standardised(X, np.arange(n), weights).scale
    assert_allclose(model.predict(X), Ridge(7.0).fit(Z, y, weights).predict(Z))
    left_out = [Ridge(7.0).fit(Z, y, weights * (np.arange(n) != i)).predict(Z[[i]])[0] for i in range(n)]
    assert_allclose(model.loo_score_, r2_score(y, left_out, sample_weight=weights, multioutput="raw_values"))


def test_each_target_is_fitted_as_it_would_be_alone():
    X, y, noise = problem(100)
    y = np.c_[y[:, 0] * 1e-9, noise * 1e6 + 1e12, np.full(100, 3)]
    together = learn.RidgeRegressor().fit(X, y)
    assert together.alpha_[1] > 100 * together.alpha_[0]
    for target, predicted in zip(y.T, together.predict(X).T, strict=True):
        assert_allclose(learn.RidgeRegressor().fit(X, target).predict(X), predicted, rtol=1e-9)
    assert learn.RidgeRegressor().fit(X, y[:, :1]).predict(X).shape == (100, 1)


def test_a_problem_too_large_to_factor_still_fits_every_sample(monkeypatch):
    X, y, weights = problem(200)
    exact = learn.RidgeRegressor(5.0).fit(X, y, weights).predict(X)
    monkeypatch.setattr(_least_squares, "_MAX_ORDER", 20)
    assert_allclose(learn.RidgeRegressor(5.0).fit(X, y, weights).predict(X), exact, atol=5e-3)


@pytest.mark.parametrize("y", [[1, np.nan, 2], np.ma.masked_equal([1, -9999, 2], -9999), ["a", "b", "c"]])
def test_targets_that_are_not_numbers_are_refused(y):
    with pytest.raises(ValueError, match=r"NaN|masked|float"):
        learn.RidgeRegressor().fit(np.eye(3), y)


def test_a_regressor_finds_the_angle_of_stripes_and_is_saved(tmp_path):
    rng = np.random.default_rng(0)
    angle, (rows, columns) = rng.uniform(0, 1.5, (200, 1, 1)), np.indices((16, 16))
    images = 0.5 + 0.3 * np.sin(
        rows * np.cos(angle) + columns * np.sin(angle) + rng.uniform(0, 7, angle.shape)
    )
    model = learn.make_regressor(random_state=0).set_params(features__n_filters=16, features__n_patches=2000)
    assert model.fit(images[:150], angle.ravel()[:150]).score(images[150:], angle.ravel()[150:]) > 0.95
    learn.save(model, tmp_path / "model.npz")
    assert_array_equal(learn.load(tmp_path / "model.npz").predict(images), model.predict(images))


@pytest.mark.parametrize("preset", ["fast", "accurate", "ufldl"])
def test_a_band_in_metres_beside_reflectances(preset):
    rng = np.random.default_rng(0)
    green, texture, height, roughness = targets = rng.random((4, 200, 1, 1))
    images = rng.normal(0.2, 0.02, (200, 16, 16, 4))
    images[..., 1] += 0.1 * green
    images[..., 2] += 0.1 * texture * np.sin(np.arange(16) + rng.uniform(0, 7, green.shape))
    images[..., 3] = 3000 * height + 30 * roughness * rng.normal(size=(200, 16, 16))
    targets = targets.reshape(4, 200).T
    model = learn.make_regressor(preset, 0)
    model.set_params(features__n_filters=16, features__n_patches=2000, features__max_iter=10)
    predicted = model.fit(images[:150], targets[:150]).predict(images[150:])
    assert r2_score(targets[150:], predicted, multioutput="raw_values").min() > 0.92


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_band_statistics_follow_the_filters_in_each_region(layout):
    images = np.random.default_rng(0).random((3, 10, 12, 2))
    options = {"pool_grid": 2, "band_statistics": True, "n_patches": 99, "layout": layout}
    given = images if layout == "NHWC" else np.moveaxis(images, 3, 1)
    found = learn.ConvFeatures(1, 3, "gaussian", **options).fit_transform(given)
    found = found.reshape(3, 2, 2, 8) if layout == "NHWC" else np.moveaxis(found.reshape(3, 8, 2, 2), 1, 3)
    region, slope = images[:, 5:, :6], np.hypot(*np.gradient(images, axis=(1, 2)))[:, 5:, :6]
    expected = np.hstack([region.mean((1, 2)), region.std((1, 2)), slope.mean((1, 2))])
    assert_allclose(found[:, 1, 0, 2:], expected, rtol=1e-5)
