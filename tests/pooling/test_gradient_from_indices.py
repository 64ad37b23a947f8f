"""max_pool2d_backward, given the indices."""

import numpy as np
import pooling_reference as ref
import pytest

import fastconv as fc


def arrays(shape, last=False):
    """dy, x and indices for 3x3 windows with stride 2. The indices lie anywhere in their maps."""
    rng, x = np.random.default_rng(0), np.zeros(shape, "f4")
    pooled = fc.max_pool2d(x, 3, 2).shape
    dy, indices = rng.integers(1, 99, pooled).astype("f4"), rng.integers(0, shape[2] * shape[3], pooled)
    return [ref.stored_as(array, "last") if last else array for array in (dy, x, indices)]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 3, 3), (9, 3, 70, 51), (2, 21, 9, 8), (1, 200, 45, 47)])
def test_each_share_goes_where_its_index_says(isa, shape, last, workers):
    dy, x, indices = arrays(shape, last)
    for given in indices, np.sort(indices, axis=2), np.zeros_like(indices):
        dx = fc.max_pool2d_backward(dy, x, 3, 2, indices=given, workers=workers)
        np.testing.assert_array_equal(dx, ref.scatter(dy, given, shape))


@pytest.mark.parametrize("dtype", ["u1", "i2", ">i4", "u8", ">i8"])
def test_any_integers_and_only_the_shape_of_x(dtype):
    dy, x, indices = arrays((2, 3, 9, 11))
    stand_in = np.broadcast_to(np.float64(np.nan), x.shape)
    dx = fc.max_pool2d_backward(dy[::-1], stand_in, 3, 2, indices=indices.astype(dtype)[::-1])
    assert dx.dtype == np.float64
    np.testing.assert_array_equal(dx[::-1], ref.scatter(dy, indices, x.shape))


def test_one_map_as_lists_and_an_empty_batch():
    dx = fc.max_pool2d_backward([[5, 7]], np.zeros((2, 3)), 2, 1, indices=[[4, 4]])
    assert dx.tolist() == [[0, 0, 0], [0, 12, 0]]
    dy, x, indices = arrays((0, 3, 9, 11))
    assert fc.max_pool2d_backward(dy, x, 3, 2, indices=indices).shape == x.shape


@pytest.mark.parametrize("stray", [-1, 35 * 41, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("where", [(0, 0, 0, 0), (2, 1, 5, 7), (4, 2, 16, 19)])
@pytest.mark.parametrize(("channels", "last"), [(3, False), (3, True), (20, True)])
def test_an_index_outside_its_map_is_named(isa, channels, last, where, stray):
    dy, x, indices = arrays((5, channels, 35, 41), last)
    indices[where] = stray
    with pytest.raises(ValueError, match="35x41 map run from 0 to 1434") as error:
        fc.max_pool2d_backward(dy, x, 3, 2, indices=indices)
    assert f"{stray} at {where}" in str(error.value)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("dtype", "bound"), [("f4", 4e-6), ("f8", 1e-14)])
@pytest.mark.parametrize("side", [14, 63])
def test_a_star_that_wins_every_window_does_not_drift(isa, side, dtype, bound, last):
    x = np.zeros((2, 5, 2 * side - 1, 2 * side - 1), dtype)
    x[..., side - 1, side - 1] = 1
    y, indices = fc.max_pool2d(x := ref.stored_as(x, "last") if last else x, side, 1, return_indices=True)
    dy = np.full_like(y, 0.1)
    expected = x * float(dy.flat[0]) * side**2
    dy[1, 4, 0, 0] = expected[1, 4, side - 1, side - 1] = np.inf
    np.testing.assert_allclose(fc.max_pool2d_backward(dy, x, side, 1, indices=indices), expected, rtol=bound)
    indices[1, 2, 3, 4] = -1
    with pytest.raises(ValueError, match="indices has -1"):
        fc.max_pool2d_backward(dy, x, side, 1, indices=indices)


def test_indices_of_another_shape_or_kind_are_refused():
    dy, x, indices = arrays((2, 3, 9, 11))
    with pytest.raises(ValueError, match=r"indices has shape \(1, 3, 4, 5\)"):
        fc.max_pool2d_backward(dy, x, 3, 2, indices=indices[:1])
    with pytest.raises(TypeError, match="indices must be integers, not float32"):
        fc.max_pool2d_backward(dy, x, 3, 2, indices=dy)
    with pytest.raises(ValueError, match=f"indices has {2**64 - 1} at"):
        fc.max_pool2d_backward(dy, x, 3, 2, indices=np.full(dy.shape, 2**64 - 1, np.uint64))
