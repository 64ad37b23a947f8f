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


@pytest.mark.parametrize("kind", uneven.KINDS)
def test_normalising_uneven_data(kind):
    rng = np.random.default_rng(6)
    x, weight = kind(rng, (2, 3, 50, 60), 2).astype("f"), rng.standard_normal((32, 3, 6, 6), "f")
    gains = abs(weight).sum((1, 2, 3))[:, None, None]
    result, expected = fc.conv2d(x, weight, normalize=1e-8), reference.layer(x, weight, normalize=1e-8)
    np.testing.assert_allclose(result / gains, expected / gains, rtol=0, atol=1e-4)
