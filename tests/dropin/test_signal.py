"""fastconv.signal against SciPy's direct sums."""

import inspect

import numpy as np
import pytest
from dropin_strategies import NUMBER_TYPES, arrays, shapes
from hypothesis import given, settings
from hypothesis import strategies as st

from fastconv import signal

scipy_signal = pytest.importorskip("scipy.signal")

MODES = st.sampled_from(["full", "same", "valid"])
LONGEST = {1: (3000, 700), 2: (60, 24), 3: (14, 7), 4: (6, 4), 5: (4, 3)}


def widened(array, dtype):
    """SciPy's float32 sums drift, so the truth is computed in double precision."""
    return np.array(array, np.promote_types(dtype, float) if dtype.kind in "fc" else dtype, order="C")


def assert_matches(result, expected, dtype, a, b, fill=0):
    assert type(result) is np.ndarray and result.flags.c_contiguous
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    if dtype.kind not in "fc":
        return np.testing.assert_array_equal(result, expected)
    a, b = np.abs(a.astype(complex)), np.abs(b.astype(complex))
    scale = min(a.sum() * b.max(), b.sum() * a.max()) if fill is None else b.sum() * max(a.max(), abs(fill))
    assert np.abs(result - expected).max() <= (4e-6 if dtype.char in "fF" else 1e-14) * scale


@st.composite
def operand_pairs(draw, ranks, mode):
    rank = draw(st.sampled_from(ranks))
    large, small = (draw(shapes(rank, longest)) for longest in LONGEST[rank])
    if mode == "valid":
        small = tuple(map(min, large, small))
    pair = [draw(arrays(large, NUMBER_TYPES + "?")), draw(arrays(small))]
    return pair[:: draw(st.sampled_from([1, 1, -1]))]


@settings(max_examples=150)
@given(st.data(), MODES, st.sampled_from(["fill", "wrap", "symm"]), st.sampled_from([0, 3]), st.booleans())
def test_two_dimensional_functions(isa, data, mode, boundary, fill, correlate):
    a, b = data.draw(operand_pairs([2], mode))
    dtype = np.result_type(a, b).newbyteorder("=")
    name = "correlate2d" if correlate else "convolve2d"
    expected = getattr(scipy_signal, name)(widened(a, dtype), widened(b, dtype), mode, boundary, fill)
    if correlate and mode == "valid" and b.size > a.size:
        expected = expected.conj()  # SciPy conjugates the wrong operand here
    assert_matches(getattr(signal, name)(a, b, mode, boundary, fill), expected, dtype, a, b, fill)


@settings(max_examples=200)
@given(
    st.data(), MODES, st.sampled_from(["auto", "direct", "fft"]), st.sampled_from(["convolve", "correlate"])
)
def test_any_number_of_dimensions(isa, data, mode, method, name):
    a, b = data.draw(operand_pairs([1, 1, 2, 2, 3, 4, 5], mode))
    dtype = np.result_type(a, b).newbyteorder("=")
    expected = getattr(scipy_signal, name)(widened(a, dtype), widened(b, dtype), mode, "direct")
    assert_matches(getattr(signal, name)(a, b, mode, method), expected, dtype, a, b, None)


@settings(max_examples=400)
@given(st.data(), MODES, st.sampled_from(["fftconvolve", "oaconvolve"]))
def test_axes_and_broadcasting(data, mode, name):
    rank = data.draw(st.integers(1, 5))
    axes = data.draw(st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    shape1, shape2 = (list(data.draw(shapes(rank, 2 * longest))) for longest in LONGEST[rank])
    for axis in range(rank):
        if axis not in axes:
            n = shape1[axis]
            shape1[axis], shape2[axis] = data.draw(st.sampled_from([(n, n), (n, 1), (1, n)]))
        elif mode == "valid":
            shape2[axis] = min(shape1[axis], shape2[axis])
    a, b = [data.draw(arrays(shape, "BfdFD")) for shape in (shape1, shape2)][
        :: data.draw(st.sampled_from([1, -1]))
    ]
    dtype = np.result_type(*(float if x.dtype.kind == "u" else x.dtype for x in (a, b))).newbyteorder("=")
    expected = scipy_signal.fftconvolve(widened(a, dtype), widened(b, dtype), mode, axes)
    assert_matches(getattr(signal, name)(a, b, mode, axes), expected, dtype, a, b, None)


@settings(max_examples=150)
@given(st.data(), MODES, st.sampled_from(["auto", "direct"]), st.sampled_from(["convolve", "correlate"]))
def test_nans_and_infinities_in_either_signal_stay_local(data, mode, method, name):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(data.draw(st.integers(1, 3000))) for _ in range(2))
    for array in (a, b):
        for value in data.draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=2)):
            array[data.draw(st.integers(0, len(array) - 1))] = value
    full = np.convolve(a, b[::-1] if name == "correlate" else b)
    length = {"full": len(full), "same": len(a), "valid": abs(len(a) - len(b)) + 1}[mode]
    expected = full[(len(full) - length) // 2 :][:length]
    np.testing.assert_allclose(getattr(signal, name)(a, b, mode, method), expected, atol=1e-11)


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return type(error)


def assert_same_outcome(name, *arguments, **options):
    ours = outcome(getattr(signal, name), *arguments, **options)
    if np.dtype("g").itemsize == 8:  # on Windows, SciPy's loops take it for a longer type, and overrun
        arguments = [
            a.view(a.dtype.str) if isinstance(a, np.ndarray) and a.dtype.char in "gG" else a
            for a in arguments
        ]
    theirs = outcome(getattr(scipy_signal, name), *arguments, **options)
    if isinstance(theirs, type):
        assert ours is theirs
    else:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), atol=1e-5)


@pytest.mark.parametrize("type1", "?bBhHiIlLefdgFDGO")
def test_result_types(type1):
    pytest.importorskip("scipy", minversion="1.17", reason="older ones answer some of these differently")
    for type2 in "?bBhHiIlLefdgFDG":
        a, b = np.arange(12).reshape(3, 4).astype(type1), np.array([[1, 0], [2, 1]]).astype(type2)
        assert_same_outcome("convolve2d", a, b)
        assert_same_outcome("correlate", a, b, method="direct")
        assert_same_outcome("convolve", a[1], b[1], method="direct")
        if type1 != "O":
            assert_same_outcome("fftconvolve", a, b)


@pytest.mark.parametrize("dtype", "BlfD")
@pytest.mark.parametrize("fill", [1.7, -1, 300, [2], np.array([[2]], "B"), np.nan, None, 1j, [], [1, 2], "a"])
@pytest.mark.filterwarnings("ignore")
def test_fill_values(dtype, fill):
    a, b = np.ones((2, 3), dtype), np.ones((2, 2), dtype)
    for options in ({}, {"mode": "valid"}, {"boundary": "wrap"}):
        assert_same_outcome("convolve2d", a, b, fillvalue=fill, **options)


@pytest.mark.parametrize(
    "name", ["convolve", "correlate", "convolve2d", "correlate2d", "fftconvolve", "oaconvolve"]
)
@pytest.mark.parametrize("mode", ["full", "same", "valid", "wide"])
def test_degenerate_shapes(name, mode):
    pairs = [((), ()), ((2,), ()), ((2,), (2, 2)), ((0, 3), (2, 2)), ((3, 3), (0, 2)), ((0, 0), (0, 0))]
    for shape1, shape2 in [*pairs, ((1, 3), (3, 2)), ((2, 3), (3, 2))]:
        a, b = np.full(shape1, 2.0), np.full(shape2, 3.0)
        if name in ("convolve", "correlate") and 0 in shape1 + shape2:
            with pytest.raises(ValueError, match=r"shapes|mode"):
                getattr(signal, name)(a, b, mode)
        else:
            assert_same_outcome(name, a, b, mode)


def test_an_empty_image_is_all_fill():
    assert_same_outcome("convolve2d", np.ones((0, 3)), np.ones((3, 2)), fillvalue=2)


def test_an_unknown_boundary_is_refused():
    with pytest.raises(ValueError, match="reflect"):
        signal.convolve2d([[1]], [[1]], boundary="reflect")


@pytest.mark.parametrize("name", signal._COMPILED)
def test_signatures_are_scipys_plus_workers(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (signal, scipy_signal))
    assert [(p.name, p.default) for p in ours.values()] == [
        *((p.name, p.default) for p in theirs.values()),
        ("workers", None),
    ]


def test_choose_conv_method():
    image, kernel = np.ones((300, 300)), np.ones((40, 40))
    assert signal.choose_conv_method(image, kernel) == "fft"
    assert signal.choose_conv_method(image, kernel[:2, :2]) == "direct"
    assert signal.choose_conv_method(image.astype(int), kernel.astype(int)) == "fft"
    assert signal.choose_conv_method(image.astype(int) << 50, kernel.astype(int)) == "fft"
    assert signal.choose_conv_method(image > 0, kernel > 0) == "direct"
    assert signal.choose_conv_method(image * np.nan, kernel.astype(int)) == "fft"
    method, times = signal.choose_conv_method(image, kernel, measure=True)
    assert times.keys() == {"fft", "direct"} and times[method] == min(times.values())


@pytest.mark.parametrize("taps", [3, 40])
def test_threads_change_no_bit(taps):
    rng = np.random.default_rng(0)
    image, kernel = rng.random((700, 900), np.float32), rng.random((taps, taps), np.float32)
    results = [signal.convolve(image, kernel, workers=workers) for workers in (1, 3)]
    np.testing.assert_array_equal(*results)


def test_a_few_lags_of_long_signals():
    a, b = np.full(500_002, 0.1, np.float32), np.ones(500_000, np.float32)
    np.testing.assert_allclose(signal.correlate(a, b, "valid"), [float(a[0]) * len(b)] * 3, rtol=4e-6)


@pytest.mark.parametrize("dtype", ["d", "D"])
def test_many_interleaved_signals_with_a_kernel_each(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((length, 27, 2)).view(dtype)[..., 0] for length in (5000, 90))
    expected = np.stack([np.convolve(x, w, "same") for x, w in zip(a.T, b.T, strict=True)], axis=1)
    np.testing.assert_allclose(signal.fftconvolve(a, b, "same", axes=0), expected, atol=1e-11)
