import numpy as np
import pooling_reference as ref
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastconv as fc


@settings(max_examples=60)
@given(ref.cases((2,)), st.sampled_from(["f4", "f8", "u1"]), st.sampled_from(ref.VIEWS), st.booleans())
def test_against_numpy(isa, case, dtype, view, last):
    case = ref.Case(case.shape, tuple(map(min, case.kernel, case.shape[2:])), case.stride, (0, 0), (1, 1))
    x = np.maximum(ref.random_array(0, case.shape, dtype), 0)
    stored, layout = ref.stored_as(ref.to_layout(x, last), view), "NHWC" if last else "NCHW"
    indices = np.stack([index for index, _, _ in case.taps()])
    flat = x.reshape(*x.shape[:2], -1).astype(np.longdouble)
    windows = flat[:, :, indices]
    totals = windows.sum(2)

    mean = fc.stochastic_pool2d(stored, case.kernel, case.stride, layout=layout)
    assert mean.dtype == ("f4" if dtype == "f4" else "f8")
    expected = (windows**2).sum(2) / np.where(totals > 0, totals, 1)
    ref.assert_close(ref.from_layout(mean, last), expected, ref.largest(x))

    drawn = fc.stochastic_pool2d(stored, case.kernel, case.stride, rng=1, return_indices=True, layout=layout)
    values, where = (ref.from_layout(part, last) for part in drawn)
    assert (where[:, :, None] == indices).any(2).all()
    np.testing.assert_array_equal(
        np.take_along_axis(flat, where.reshape(*x.shape[:2], -1), 2).ravel(), values.ravel()
    )
    np.testing.assert_array_equal(values > 0, totals > 0)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("window", [[[1, 0], [4, 3]], [[0, 2, 5], [1, 0, 3], [8, 1, 0]]])
def test_draws_are_independent_and_in_proportion(isa, window, layout):
    window = np.float32(window)
    x = ref.to_layout(np.tile(window, (2, 3, 100, 100)), layout == "NHWC")
    drawn = ref.from_layout(fc.stochastic_pool2d(x, len(window), rng=0, layout=layout), layout == "NHWC")
    chances = {value: window[window == value].sum() / window.sum() for value in np.unique(window)}
    for value, chance in chances.items():
        assert abs((drawn == value).mean() - chance) <= 4.5 * np.sqrt(chance * (1 - chance) / drawn.size)
    for axis in range(4):
        repeats = (np.diff(drawn, axis=axis) == 0).mean()
        assert repeats == pytest.approx(sum(chance**2 for chance in chances.values()), abs=0.012)


def test_the_seed_alone_decides_the_draws():
    x = np.random.default_rng(0).random((4, 8, 64, 64), np.float32)
    expected = fc.stochastic_pool2d(x, 3, 2, rng=5, workers=1)
    np.testing.assert_array_equal(
        fc.stochastic_pool2d(ref.stored_as(x, "last"), 3, 2, rng=5, workers=3), expected
    )
    rng = np.random.default_rng(5)
    np.testing.assert_array_equal(fc.stochastic_pool2d(x, 3, 2, rng=rng), expected)
    assert (fc.stochastic_pool2d(x, 3, 2, rng=rng) != expected).any()


@pytest.mark.parametrize("rng", [None, 0])
@pytest.mark.parametrize("value", [0, 1e-44, 1e-30, 3e38, np.inf, np.nan])
def test_extreme_values(isa, value, rng):
    x = np.float32([[value, value, 1, 1], [0, value, 1, 1]])
    np.testing.assert_allclose(fc.stochastic_pool2d(x, 2, rng=rng), np.float32([[value, 1]]), rtol=1e-6)


def test_bad_input():
    with pytest.raises(ValueError, match=r"negative.*-2"):
        fc.stochastic_pool2d([[np.nan, -2], [1, 1]], 2)
    with pytest.raises(ValueError, match="rng"):
        fc.stochastic_pool2d(np.ones((2, 2)), 2, return_indices=True)
    assert fc.stochastic_pool2d(np.ones((0, 3, 4, 4)), 2, rng=0).shape == (0, 3, 2, 2)
