"""Pooling on inputs that break other libraries, on large ones, beside torch, and on bad ones."""

from functools import partial

import numpy as np
import pooling_reference as ref
import pytest
import systems
from hypothesis import given, settings
from hypothesis import strategies as st

import fastconv as fc


def test_max_pooling_keeps_nan_and_infinity(isa):
    x = np.float32([[1, np.nan, np.nan, 2, -np.inf, -np.inf, np.nan, np.nan]])
    expected = [[np.nan, np.nan, -np.inf, np.nan]]
    np.testing.assert_array_equal(fc.max_pool1d(x, 2), expected)
    np.testing.assert_array_equal(fc.max_pool1d(x, 2, return_indices=True), (expected, [[1, 2, 4, 7]]))


def test_of_two_zeros_the_first_wins(isa):
    x = np.float32([[-0.0, 0.0, 0.0, -0.0]])
    for y in (fc.max_pool1d(x, 2), fc.max_pool2d(x.T, (2, 1)), fc.max_pool1d(x, 2, return_indices=True)[0]):
        assert np.signbit(y).ravel().tolist() == [True, False]


def test_ceil_mode_adds_no_window_in_the_padding():
    for pool in (fc.max_pool2d, fc.avg_pool2d):
        assert pool(np.ones((1, 9, 9)), 4, 4, 2, ceil_mode=True).shape == (1, 3, 3)
    assert fc.avg_pool2d(np.ones((1, 2, 2)), 3, ceil_mode=True).tolist() == [[[1]]]


def test_windows_far_larger_than_the_input_take_no_memory(isa):
    x, kernel = np.arange(12, dtype=np.uint8).reshape(1, 3, 4), 2**31 - 1
    assert (fc.max_pool2d(x, kernel, 1, kernel // 2) == 11).all()
    assert (fc.max_pool2d(x, kernel, 1, kernel // 2, return_indices=True)[1] == 11).all()
    assert (fc.avg_pool2d(x, kernel, 1, kernel // 2, count_include_pad=False) == 5.5).all()
    assert fc.max_pool2d(x, 2, kernel).tolist() == [[[5]]]
    dx = fc.avg_pool2d_backward(np.ones(x.shape), x, kernel, 1, kernel // 2, count_include_pad=False)
    np.testing.assert_allclose(dx, 1)
    dx = fc.avg_pool2d_backward(np.ones((1, 2, 2)), x, kernel - 1, 2**30, kernel // 2, True, False)
    np.testing.assert_allclose(dx.sum(), 4)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 1), (5, 5), (15, 1), (19, 19), (40, 40)])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_means_do_not_overflow_and_outliers_stay_local(isa, dtype, kernel, stride, layout):
    huge, tiny = np.finfo(dtype).max * 0.9, np.finfo(dtype).smallest_subnormal
    x = np.full((1, 17, 40, 120), tiny, dtype)
    x[..., :40], x[0, 3, 0, -10] = huge, np.nan
    y = fc.avg_pool2d(ref.to_layout(x, layout == "NHWC"), kernel, stride, layout=layout)
    y = ref.from_layout(y, layout == "NHWC")
    np.testing.assert_allclose(y[..., : (40 - kernel) // stride + 1], huge, rtol=4e-6)
    holds_nan = fc.max_pool2d(np.isnan(x), kernel, stride)
    np.testing.assert_array_equal(np.isnan(y), holds_nan)
    assert (y[~holds_nan & ~fc.max_pool2d(x == huge, kernel, stride)] == tiny).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [
        ((1, 2_000_000), (1, 2_000_000), None),
        ((1, 120_000), (1, 30_000), None),
        ((500_000, 3), (500_000, 1), None),
        ((50_000, 40), (50_000, 1), None),
        ((1100, 1100), (1000, 1000), None),
        ((1, 200_000), (1, 50_000), 1),
        ((6000, 70), (5000, 1), 1),
        ((9000, 70), (4000, 1), (1000, 1)),
    ],
)
def test_long_sums_do_not_drift(isa, dtype, shape, kernel, stride):
    x = np.full(shape, 0.7, dtype)
    y = fc.avg_pool2d(x, kernel, stride)
    ref.assert_close(y, np.full(y.shape, x[0, 0]), 0.7)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding"),
    [
        ((1, 2, 40, 9000), (2, 2), (2, 2), (0, 0)),
        ((1, 2, 30, 9001), (3, 3), (2, 2), (1, 1)),
        ((1, 2, 70, 2100), (3, 3), (1, 1), (1, 1)),
        ((1, 1, 300, 1000), (13, 9), (1, 1), (6, 4)),
        ((1, 1, 1500, 130), (17, 2), (2, 1), (3, 0)),
        ((3, 700, 9, 11), (5, 5), (1, 1), (2, 2)),
        ((1, 70, 50, 60), (3, 3), (2, 2), (1, 1)),
        ((1, 3, 250, 400), (7, 7), (7, 7), (2, 2)),
    ],
)
def test_inputs_of_many_tiles_on_any_number_of_threads(isa, shape, kernel, stride, padding, last):
    case, x = ref.Case(shape, kernel, stride, padding, (1, 1), True), ref.random_array(0, shape, "f4")
    values, where, means = ref.remembered_results(case)
    stored, options = ref.to_layout(x, last), {"ceil_mode": True, "layout": "NHWC" if last else "NCHW"}
    dy = ref.to_layout(values, last)

    def run(workers):
        results = [
            fc.max_pool2d(stored, *case.arguments, **options, workers=workers),
            fc.max_pool2d(stored, *case.arguments, **options, return_indices=True, workers=workers)[1],
            fc.avg_pool2d(stored, *case.arguments, **options, count_include_pad=False, workers=workers),
            fc.max_pool2d_backward(dy, stored, *case.arguments, **options, workers=workers),
            fc.avg_pool2d_backward(
                dy, stored, *case.arguments, **options, count_include_pad=False, workers=workers
            ),
        ]
        return [ref.from_layout(result, last) for result in results]

    alone = run(1)
    assert all(map(np.array_equal, alone, run(3)))
    assert np.array_equal(alone[0], values) and np.array_equal(alone[1], where)
    assert abs(alone[2] - means).max() <= 4e-6 * ref.largest(x)
    np.testing.assert_allclose(alone[3], ref.scatter(values, where, shape), rtol=4e-6, atol=1e-5)
    # A linear map's gradient is its adjoint.
    assert (alone[4] * x.astype("f8")).sum() == pytest.approx(float((values * means).sum()), abs=1e-2)


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize("channels", [1, 3, 20])
def test_long_windows(isa, dtype, channels):
    x = ref.random_array(0, (70_001, channels), dtype)
    for kernel, stride, padding in [
        (70_001, 1, 0),
        (30_000, 20_000, 15_000),
        (700, 300, 9),
        (3000, 150, 0),
        (3, 9000, 1),
    ]:
        starts = range(-padding, len(x) + padding - kernel + 1, stride)
        windows = [x[max(start, 0) : start + kernel] for start in starts]
        y = fc.max_pool1d(x, kernel, stride, padding, layout="NLC")
        np.testing.assert_array_equal(y, [window.max(0) for window in windows])
        y = fc.avg_pool1d(x, kernel, stride, padding, count_include_pad=False, layout="NLC")
        ref.assert_close(y, np.array([window.mean(0, np.longdouble) for window in windows]), ref.largest(x))


@settings(max_examples=80)
@given(ref.cases((2,), dilated=True), st.sampled_from(["f4", "f8", "u1", "i2"]), st.booleans(), st.booleans())
def test_no_access_past_either_end(isa, case, dtype, last, at_end):
    fenced = partial(systems.fenced, at_end=at_end)
    x, layout = ref.to_layout(ref.random_array(0, case.shape, dtype), last), "NHWC" if last else "NCHW"
    arguments = (*case.arguments, case.dilation, case.ceil_mode)
    for pool, given_arguments in ((fc.avg_pool2d, case.arguments), (fc.max_pool2d, arguments)):
        y = pool(x, *given_arguments, layout=layout)
        np.testing.assert_array_equal(pool(fenced(x), *given_arguments, layout=layout, out=fenced(0 * y)), y)
    dx = fc.max_pool2d_backward(y, x, *arguments, layout=layout)
    np.testing.assert_array_equal(fc.max_pool2d_backward(fenced(y), fenced(x), *arguments, layout=layout), dx)


@settings(max_examples=100)
@given(ref.cases((2,), dilated=True), st.booleans(), st.sampled_from([None, None, 5]))
def test_agrees_with_torch(case, count_padding, override):
    torch = pytest.importorskip("torch")
    x = np.round(ref.random_array(0, case.shape, "f8"), 1)
    for name, arguments in [
        ("max_pool2d", (*case.arguments, case.dilation, case.ceil_mode)),
        ("avg_pool2d", (*case.arguments, case.ceil_mode, count_padding, override)),
    ]:
        tensor = torch.tensor(x, requires_grad=True)
        expected = getattr(torch.nn.functional, name)(tensor, *arguments)
        dy = ref.random_array(1, expected.shape, "f8")
        expected.backward(torch.from_numpy(dy))
        np.testing.assert_allclose(getattr(fc, name)(tensor, *arguments), expected.detach(), atol=1e-12)
        np.testing.assert_allclose(
            getattr(fc, f"{name}_backward")(dy, x, *arguments), tensor.grad, atol=1e-12
        )


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("arguments", [(2,), (3, 2, 1)])
def test_gradients_agree_with_differences(name, arguments):
    pool, x = getattr(fc, name), ref.random_array(0, (2, 5, 6), "f8")
    dy = ref.random_array(1, pool(x, *arguments).shape, "f8")
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = ((pool(x + nudges, *arguments) - pool(x - nudges, *arguments)) * dy).sum((1, 2, 3)) / 2e-6
    np.testing.assert_allclose(getattr(fc, f"{name}_backward")(dy, x, *arguments).ravel(), slopes, atol=1e-8)


@pytest.mark.parametrize(
    "pair", [np.uint8([1, 2]), np.int32([2**30, 2**30 + 1]), np.uint64([2**63, 2**63 + 1])]
)
def test_the_gradient_tells_close_integers_apart(pair):
    dx = fc.max_pool2d_backward(np.float32([[3]]), pair[None], (1, 2))
    np.testing.assert_array_equal(dx, np.float32([[0, 3]]), strict=True)


def test_forms_of_input():
    x = ref.random_array(0, (3, 6, 8), "f4")
    expected = fc.max_pool2d(x[None], 2)[0]
    for kernel, stride in [((2,), None), ([2, 2], ()), (np.int8(2), []), (np.array([2, 2]), (2,))]:
        np.testing.assert_array_equal(fc.max_pool2d(x, kernel, stride), expected)
    np.testing.assert_array_equal(fc.max_pool2d(x[0].tolist(), 2), expected[0])
    np.testing.assert_array_equal(fc.max_pool2d(x.T, 2, layout="NHWC"), expected.T)
    np.testing.assert_array_equal(fc.max_pool2d(x.astype("f2"), 2), expected.astype("f2"))
    for axis in range(3):
        repeated = np.broadcast_to(x.take([0], axis), x.shape)
        np.testing.assert_allclose(
            fc.avg_pool2d(repeated, 3, 2, 1), fc.avg_pool2d(repeated.copy(), 3, 2, 1), atol=1e-6
        )


def test_an_empty_batch():
    x, dy = np.ones((0, 3, 4, 4)), np.ones((0, 3, 2, 2))
    for result in (fc.avg_pool2d(x, 2), fc.max_pool2d(x, 2), *fc.max_pool2d(x, 2, return_indices=True)):
        assert result.shape == dy.shape
    assert fc.max_pool2d_backward(dy, x, 2).shape == fc.avg_pool2d_backward(dy, x, 3, 1).shape == x.shape


X = np.ones((2, 3, 8, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fc.max_pool2d(X[0, 0, 0], 2), ValueError, r"\(N, C, H, W\).*\(8,\)"),
        (lambda: fc.max_pool1d(X, 2), ValueError, r"\(2, 3, 8, 8\)"),
        (lambda: fc.max_pool2d(X, 9), ValueError, r"does not fit.*\(2, 3, 8, 8\)"),
        (lambda: fc.avg_pool2d(np.ones((2, 8, 8, 3)), 4), ValueError, 'layout="NHWC"'),
        (lambda: fc.avg_pool2d(X, 4, layout="NHWC"), ValueError, 'layout="NCHW"'),
        (lambda: fc.avg_pool2d(X[..., :0], 2, padding=1), ValueError, "does not fit"),
        (lambda: fc.max_pool2d(X, 0), ValueError, "kernel_size"),
        (lambda: fc.max_pool2d(X, (2, 2, 2)), ValueError, "kernel_size"),
        (lambda: (fc.max_pool2d(X, (2, 2)), fc.max_pool2d(X, (2.0, 2))), TypeError, "kernel_size"),
        (lambda: fc.max_pool2d(X, 2, 0), ValueError, "stride"),
        (lambda: fc.max_pool2d(X, 2, padding=-1), ValueError, "padding"),
        (lambda: fc.max_pool2d(X, 3, padding=3), ValueError, "less than the window"),
        (lambda: fc.avg_pool2d(X, 2, padding=[(0, 3), 0], dilation=2), ValueError, "less than the window"),
        (lambda: fc.avg_pool2d(X, 2, padding="full"), ValueError, "named padding"),
        (lambda: fc.avg_pool2d(X[..., :0], 3, padding="same"), ValueError, "does not fit"),
        (lambda: fc.avg_pool2d(X[0, 0, 0], 3, padding="same"), ValueError, "must have shape"),
        (lambda: fc.max_pool2d(X, 2**40, dilation=2**40), ValueError, "kernel_size"),
        (lambda: fc.max_pool1d([[5.0]], 2, padding=1, dilation=2), ValueError, "touches no data"),
        (lambda: fc.avg_pool2d(X, 2, divisor_override=0), ValueError, "divisor_override"),
        (lambda: fc.avg_pool2d(X, 2, divisor_override=1.5), TypeError, "divisor_override"),
        (lambda: fc.max_pool2d(X, 2, layout="CHWN"), ValueError, "layout"),
        (lambda: fc.max_pool2d(X, 2, workers=0), ValueError, "workers"),
        (lambda: fc.max_pool2d(X * 1j, 2), TypeError, "complex"),
        (lambda: fc.max_pool2d(X * 1j, 2, return_indices=True), TypeError, "complex"),
        (lambda: fc.avg_pool1d(np.ma.array([1, 9], mask=[0, 1]), 2), ValueError, "mask"),
        (lambda: fc.max_pool2d(X, 2, out=np.empty((2, 3, 4, 5), "f4")), ValueError, r"\(2, 3, 4, 4\)"),
        (lambda: fc.max_pool2d(X, 2, out=np.empty((2, 3, 4, 4))), TypeError, "float32"),
        (lambda: fc.max_pool2d(X, 2, out=X[..., :4, :4]), ValueError, "overlaps"),
        (lambda: fc.max_pool2d(np.broadcast_to(X[0, 0], (2**25, 2**25, 8, 8)), 2), ValueError, "too large"),
        (lambda: fc.max_pool2d_backward(X, X, 2), ValueError, r"\(2, 3, 4, 4\)"),
        (lambda: fc.avg_pool2d_backward(X, X, 2), ValueError, r"\(2, 3, 4, 4\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
