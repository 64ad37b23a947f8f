"""Max and mean pooling and their gradients against plain NumPy, on every instruction set."""

import numpy as np
import pooling_reference as ref
from hypothesis import given, settings
from hypothesis import strategies as st

import fastconv as fc

MAX_POOL = {1: fc.max_pool1d, 2: fc.max_pool2d, 3: fc.max_pool3d}
AVG_POOL = {1: fc.avg_pool1d, 2: fc.avg_pool2d, 3: fc.avg_pool3d}
ANY = {"dilated": True, "any_padding": True}
types, views, seeds = st.sampled_from(ref.TYPES), st.sampled_from(ref.VIEWS), st.integers(0, 99)
float_types, overrides = st.sampled_from(["f4", "f8"]), st.sampled_from([None, None, None, 1, -3])


def layout(last):
    return "NHWC" if last else "NCHW"


@settings(max_examples=150)
@given(ref.cases(**ANY), types, views, st.booleans(), st.booleans(), seeds)
def test_max_pool(isa, case, dtype, view, last, special, seed):
    x = ref.random_array(seed, case.shape, dtype, special)
    expected, where = ref.max_pool(x, case)
    pool, stored = MAX_POOL[len(case.kernel)], ref.stored_as(ref.to_layout(x, last), view)
    arguments = (*case.arguments, case.dilation, case.ceil_mode)
    plain = pool(stored, *arguments, layout=layout(last))
    values, indices = pool(stored, *arguments, True, layout=layout(last))
    np.testing.assert_array_equal(ref.from_layout(plain, last), expected, strict=True)
    np.testing.assert_array_equal(ref.from_layout(values, last), expected, strict=True)
    np.testing.assert_array_equal(ref.from_layout(indices, last), where, strict=True)


@settings(max_examples=150)
@given(ref.cases(**ANY), types, views, st.booleans(), st.booleans(), st.booleans(), overrides, seeds)
def test_avg_pool(isa, case, dtype, view, last, special, count_padding, override, seed):
    x = ref.random_array(seed, case.shape, dtype, special)
    stored = ref.stored_as(ref.to_layout(x, last), view)
    y = AVG_POOL[len(case.kernel)](
        stored,
        *case.arguments,
        case.ceil_mode,
        count_padding,
        override,
        dilation=case.dilation,
        layout=layout(last),
    )
    assert y.dtype == ("f4" if dtype == "f4" else "f8")
    scale = ref.largest(x) * (np.prod(case.kernel) if override else 1)
    ref.assert_close(ref.from_layout(y, last), ref.avg_pool(x, case, count_padding, override), scale)


@settings(max_examples=100)
@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.sampled_from([1, 3, 16, 37]),
    float_types,
    views,
    st.booleans(),
    st.booleans(),
)
def test_a_window_over_the_whole_map(isa, sides, channels, dtype, view, last, special):
    sides = (*sides[:-1], sides[-1] * (1, 150, 1, 1)[len(sides)] // (1, 1, 1, 4)[len(sides)] + 1)
    x, axes = ref.random_array(0, (2, channels, *sides), dtype, special), tuple(range(2, 2 + len(sides)))
    stored = ref.stored_as(ref.to_layout(x, last), view)
    largest, mean = (pools[len(sides)](stored, sides, layout=layout(last)) for pools in (MAX_POOL, AVG_POOL))
    np.testing.assert_array_equal(ref.from_layout(largest, last), x.max(axes, keepdims=True), strict=True)
    with np.errstate(invalid="ignore"):
        ref.assert_close(
            ref.from_layout(mean, last), x.mean(axes, np.longdouble, keepdims=True), ref.largest(x)
        )


@settings(max_examples=60)
@given(ref.cases(), types, views, views, st.booleans(), seeds)
def test_out_may_have_any_strides(isa, case, dtype, view, out_view, mean, seed):
    x = ref.stored_as(ref.random_array(seed, case.shape, dtype), view)
    pool = (AVG_POOL if mean else MAX_POOL)[len(case.kernel)]
    expected = pool(x, *case.arguments)
    out = ref.stored_as(np.ones(expected.shape, expected.dtype), out_view.replace("swapped", "dense"))
    assert pool(x, *case.arguments, out=out) is out
    if mean:
        ref.assert_close(out, expected, ref.largest(x))
    else:
        np.testing.assert_array_equal(out, expected)
    if out_view in ("spaced", "cropped"):
        out[...] = 1
        assert (out.base == 1).all()


@settings(max_examples=100)
@given(ref.cases((2,), **ANY), float_types, views, views, st.booleans(), st.booleans(), seeds)
def test_max_pool_gradient(isa, case, dtype, view, dy_view, last, special, seed):
    x = ref.random_array(seed, case.shape, dtype, special)
    _, where = ref.max_pool(x, case)
    dy = ref.random_array(seed + 1, where.shape, dtype, special)
    dx = fc.max_pool2d_backward(
        ref.stored_as(ref.to_layout(dy, last), dy_view),
        ref.stored_as(ref.to_layout(x, last), view),
        *(*case.arguments, case.dilation, case.ceil_mode),
        layout=layout(last),
    )
    assert dx.dtype == dtype
    with np.errstate(invalid="ignore"):
        expected = ref.scatter(dy, where, x.shape)
    ref.assert_close(ref.from_layout(dx, last), expected, ref.largest(ref.scatter(abs(dy), where, x.shape)))


@settings(max_examples=100)
@given(ref.cases((2,), **ANY), float_types, views, st.booleans(), st.booleans(), overrides, seeds)
def test_avg_pool_gradient(isa, case, dtype, view, last, count_padding, override, seed):
    dy = ref.random_array(seed, case.shape[:2] + tuple(map(len, case.positions())), dtype)
    shares = dy.astype("f8") / ref.divisors(case, count_padding, override)
    expected = sum(ref.scatter(shares * inside, index, case.shape) for index, inside, _ in case.taps())
    dx = fc.avg_pool2d_backward(
        ref.to_layout(dy, last),
        ref.stored_as(ref.to_layout(np.empty(case.shape, dtype), last), view),
        *(*case.arguments, case.ceil_mode, count_padding, override),
        dilation=case.dilation,
        layout=layout(last),
    )
    assert dx.dtype == dtype
    ref.assert_close(ref.from_layout(dx, last), expected, ref.largest(shares) * np.prod(case.kernel))
