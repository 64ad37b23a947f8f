"""The accuracy contract on the inputs that strain it."""

import numpy as np
import pytest
import reference

import fastconv as fc

FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])
ALGORITHMS = pytest.mark.parametrize("algorithm", ["auto", "direct", "fft", "winograd"])


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("filters", [1, 40])
@pytest.mark.parametrize(
    ("algorithm", "side"), [("auto", 3), ("auto", 13), ("fft", 3), ("fft", 13), ("winograd", 3)]
)
def test_one_nan_reaches_one_window(isa, algorithm, side, filters):
    x = normal((1, 1, 101, 101), np.float32)
    x[0, 0, 50, 50] = np.nan
    result = fc.conv2d(x, normal((filters, 1, side, side), np.float32), padding=side - 1, algorithm=algorithm)
    assert np.isnan(result).sum() == filters * side * side


def _one(x, value):
    x[0, 0, 20, 21] = value


def _scattered(x, value):
    x[0, -1, ::13, ::11] = value


def _all_but_an_island(x, value):
    island = x[..., 15:27, 15:27].copy()
    x[...] = value
    x[..., 15:27, 15:27] = island


def _alone_in_its_channel(x, value):
    x[0, 0] = 0
    x[0, 0, 5:30, 5:30] = value


@FLOATS
@ALGORITHMS
@pytest.mark.parametrize("value", [1e18, -3.4e38])
@pytest.mark.parametrize("spoil", [_one, _scattered, _all_but_an_island, _alone_in_its_channel])
@pytest.mark.parametrize(("channels", "filters"), [(1, 1), (3, 20), (16, 20)])
def test_outliers_stay_in_their_windows(dtype, algorithm, value, spoil, channels, filters):
    clean, bias = normal((2, channels, 44, 47), dtype), normal(filters, dtype)
    weight = normal((filters, channels, 3, 3), dtype, 1) / 200
    x = clean.copy()
    spoil(x, value)
    result, expected = fc.conv2d(x, weight, bias, algorithm=algorithm), reference.layer(x, weight, bias)
    touched = reference.layer(abs(x) > 1e9, np.ones_like(weight)) > 0
    assert abs(result - expected)[~touched].max() <= reference.contract(dtype, clean, weight, bias)
    assert abs(result - expected)[touched].max() <= reference.contract(dtype, x, weight, bias)


@pytest.mark.parametrize("algorithm", ["fft", "winograd"])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_hot_pixel_is_an_outlier_at_any_scale(algorithm, scale):
    clean, weight = normal((1, 2, 40, 40), np.float32) * np.float32(scale), normal((20, 2, 3, 3), np.float32)
    x = clean.copy()
    x[0, 1, 9, 9] = 1e6 * scale
    error = abs(fc.conv2d(x, weight, algorithm=algorithm) - reference.layer(x, weight))
    error[..., 7:10, 7:10] = 0
    assert error.max() <= reference.contract(np.float32, clean, weight)


def test_a_large_value_does_not_wipe_out_small_ones():
    result = fc.conv1d([[1e18, 0, 0, 1, 1]], [[[1.0, 1.0]]], padding=1)
    assert result.tolist() == [[1e18, 1e18, 0, 1, 2, 1]]


@FLOATS
@pytest.mark.parametrize(
    ("algorithm", "side"), [("auto", 3), ("auto", 4), ("fft", 5), ("winograd", 2), ("winograd", 3)]
)
@pytest.mark.parametrize("pool", [{}, {"pool": "max", "pool_size": 1}])
def test_single_taps_on_extreme_data_meet_the_contract(isa, dtype, algorithm, side, pool):
    # The bound is tightest for a filter of one tap, and a transform is worst on data of full amplitude.
    weight = np.eye(side * side, dtype=dtype).reshape(-1, 1, side, side).repeat(4, 0) * dtype(0.7)
    x = np.sign(normal((2, 1, 90, 90), dtype)) * (1 - abs(normal((2, 1, 90, 90), dtype, 1)) / 50)
    error = abs(fc.conv2d(x, weight, algorithm=algorithm, **pool) - reference.layer(x, weight)).max()
    assert error <= reference.contract(dtype, x, weight)


@FLOATS
@pytest.mark.parametrize("algorithm", ["auto", "direct", "fft"])
@pytest.mark.parametrize("shape", [(17, 1, 200, 200), (17, 9000, 1, 1), (1, 600, 3, 3)])
@pytest.mark.parametrize("value", [0.1, 1 / 3, 0.7])
def test_long_sums_do_not_drift(dtype, algorithm, shape, value):
    x, weight = np.full((1, shape[1], shape[2] + 1, shape[3] + 1), value, dtype), np.ones(shape, dtype)
    exact = float(dtype(value)) * weight[0].size
    assert abs(fc.conv2d(x, weight, algorithm=algorithm) - exact).max() <= reference.contract(
        dtype, x, weight
    )


@FLOATS
@pytest.mark.parametrize(
    ("shape", "pooling"),
    [
        ((900, 900), {"pool_grid": 1}),
        ((1, 400_000), {"pool_grid": 1}),
        ((700, 700), {"pool_size": 650, "pool_stride": 25}),
        ((1, 90_000), {"pool_size": (1, 80_000), "pool_stride": 5000}),
        ((1, 2000), {"pool_grid": 1}),
    ],
)
@pytest.mark.parametrize("algorithm", ["auto", "direct"])
@pytest.mark.parametrize("value", [0.1, 1 / 3, 0.7])
def test_large_pooling_regions_do_not_drift(dtype, shape, pooling, algorithm, value):
    x, weight = np.full((1, 1, *shape), value, dtype), np.ones((3, 1, 1, 1), dtype)
    result = fc.conv2d(x, weight, pool="mean", algorithm=algorithm, **pooling)
    assert abs(result - x.flat[0]).max() <= reference.contract(dtype, x, weight)


@ALGORITHMS
@pytest.mark.parametrize("pool", ["mean", "max", "sum"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_regions_larger_than_a_unit(algorithm, pool, layout):
    x = normal((2, 2, 301, 413) if layout == "NCHW" else (2, 301, 413, 2), np.float32)
    weight = normal((5, 2, 3, 3), np.float32)
    options = {"activation": "split_relu", "pool": pool, "pool_grid": 2, "layout": layout}
    result = fc.conv2d(x, weight, algorithm=algorithm, **options)
    np.testing.assert_allclose(result, reference.layer(x, weight, **options), rtol=4e-6)


def activate(z, activation, filters):
    return fc.conv1d(z[None], np.ones((filters, 1, 1), z.dtype), activation=activation, algorithm="direct")[
        -1
    ]


@pytest.mark.parametrize("filters", [1, 64])
@pytest.mark.parametrize(("dtype", "reach", "error"), [(np.float32, 87, 1e-6), (np.float64, 700, 2e-15)])
def test_activations_keep_their_range_and_relative_accuracy(isa, dtype, reach, error, filters):
    sizes = np.r_[np.geomspace(1e-30, reach, 3000), np.linspace(0, 20, 3000)]
    z = np.r_[sizes, -sizes].astype(dtype)
    sigmoid, tanh = activate(z, "sigmoid", filters), activate(z, "tanh", filters)
    assert sigmoid.min() >= 0 and sigmoid.max() <= 1 and abs(tanh).max() <= 1
    # Far in the tail, the sigmoid magnifies the last bit of z by |z|.
    allowed = error + np.finfo(dtype).eps * abs(z)
    assert (abs(sigmoid * (1 + np.exp(-z.astype(np.longdouble))) - 1) <= allowed).all()
    np.testing.assert_allclose(tanh, np.tanh(z.astype(float)), rtol=error)


@FLOATS
@pytest.mark.parametrize("filters", [1, 64])
def test_activations_at_the_extremes(isa, dtype, filters):
    z = np.array([-18, 89, -1000, 0, np.inf, -np.inf, 3e38, -3e38, np.nan], dtype)
    np.testing.assert_allclose(
        activate(z, "sigmoid", filters), [1.523e-8, 1, 0, 0.5, 1, 0, 1, 0, np.nan], rtol=1e-4
    )
    np.testing.assert_array_equal(activate(z, "tanh", filters)[1:], [1, -1, 0, 1, -1, 1, -1, np.nan])
    np.testing.assert_array_equal(activate(z, "relu", filters), np.maximum(z, 0))


def test_fused_max_pooling_keeps_nan(isa):
    x = np.array([[1, np.nan, np.nan, 2, -np.inf, -np.inf]])
    np.testing.assert_array_equal(
        fc.conv1d(x, [[[1.0]]], pool="max", pool_size=2), [[np.nan, np.nan, -np.inf]]
    )


def test_non_finite_weights_spoil_only_their_own_filter():
    x, weight = normal((4, 3, 40, 40), np.float32), normal((64, 3, 9, 9), np.float32)
    weight[5, 1, 2, 3] = np.inf
    result = fc.conv2d(x, weight)
    np.testing.assert_array_equal(result[:, 5], reference.layer(x, weight[5:6])[:, 0])
    reference.assert_local(np.delete(result, 5, 1), x, np.delete(weight, 5, 0))
    with pytest.raises(ValueError, match="NaN or infinity"):
        fc.conv2d(x, weight, algorithm="fft")


@pytest.mark.parametrize("eps", [0, 1e-10])
def test_normalising_flat_and_nearly_flat_patches(eps):
    x = np.full((1, 1, 30, 30), 0.6, np.float32)
    x[..., 10:20, :] += normal((10, 30), np.float32) * 1e-3
    x[..., 20:, :] = normal((10, 30), np.float32)
    weight, bias = normal((32, 1, 5, 5), np.float32), normal(32, np.float32)
    result = fc.conv2d(x, weight, bias, normalize=eps, algorithm="fft")
    np.testing.assert_array_equal(result[0, :, :6], np.broadcast_to(bias[:, None, None], (32, 6, 26)))
    np.testing.assert_allclose(
        result[:, :, 6:], reference.layer(x, weight, bias, normalize=eps)[:, :, 6:], atol=1e-4
    )
