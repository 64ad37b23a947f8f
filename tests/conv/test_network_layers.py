"""What whole networks need of a layer: padding modes, residuals, more activations, and the transpose."""

import pickle

import dask.array as da
import numpy as np
import pytest
import reference

import fastconv as fc
from fastconv._stream import blocks

rng = np.random.default_rng(0)
WEIGHT, BIAS = rng.standard_normal((6, 2, 5, 4), "f"), rng.standard_normal(6, "f")


@pytest.mark.parametrize("filters", [1, 40])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-6), (np.float64, 2e-15)])
def test_smooth_activations_keep_their_relative_accuracy(isa, filters, activation, dtype, error):
    sizes = np.r_[np.geomspace(1e-20, 12, 2000), np.linspace(0, 12, 2000), 50, 1e30]
    z = np.r_[sizes, -sizes[:-2]].astype(dtype)
    result = fc.conv1d(z[None], np.ones((filters, 1, 1), dtype), activation=activation)[-1]
    expected = reference.ACTIVATIONS[activation](z.astype(np.longdouble))
    # Far in the tail they magnify the last bit of z by |z|, or by its square.
    magnified = np.minimum(z, 0).astype(float) ** 2 if activation == "gelu" else abs(np.minimum(z, 0))
    assert (abs(result - expected) <= (error + 2 * np.finfo(dtype).eps * magnified) * abs(expected)).all()
    ends = fc.conv1d(
        [[np.inf, -np.inf, -1e30, np.nan]], np.ones((filters, 1, 1), dtype), activation=activation
    )
    np.testing.assert_array_equal(ends[-1], [np.inf, 0, 0, np.nan])


@pytest.mark.parametrize("mode", reference.PADDINGS)
@pytest.mark.parametrize("stride", [1, 2, (3, 5)])
def test_same_padding_follows_each_inputs_size(mode, stride):
    options = {"stride": stride, "padding": "same", "padding_mode": mode}
    bank = fc.FilterBank(WEIGHT, BIAS, **options)
    for shape in (1, 2), (8, 9), (9, 8), (10, 10), (11, 31):
        x = rng.standard_normal((2, 2, *shape), "f")
        assert bank(x).shape[2:] == tuple(np.ceil(np.divide(shape, stride)))
        reference.assert_local(bank(x), x, WEIGHT, BIAS, **options)
        reference.assert_local(fc.conv2d(x, WEIGHT, BIAS, **options), x, WEIGHT, BIAS, **options)


def test_the_gradient_of_same_padding_with_a_stride():
    x, dy = rng.standard_normal((2, 2, 8, 9)), rng.standard_normal((2, 6, 4, 5))
    expected = reference.backward(dy, x, WEIGHT, (2, 2), ((1, 2), (1, 2)))
    for result, truth in zip(fc.conv2d_backward(dy, x, WEIGHT, 2, "same"), expected, strict=True):
        np.testing.assert_allclose(result, truth, atol=1e-12)


@pytest.mark.parametrize("mode", reference.PADDINGS)
@pytest.mark.parametrize("pooling", [{}, {"pool": "max", "pool_size": 3}, {"pool": "mean", "pool_grid": 2}])
@pytest.mark.parametrize("largest", [30_000, 10**8])
@pytest.mark.parametrize("lazy", [False, True])
def test_streamed_blocks_and_tiles(monkeypatch, tmp_path, mode, pooling, largest, lazy):
    monkeypatch.setattr(blocks, "LARGEST_BYTES", largest)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1)
    options = {"stride": (1, 2), "padding": "same", "padding_mode": mode, "activation": "gelu"} | pooling
    x, residual = rng.standard_normal((2, 2, 40, 50), "f"), rng.standard_normal((2, 6, 40, 25), "f")
    np.save(tmp_path / "x.npy", x)
    stored = da.from_array(x, (1, 2, 17, 50)) if lazy else np.load(tmp_path / "x.npy", "r")
    result = np.asarray(fc.FilterBank(WEIGHT, BIAS, **options)(stored, residual=residual))
    expected = reference.layer(x, WEIGHT, BIAS, residual=residual, **options)
    np.testing.assert_allclose(result, expected, atol=reference.contract(np.float32, x, WEIGHT, BIAS))


def test_a_bank_takes_a_residual_or_none():
    x, bank = rng.standard_normal((2, 2, 9, 9), "f"), fc.FilterBank(WEIGHT[:1])
    plain = bank(x)
    np.testing.assert_allclose(bank(x, residual=plain), 2 * plain, atol=1e-5)
    assert bank(x, residual=plain.astype(float)).dtype == np.float64
    np.testing.assert_array_equal(bank(x), plain)
    with pytest.raises(ValueError, match="overlaps an input"):
        bank(x, out=plain, residual=plain)


@pytest.mark.parametrize("spatial", [1, 2, 3])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (2, {"stride": 2}),
        (4, {"stride": 2, "padding": 1, "groups": 2}),
        (3, {"stride": 2, "padding": 1, "output_padding": 1}),
        (2, {"stride": 3, "dilation": 4, "output_padding": 3}),
        (1, {"stride": 2, "padding": 1}),
    ],
)
def test_the_transpose_is_torchs(spatial, kernel, options):
    torch = pytest.importorskip("torch")
    x, weight = rng.standard_normal((2, 4, *[5] * spatial)), rng.standard_normal((4, 3, *[kernel] * spatial))
    bias, name = rng.standard_normal(3 * options.get("groups", 1)), f"conv_transpose{spatial}d"
    expected = getattr(torch.nn.functional, name)(*map(torch.from_numpy, (x, weight, bias)), **options)
    np.testing.assert_allclose(getattr(fc, name)(x, weight, bias, **options), expected, atol=1e-13)
    bank = pickle.loads(pickle.dumps(fc.TransposedBank(weight, bias, activation="silu", **options)))
    np.testing.assert_allclose(bank(x[0]), torch.nn.functional.silu(expected[0]), atol=1e-13)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("output_padding", {"stride": 2, "output_padding": 2}),
        ("leaves no result", {"padding": 9}),
        ("needs 6 channels", {"x": np.ones((1, 2, 4, 4))}),
        ("bias must have shape", {"bias": BIAS}),
        ("activation", {"activation": "split_relu"}),
    ],
)
def test_a_bad_transpose_is_refused(message, options):
    with pytest.raises(ValueError, match=message):
        fc.conv_transpose2d(**{"x": np.ones((1, 6, 4, 4)), "weight": WEIGHT} | options)
