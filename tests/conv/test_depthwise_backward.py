"""The kernels that give all three gradients of a depthwise convolution in one pass."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from test_backward import assert_close, backward, problem

import fastconv as fc


@st.composite
def cases(draw):
    def axis():
        kernel, dilation = draw(st.sampled_from([1, 2, 3, 3, 5])), draw(st.sampled_from([1, 1, 2, 3]))
        span = (kernel - 1) * dilation + 1
        pads = tuple(draw(st.integers(0, span - 1)) for _ in range(2))
        size = max(span - sum(pads), 1) + draw(st.sampled_from([0, 1, 6, 13, 40]))
        return kernel, size, draw(st.sampled_from([1, 1, 2, 3, 5])), pads, dilation

    kernel, size, *geometry = zip(axis(), axis(), strict=True)
    images, channels = draw(st.sampled_from([(1, 8), (3, 16), (2, 37), (40, 9)]))
    options = dict(zip(("stride", "padding", "dilation"), geometry, strict=True), groups=channels)
    return (images, channels, *size), (channels, 1, *kernel), options


@settings(max_examples=50)
@given(cases(), st.sampled_from([np.float32, np.float64]), st.booleans())
def test_any_geometry_matches_the_definition(isa, case, dtype, last):
    x_shape, weight_shape, options = case
    arrays = problem(x_shape, weight_shape, dtype, **options)
    assert_close(backward(*arrays, last, **options), reference.backward(*arrays, **options))


@settings(max_examples=50)
@given(
    st.tuples(
        st.sampled_from([1, 3]), st.sampled_from([1, 3, 16, 37]), *[st.sampled_from([3, 4, 15, 34, 131])] * 2
    ),
    st.sampled_from([1, 2]),
    st.tuples(*[st.tuples(st.integers(0, 1), st.integers(0, 1))] * 2),
    st.sampled_from([np.float32, np.float64]),
    st.booleans(),
)
def test_three_by_three_windows(isa, shape, stride, padding, dtype, last):
    options = {"stride": (stride,) * 2, "padding": padding, "groups": shape[1]}
    arrays = problem(shape, (shape[1], 1, 3, 3), dtype, **options)
    assert_close(backward(*arrays, last, **options), reference.backward(*arrays, **options))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 16, 300, 70), (1, 200, 14, 100), (1500, 8, 4, 4)], ids=["bands", "blocks", "waves"]
)
@pytest.mark.parametrize("stride", [1, 2])
def test_every_way_of_cutting_the_work(isa, shape, stride, last):
    options = {"stride": (stride,) * 2, "padding": ((1, 1),) * 2, "groups": shape[1]}
    arrays = problem(shape, (shape[1], 1, 3, 3), np.float32, **options)
    results = backward(*arrays, last, **options, workers=1)
    assert_close(results, reference.backward(*arrays, **options))
    for result, other in zip(results, backward(*arrays, last, **options, workers=3), strict=True):
        np.testing.assert_array_equal(result, other)
    none, *others = backward(*arrays, last, **options, need_dx=False)
    assert none is None and all(map(np.array_equal, others, results[1:]))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("spoiled", "last"),
    [(0, False), (1, False), (2, False), (0, True), (1, True)],
    ids=["dy", "x", "weight", "dy last", "x last"],
)
def test_a_nan_reaches_only_the_gradients_that_read_it(isa, spoiled, value, last):
    arrays = problem((2, 16, 9, 11), (16, 1, 3, 3), np.float32, groups=16)
    arrays[spoiled][1, 0, 0, -1] = value
    assert_close(backward(*arrays, last, groups=16), reference.backward(*arrays, groups=16))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize("shape", [(2, 16, 500, 250), (250, 16, 1000, 1), (2500, 16, 10, 10)])
def test_long_sums_do_not_drift(isa, dtype, tolerance, shape):
    x, dy = np.full(shape, 0.1, dtype), np.full(shape, 0.7, dtype)
    _, dweight, dbias = fc.conv2d_backward(dy, x, np.ones((16, 1, 1, 1), dtype), groups=16)
    np.testing.assert_allclose(dweight, 250_000 * float(dtype(0.1)) * float(dtype(0.7)), tolerance)
    np.testing.assert_allclose(dbias, 250_000 * float(dtype(0.7)), tolerance)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(16, 16, 127, 127), (2500, 16, 12, 12)])
def test_long_sums_of_three_by_three_windows_do_not_drift(isa, shape, last):
    x = np.full(shape, 0.1, np.float32)
    dy = np.full_like(x[..., 2:, 2:], 0.7)
    _, dweight, dbias = backward(dy, x, np.ones((16, 1, 3, 3), np.float32), last, groups=16)
    np.testing.assert_allclose(dweight, 250_000 * float(x.flat[0]) * float(dy.flat[0]), 4e-6)
    np.testing.assert_allclose(dbias, 250_000 * float(dy.flat[0]), 4e-6)


@settings(max_examples=50)
@given(cases(), st.sampled_from([np.float32, np.float64]), st.booleans(), st.booleans(), st.booleans())
def test_the_transpose_is_the_input_gradient(isa, case, dtype, last, one_axis, strided_out):
    x_shape, weight_shape, options = case
    if one_axis:
        x_shape, weight_shape = ((*shape[:2], shape[3]) for shape in (x_shape, weight_shape))
        options |= {name: options[name][1:] for name in ("stride", "padding", "dilation")}
    rng, axes = np.random.default_rng(0), len(x_shape) - 2
    x, weight, bias = (rng.standard_normal(shape, dtype) for shape in (x_shape, weight_shape, x_shape[1]))
    dy = getattr(fc, f"conv{axes}d")(x, weight, **options)
    expected = reference.backward(dy, x, weight, **options)[0] + bias.reshape(-1, *[1] * axes)
    geometry = zip(
        x_shape[2:], weight_shape[2:], *map(options.get, ("stride", "padding", "dilation")), strict=True
    )
    options["output_padding"] = [(n + sum(pads) - (k - 1) * d - 1) % s for n, k, s, pads, d in geometry]
    if last:
        dy, expected = np.moveaxis(dy, 1, -1).copy(), np.moveaxis(expected, 1, -1)
    out = np.full(expected.shape, np.nan, dtype, "F" if strided_out else "C")
    transpose = getattr(fc, f"conv_transpose{axes}d")
    transpose(dy, weight, bias, layout="NHWC" if last else "NCHW", out=out, **options)
    assert_close([out], [expected])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(2, 16, 300, 70), (1, 200, 14, 100), (1, 32, 2, 4000), (300, 16, 4, 4)])
def test_the_transpose_in_bands_keeps_a_nan_local(isa, shape, last):
    options = {"stride": (2, 2), "padding": ((1, 1),) * 2, "groups": shape[1]}
    dy, x, weight = problem(shape, (shape[1], 1, 4, 4), np.float32, **options)
    dy[0, 3, -1, 1] = np.nan
    expected = reference.backward(dy, x, weight, **options)[0]
    if last:
        dy, expected = np.moveaxis(dy, 1, -1).copy(), np.moveaxis(expected, 1, -1)
    one, three = (
        fc.conv_transpose2d(dy, weight, layout="NHWC" if last else "NCHW", workers=n, **options)
        for n in (1, 3)
    )
    assert_close([one], [expected])
    np.testing.assert_array_equal(one, three)
