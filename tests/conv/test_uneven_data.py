"""Stars, masks, no-data regions and extreme scales, through each way into a layer."""

import numpy as np
import pytest
import reference
import uneven

import fastconv as fc
from fastconv._stream import blocks

MEANS = np.full((16, 1, 9, 9), 1 / 81, np.float32)
ALGORITHMS = pytest.mark.parametrize("algorithm", ["auto", "direct", "fft"])
FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@ALGORITHMS
@pytest.mark.parametrize("filters", [1, 16])
def test_what_lies_beside_a_window_does_not_reach_it(isa, algorithm, filters):
    def means(x):
        return fc.conv2d(np.float32(x)[None], MEANS[:filters], algorithm=algorithm)

    y, x = np.indices((128, 128))
    np.testing.assert_allclose(means(1 + 1e7 * np.exp(-((y - 64) ** 2 + (x - 64) ** 2) / 8))[:, :35], 1, 1e-4)
    for mark in -9999, -999999, -1e9:
        np.testing.assert_allclose(means(np.where(x < 70, 1, mark))[..., :62], 1, 1e-4)
    assert np.count_nonzero(means(1e9 * ((x == 60) & (y == 60)))) == filters * 81
    on_a_mask = means((abs(x - 54.5) < 5) & (abs(y - 54.5) < 5))
    assert (on_a_mask > 0).sum() == np.count_nonzero(on_a_mask) == filters * 324


@FLOATS
@pytest.mark.parametrize("kind", uneven.KINDS)
@pytest.mark.parametrize(
    ("weight_shape", "algorithm"),
    [((20, 2, 13, 11), "fft"), ((2, 2, 21, 25), "fft"), ((20, 3, 3, 3), "winograd")],
)
def test_tiles_that_need_several_passes(isa, dtype, kind, weight_shape, algorithm):
    rng = np.random.default_rng(1)
    x, weight = kind(rng, (1, weight_shape[1], 70, 110), 2).astype(dtype), 1 + rng.random(weight_shape, dtype)
    result = fc.conv2d(x, weight, padding=2, algorithm=algorithm, workers=1)
    reference.assert_local(result, x, weight, padding=2)
    np.testing.assert_array_equal(fc.conv2d(x, weight, padding=2, algorithm=algorithm, workers=3), result)


@FLOATS
@pytest.mark.parametrize("kind", uneven.KINDS)
@pytest.mark.parametrize(("side", "algorithm", "groups"), [(9, "fft", 1), (9, "fft", 2), (3, "winograd", 1)])
def test_a_bias_excuses_only_its_own_share_of_error(isa, dtype, kind, side, algorithm, groups):
    rng = np.random.default_rng(7)
    x = kind(rng, (1, 4, 50, 70), 2).astype(dtype)
    weight, bias = 1 + rng.random((40, 4 // groups, side, side), dtype), np.full(40, 1e6, dtype)
    weight[np.arange(40) != 33] *= 1e-4
    bias[33] = rng.choice([1e-9, 1e-3, 10, -1e4])
    result = fc.conv2d(x, weight, bias, groups=groups, algorithm=algorithm, workers=1)
    reference.assert_local(result, x, weight, bias, groups=groups)
    np.testing.assert_array_equal(
        fc.conv2d(x, weight, bias, groups=groups, algorithm=algorithm, workers=7), result
    )


@pytest.mark.parametrize("kind", uneven.KINDS)
def test_streamed_tiles(monkeypatch, tmp_path, kind):
    monkeypatch.setattr(blocks, "LARGEST_BYTES", 400_000)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1, 1, 120, 130))
    x[:] = kind(np.random.default_rng(2), x.shape, 2)
    reference.assert_local(fc.FilterBank(MEANS, algorithm="fft")(x), np.array(x), MEANS)


@pytest.mark.parametrize("kind", uneven.KINDS[:-2])
@pytest.mark.parametrize("side", [3, 9])
def test_the_input_gradient(kind, side):
    rng = np.random.default_rng(3)
    dy, weight = kind(rng, (2, 24, 40, 44), 2).astype("f"), rng.random((24, 24, side, side), "f")
    dx, *_ = fc.conv2d_backward(dy, np.zeros_like(dy), weight, padding=side // 2)
    reference.assert_local(dx, dy, weight.swapaxes(0, 1)[..., ::-1, ::-1], padding=side // 2)


@FLOATS
@ALGORITHMS
@pytest.mark.parametrize("activation", [None, "relu", "split_relu"])
@pytest.mark.parametrize("pooling", [{"pool_size": 2}, {"pool_size": 7, "pool_stride": 2}, {"pool_grid": 1}])
def test_a_mean_of_the_largest_values(dtype, algorithm, activation, pooling):
    value = np.finfo(dtype).max * dtype(0.9)
    x, weight = np.full((2, 1, 150, 40), value), np.full((3, 1, 2, 2), 0.25, dtype)
    x[1] = 1e-3
    result = fc.conv2d(x, weight, activation=activation, pool="mean", algorithm=algorithm, **pooling)
    np.testing.assert_allclose(result[0, :3], value, rtol=4e-6)
    np.testing.assert_allclose(result[1, :3], 1e-3, rtol=4e-6)


@ALGORITHMS
@pytest.mark.parametrize("filters", [1, 24])
@pytest.mark.parametrize(
    ("dtype", "scale", "data"),
    [("f", 2e-38, 1e10), ("f", 1e36, 1e-30), ("d", 3e-308, 1e100), ("d", 1e305, 1e-300)],
)
def test_weights_near_the_ends_of_their_range(algorithm, filters, dtype, scale, data):
    rng = np.random.default_rng(4)
    x, weight = rng.standard_normal((2, 2, 40, 40)) * data, (1 + rng.random((filters, 2, 9, 9))) * scale
    x, weight = x.astype(dtype), weight.astype(dtype)
    reference.assert_local(fc.conv2d(x, weight, algorithm=algorithm), x, weight)


@ALGORITHMS
@pytest.mark.parametrize("eps", [1e-8, 0.1])
@pytest.mark.parametrize(
    ("dtype", "level", "noise", "allowed"), [("d", 6.371e6, 0.1, 1e-7), ("f", 3e4, 0.1, 1e-4)]
)
@pytest.mark.parametrize("other", [0, -9999, 1e12, np.nan])
@pytest.mark.parametrize("where", [np.s_[0, 0], np.s_[:, :30], np.s_[:, :60]])
def test_normalising_beside_another_level(algorithm, eps, dtype, level, noise, allowed, other, where):
    rng = np.random.default_rng(5)
    x, weight = (
        (level + noise * rng.standard_normal((1, 1, 40, 80))).astype(dtype),
        rng.standard_normal((16, 1, 5, 5), dtype),
    )
    x[0, 0][where] = other
    result = fc.conv2d(x, weight, normalize=eps, algorithm=algorithm)
    np.testing.assert_allclose(
        result, reference.layer(x, weight, normalize=eps).astype(float), rtol=0, atol=allowed
    )


@ALGORITHMS
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("level", [3, 10, 30, 60, 100, 250])
def test_normalising_a_bright_area_keeps_the_digits_of_its_type(algorithm, dtype, level):
    rng = np.random.default_rng(11)
    x, weight = rng.standard_normal((1, 1, 40, 50), dtype), rng.standard_normal((8, 1, 5, 5), dtype)
    x[..., 10:] += level
    largest = np.array(5)  # no value of a normalised patch passes the root of its size
    np.testing.assert_allclose(
        fc.conv2d(x, weight, normalize=0.01, algorithm=algorithm),
        reference.layer(x, weight, normalize=0.01).astype(float),
        rtol=0,
        atol=reference.contract(x.dtype, largest, weight),
    )


@pytest.mark.parametrize("kind", uneven.KINDS)
def test_normalising_uneven_data(kind):
    rng = np.random.default_rng(6)
    x, weight = kind(rng, (2, 3, 50, 60), 2).astype("f"), rng.standard_normal((32, 3, 6, 6), "f")
    gains = abs(weight).sum((1, 2, 3))[:, None, None]
    result, expected = fc.conv2d(x, weight, normalize=1e-8), reference.layer(x, weight, normalize=1e-8)
    np.testing.assert_allclose(result / gains, expected / gains, rtol=0, atol=1e-4)


@ALGORITHMS
@pytest.mark.parametrize(
    "scales", [(1e155, 1e155), (1e-155, 1e-155), (1e200, 1e-200), (3e307, 1), (1, 1e-315)]
)
@pytest.mark.parametrize("eps", [0, 1e-300, 0.1])
def test_normalising_values_whose_squares_do_not_fit(algorithm, scales, eps):
    rng = np.random.default_rng(7)
    x, weight = rng.uniform(-4, 4, (2, 2, 20, 40)), rng.standard_normal((5, 2, 5, 5))
    left, right = np.s_[..., :16], np.s_[..., 20:]
    x *= np.repeat(scales, 20)
    result = fc.conv2d(x, weight, normalize=eps, algorithm=algorithm)
    assert np.isfinite(result).all()
    for part, data, scale in zip((left, right), np.split(x, 2, -1), scales, strict=True):
        if (scaled_eps := eps / scale / scale) < np.inf:
            expected = reference.layer(data / scale, weight, normalize=scaled_eps).astype(float)
            np.testing.assert_allclose(result[part], expected, rtol=0, atol=1e-9)


@ALGORITHMS
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 3, "groups": 2, "activation": "split_relu"},
        {"dilation": 2, "pool": "max", "pool_size": 3, "layout": "NHWC", "activation": "tanh"},
    ],
)
def test_normalising_detail_on_several_levels(algorithm, dtype, options):
    rng = np.random.default_rng(8)
    levels = [0, 1e12, -3e9, 5e11] if dtype == "d" else [0, 1e5, -3e5, 1e-4]
    x = (rng.integers(0, 64, (3, 2, 24, 80)) / 64 + np.repeat(levels, 20)).astype(dtype)
    x[1] = rng.random(x.shape[1:])
    x = np.moveaxis(x, 1, -1) if "layout" in options else x
    weight, bias = rng.standard_normal((6, 2 // options.get("groups", 1), 5, 5), dtype), rng.random(6, dtype)
    result = fc.conv2d(x, weight, bias, normalize=1e-8, algorithm=algorithm, **options)
    expected = reference.layer(x, weight, bias, normalize=1e-8, **options).astype(float)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 if dtype == "f" else 1e-9)


@pytest.mark.parametrize("options", [{}, {"groups": 2, "activation": "split_relu"}, {"layout": "NHWC"}])
def test_a_value_that_is_not_finite_reaches_only_connected_filters(options):
    rng = np.random.default_rng(9)
    x, weight = rng.random((5, 6 * options.get("groups", 1), 12, 12)), rng.standard_normal((20, 6, 3, 3))
    table = (rng.random((20, 6)) < 0.4) | (np.arange(6) == 0)
    x[0, 2, 5, 5], x[1, :, 3, 3], x[2, -1, 0, 0], x[2, 3, 8, 8] = np.nan, np.nan, np.inf, np.nan
    x[3, range(6), range(0, 12, 2), 4] = -np.inf
    x = np.moveaxis(x, 1, -1) if "layout" in options else x
    result = fc.conv2d(x, weight, connections=table, **options)
    with np.errstate(invalid="ignore"):
        expected = reference.layer(x, weight, connections=table, **options).astype(float)
    np.testing.assert_allclose(result, expected, atol=1e-12)


@FLOATS
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_a_steep_line_among_several_channels_and_filters(isa, dtype, groups, padding_mode):
    rng = np.random.default_rng(10)
    reach = 80 if dtype == np.float32 else 690
    x = (rng.standard_normal((1, 2 * groups, 5000)) * np.exp(np.linspace(reach, -reach, 5000))).astype(dtype)
    x[0, 0, [3, 4990]] = np.nan, np.inf
    weight = rng.standard_normal((2 * groups, 2, 1500), dtype) / 1500
    options = {"padding": 700, "groups": groups, "padding_mode": padding_mode}
    reference.assert_local(fc.conv1d(x, weight, algorithm="fft", **options), x, weight, **options)
