"""The kernels that are made for the gradients of small windows, on maps large enough to be cut up."""

import numpy as np
import pooling_reference as ref
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastconv as fc


@st.composite
def cases(draw):
    def axis():
        kernel, dilation = (
            draw(st.sampled_from([1, 2, 2, 3, 3, 3, 4, 5, 7])),
            draw(st.sampled_from([1, 1, 1, 1, 2])),
        )
        span = (kernel - 1) * dilation + 1
        pads = draw(st.sampled_from([(0, 0), (span // 2, span // 2), (span - 1, 0), (0, span - 1)]))
        return kernel, draw(st.sampled_from([1, 2, 2, 3, kernel, kernel])), pads, dilation

    down = axis()
    windows = zip(down, down if draw(st.booleans()) else axis(), strict=True)
    sides = draw(st.sampled_from([(2, 3), (7, 7), (40, 1), (8, 4), (13, 14), (16, 33), (131, 17), (9, 150)]))
    batch = draw(st.sampled_from([(1, 1), (3, 2), (2, 3), (1, 9), (20, 1), (2, 16), (1, 53)]))
    case = ref.Case((*batch, *sides), *windows, draw(st.booleans()))
    assume(case.is_valid())
    return case


def check(case, dtype, last, special):
    x = ref.random_array(0, case.shape, dtype, special)
    pooled, where = ref.max_pool(x, case)
    dy = ref.random_array(1, where.shape, dtype, special)
    shares = dy.astype("f8") / ref.divisors(case, False, None)
    with np.errstate(invalid="ignore"):
        means = sum(
            ref.scatter(np.where(inside, shares, 0), index, x.shape) for index, inside, _ in case.taps()
        )
        maxima = ref.scatter(dy, where, x.shape)
    arrays = [np.ascontiguousarray(ref.to_layout(array, last)) for array in (dy, x)]
    options = {"dilation": case.dilation, "ceil_mode": case.ceil_mode, "layout": "NHWC" if last else "NCHW"}
    found = fc.max_pool2d(arrays[1], *case.arguments, **options, return_indices=True)
    np.testing.assert_equal([ref.from_layout(array, last) for array in found], [pooled, where])
    for backward, expected, more in (
        (fc.max_pool2d_backward, maxima, {}),
        (fc.max_pool2d_backward, maxima, {"indices": ref.to_layout(where, last)}),
        (fc.avg_pool2d_backward, means, {"count_include_pad": False}),
    ):
        dx = backward(*arrays, *case.arguments, **options, **more, workers=1)
        ref.assert_close(ref.from_layout(dx, last), expected, ref.largest(expected) + ref.largest(dy))
        np.testing.assert_array_equal(backward(*arrays, *case.arguments, **options, **more, workers=3), dx)


@settings(max_examples=120)
@given(cases(), st.sampled_from(["f4", "f4", "f8"]), st.booleans(), st.booleans())
def test_any_small_window(isa, case, dtype, last, special):
    check(case, dtype, last, special)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [(2, 2, 0), (2, 2, 1), (3, 1, 1), (3, 2, 1), (3, 3, 0), (5, 1, 2), (5, 3, 0), (7, 2, 3), (9, 1, 4)],
)
def test_bands_of_a_tall_map(isa, kernel, stride, padding, last):
    check(ref.Case((1, 40, 150, 45), (kernel,) * 2, (stride,) * 2, (padding,) * 2, (1, 1)), "f4", last, True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("sides", "kernel", "stride"),
    [
        ((7, 7), (7, 7), (7, 7)),
        ((12, 5), (3, 5), (3, 5)),
        ((13, 13), (3, 3), (2, 2)),
        ((90, 1), (4, 1), (3, 1)),
    ],
)
def test_many_short_rows(isa, sides, kernel, stride, last, dtype):
    check(ref.Case((7, 37, *sides), kernel, stride, (0, 0), (1, 1)), dtype, last, True)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (4, 4), (5, 1), (5, 3), (9, 1)])
def test_ties_go_to_the_first_in_row_order(isa, kernel, stride, last):
    case = ref.Case((2, 19, 21, 14), (kernel,) * 2, (stride,) * 2, (1, 1), (1, 1))
    x = (np.random.default_rng(0).random(case.shape) < 2 / kernel**2).astype("f4")
    _, where = ref.max_pool(x, case)
    dy = np.arange(where.size, dtype="f4").reshape(where.shape)
    arrays = [ref.stored_as(array, "last") if last else array for array in (dy, x)]
    dx = fc.max_pool2d_backward(*arrays, *case.arguments)
    np.testing.assert_array_equal(dx, ref.scatter(dy, where, x.shape))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 7, 11, 20])
@pytest.mark.parametrize("kernel", [(2, 2), (3, 3), (4, 4), (3, 4)])
@pytest.mark.parametrize("sides", [(12, 16), (141, 39)])
def test_whole_windows_that_abut(isa, sides, kernel, channels, special):
    check(ref.Case((3, channels, *sides), kernel, kernel, (0, 0), (1, 1)), "f4", True, special)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("channels", [1, 3, 20])
def test_ties_in_two_by_two_windows(isa, dtype, channels, padding):
    case = ref.Case((2, channels, 21, 37), (2, 2), (2, 2), ((0, 0), (padding, 0)), (1, 1))
    x = np.random.default_rng(0).integers(0, 2, case.shape).astype(dtype)
    _, where = ref.max_pool(x, case)
    dy = ref.random_array(1, where.shape, dtype)
    dx = fc.max_pool2d_backward(ref.stored_as(dy, "last"), ref.stored_as(x, "last"), *case.arguments)
    np.testing.assert_array_equal(dx, ref.scatter(dy, where, x.shape))


@pytest.mark.parametrize("value", [0, -np.inf])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_first_of_equal_values_has_it_all_and_padding_none(isa, layout, value):
    x = np.full((1, 20, 20, 20), value, np.float32)
    dx = fc.max_pool2d_backward(
        np.ones_like(fc.max_pool2d(x, 3, 2, 1, layout=layout)), x, 3, 2, 1, layout=layout
    )
    firsts = np.isin(np.arange(20), [0, *range(1, 18, 2)])
    assert (ref.from_layout(dx, layout == "NHWC") == np.outer(firsts, firsts)).all()


@settings(max_examples=250)
@given(
    st.sampled_from([(3, 2), (3, 1), (5, 1), (2, 2), (3, 3), (4, 4)]),
    st.sampled_from([(1, 1), (2, 3), (1, 7), (19, 1), (1, 16), (1, 37), (1, 130)]),
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.just(((0, 0), (0, 0))) | st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * 2),
    st.sampled_from(["f4", "f4", "f8"]),
    st.sampled_from([(0, 1, 2), (0, -np.inf), (*range(9), np.nan), (*range(999), np.nan), (np.inf, -np.inf)]),
    st.booleans(),
    st.booleans(),
)
def test_ties_and_nans_in_the_commonest_windows(
    isa, window, batch, sides, padding, dtype, values, ceil, last
):
    case = ref.Case((*batch, *sides), (window[0],) * 2, (window[1],) * 2, padding, (1, 1), ceil)
    assume(np.max(padding) < window[0] and case.is_valid())
    rng = np.random.default_rng(0)
    x = rng.choice(np.array(values, dtype), case.shape)
    _, where = ref.max_pool(x, case)
    dy = rng.integers(1, 1000, where.shape).astype(dtype)  # whose sums are exact
    arrays = [ref.stored_as(array, "last") if last else array for array in (dy, x)]
    _, indices = fc.max_pool2d(arrays[1], *case.arguments, ceil_mode=ceil, return_indices=True)
    np.testing.assert_array_equal(indices, where)
    dx = fc.max_pool2d_backward(*arrays, *case.arguments, ceil_mode=ceil)
    np.testing.assert_array_equal(dx, ref.scatter(dy, where, x.shape))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("sides", [(2, 2), (3, 4), (4, 4), (7, 7), (8, 8), (11, 9), (2, 31)])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(2, 2, 0), (2, 3, 0), (3, 1, 1), (3, 2, 1), (4, 3, 2)]
)
def test_many_tiny_maps(isa, kernel, stride, padding, sides, dtype):
    case = ref.Case((3, 211, *sides), (kernel,) * 2, (stride,) * 2, (padding,) * 2, (1, 1), True)
    check(case, dtype, False, True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("channels", "width"), [(1, 2), (1, 4), (1, 6), (1, 8), (2, 4), (3, 2)])
def test_ties_where_rows_of_windows_share_a_vector(isa, channels, width, dtype):
    case = ref.Case((301, channels, 6, width), (2, 2), (2, 2), (0, 0), (1, 1))
    x = np.random.default_rng(0).integers(0, 3, case.shape).astype(dtype)
    _, where = ref.max_pool(x, case)
    dy = ref.random_array(1, where.shape, dtype)
    dx = fc.max_pool2d_backward(ref.stored_as(dy, "last"), ref.stored_as(x, "last"), 2)
    np.testing.assert_array_equal(dx, ref.scatter(dy, where, x.shape))
