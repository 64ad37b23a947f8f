"""The drop-ins on data that is not evenly scaled."""

import numpy as np
import pytest
import reference
import scipy.ndimage
import scipy.signal
import uneven
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from fastconv import signal
from fastconv._dropin import factored

SHAPES = [((9000,), (700,)), ((150, 170), (19, 23)), ((60, 50), (45, 41)), ((20, 24, 30), (5, 7, 7))]


@pytest.mark.parametrize("kind", uneven.KINDS)
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize(("shape", "kernel_shape"), SHAPES)
def test_each_output_is_as_good_as_its_own_window(isa, kind, dtype, shape, kernel_shape):
    rng = np.random.default_rng(len(shape) + uneven.KINDS.index(kind))
    x = kind(rng, shape, len(shape)).astype(dtype)
    kernel = rng.random(kernel_shape, dtype) - np.array(rng.choice([0, 0.5]), dtype)
    padding = [(k - 1, k - 1) if len(shape) == 1 else (k // 2, k // 2) for k in kernel_shape]
    result = signal.fftconvolve(x, kernel, "full" if len(shape) == 1 else "same")
    reference.assert_local(result[None, None], x[None, None], np.flip(kernel)[None, None], padding=padding)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("twist", [None, "small", "large", "a dent", "an infinity"])
def test_a_column_times_a_row_on_steep_data(monkeypatch, dtype, mode, twist):
    rng, sums = np.random.default_rng(0), []
    monkeypatch.setattr(
        factored, "_is_safe", lambda *a, ask=factored._is_safe: sums.append(ask(*a)) or sums[-1]
    )
    x = np.exp(-np.add.outer(np.linspace(-4, 5, 900) ** 2, np.linspace(-6, 2, 800) ** 2)).astype(dtype)
    column, row = rng.standard_normal(61), rng.random(50)
    gain = {"small": 1e-9, "large": 1e20}.get(twist, 1)
    kernel = np.outer(gain * column, row).astype(dtype)
    kernel[0, 0] += 0.1 * (twist == "a dent")
    x[0, 0] = np.inf if twist == "an infinity" else x[0, 0]
    result = signal.fftconvolve(x, kernel, mode)
    assert any(sums) == (twist not in ("a dent", "an infinity"))
    if not any(sums):
        return
    padding = {"full": [(60, 60), (49, 49)], "same": [(30, 30), (25, 24)], "valid": [(0, 0)] * 2}[mode]
    x, kernel = np.pad(x, padding), np.flip(kernel)
    for top, left in (0, 0), (120, 200), (len(result) - 12, result.shape[1] - 12):
        part, window = np.s_[top : top + 12, left : left + 12], x[top : top + 72, left : left + 61]
        reference.assert_local(result[part][None, None], window[None, None], kernel[None, None])


FADES = {
    "decay": lambda t: -t,
    "bell": lambda t: -((2 * t - 1) ** 2),
    "cliffs": lambda t: -(np.floor(60 * t) % 25) / 25,
    "steep end": lambda t: -np.clip(30 * t - 10, 0, 1.2),
}


@pytest.mark.parametrize("fade", FADES)
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("weights", ["flat", "signed", "fading"])
def test_a_line_that_fades_through_its_whole_type(isa, fade, dtype, weights):
    rng = np.random.default_rng(0)
    top, fall = (80, 170) if dtype == "f" else (690, 1400)
    x = (np.exp(top + fall * FADES[fade](np.linspace(0, 1, 9000))) * rng.uniform(0.5, 1, 9000)).astype(dtype)
    kernel = {"flat": np.ones(8000), "signed": rng.standard_normal(8000), "fading": 0.99 ** np.arange(8000)}
    kernel = (kernel[weights] / 8000).astype(dtype)
    result = signal.fftconvolve(x, kernel, workers=1)
    np.testing.assert_array_equal(signal.fftconvolve(x, kernel, workers=3), result)
    peaks = scipy.ndimage.maximum_filter1d(np.pad(x.astype(float), (7999, 7999)), 8000, origin=-4000)
    error, gain = abs(result - np.convolve(x.astype(float), kernel)), abs(kernel).sum(dtype=float)
    underflow = 8000 * float(np.finfo(dtype).smallest_subnormal)
    assert (error <= (1e-4 if dtype == "f" else 1e-10) * gain * peaks[: len(result)] + underflow).all()
    assert error.max() <= (4e-6 if dtype == "f" else 1e-14) * gain * x.max()
    assert weights == "signed" or result.min() >= 0


@pytest.mark.parametrize("dtype", "FD")
def test_complex_signals(dtype):
    rng = np.random.default_rng(0)
    x = (uneven.decay(rng, (20_000,), 1) * np.exp(1j * np.arange(20_000))).astype(dtype)
    x[5000:9000], kernel = 0, np.exp(0.1j * np.arange(900)).astype(dtype)
    peaks = reference.window_peaks(abs(x)[None, None], (1, 1, 900), padding=899)[0, 0]
    error = abs(signal.fftconvolve(x, kernel) - np.convolve(x.astype("D"), kernel))
    assert (error <= (1e-4 if dtype == "F" else 1e-10) * 900 * peaks).all()


def test_counts_and_tails_keep_their_meaning():
    x = np.zeros(100_000)
    x[::5000] = 1
    assert (signal.convolve(x, np.ones(101), "same") > 0).sum() == 1970
    assert np.count_nonzero(signal.fftconvolve(x, np.ones(1001), "same")) == 19 * 1001 + 501
    p = binom.pmf(np.arange(301), 300, 0.5)
    assert signal.convolve(p, p)[420:].sum() == pytest.approx(2.238e-23, rel=1e-3)
    assert signal.convolve(p, p).min() >= 0 and signal.fftconvolve(p, p).min() >= 0


@settings(max_examples=2000)
@given(st.data(), st.integers(1, 3), st.sampled_from(["full", "same", "valid"]))
def test_we_sum_directly_wherever_scipy_does(data, rank, mode):
    lengths = st.floats(0, 22 / rank**1.4).map(lambda power: int(2**power))
    shapes = [data.draw(st.tuples(*[lengths] * rank)) for _ in range(2)]
    a, b = (np.broadcast_to(1.0, shape) for shape in shapes)
    if scipy.signal.choose_conv_method(a, b, mode) == "direct":
        assert signal._convolve._scipy_may_sum_directly(a.shape, b.shape, mode)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("lengths", [(50_000, 301), (1500, 1400), (700, 1500), (301, 301)])
@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_and_so_have_a_direct_sums_error(isa, name, dtype, mode, lengths):
    rng = np.random.default_rng(0)
    a, b = (uneven.tails(rng, (n,), 1).astype(dtype) ** 0.5 for n in lengths)
    a = a * rng.choice([-1, 1], len(a)).astype(dtype)

    def exact(a, b):
        return getattr(scipy.signal, name)(a.astype("g"), b.astype("g"), mode, "direct")

    assert scipy.signal.choose_conv_method(a, b, mode) == "direct" or (mode == "same" and len(a) < len(b))
    error = abs(getattr(signal, name)(a, b, mode) - exact(a, b))
    assert (error <= (1e-5 if dtype == "f" else 1e-13) * exact(abs(a), abs(b))).all()


@pytest.mark.parametrize(("height", "gain"), [(10**14, 1), (1, 1e14)])
def test_scipy_sums_large_integers_directly_too(height, gain):
    x = np.zeros(20_000, np.int64)
    x[::3000] = height
    w = gain * np.exp(-(np.linspace(-8, 8, 2001) ** 2))
    assert signal.choose_conv_method(x, w) == scipy.signal.choose_conv_method(x, w) == "direct"
    np.testing.assert_allclose(signal.convolve(x, w), np.convolve(x, w), rtol=1e-13)
    np.testing.assert_allclose(signal.correlate(w, x), np.correlate(w, x, "full"), rtol=1e-13)


@pytest.mark.parametrize("share", [0.002, 0.3])
@pytest.mark.parametrize("infinities", [[-np.inf], [np.inf], [np.inf, -np.inf]])
@pytest.mark.parametrize("weights", [[1, 2], [-1, -2], [1] * 200 + [0], [1, -1]])
@pytest.mark.parametrize("shapes", [((90, 110), (21, 25)), ((6000,), (700,))])
@pytest.mark.parametrize("dtype", "fd")
def test_many_infinities(isa, shapes, weights, infinities, share, dtype):
    rng = np.random.default_rng(0)
    x, w = rng.random(shapes[0]), rng.choice(weights, shapes[1]).astype(float)
    x = np.where(rng.random(x.shape) < share, rng.choice(infinities, x.shape), x)
    expected = scipy.signal.convolve(x, w, "valid", "direct")
    result = signal.fftconvolve(x.astype(dtype), w.astype(dtype), "valid")
    np.testing.assert_allclose(result, expected, atol=1e-10 if dtype == "d" else 4e-6 * abs(w).sum())


@pytest.mark.parametrize(("x_bits", "weight_bits"), [(16, 16), (24, 24), (45, 3), (3, 45), (63, 63)])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32])
def test_large_integers_are_exact_through_a_transform(x_bits, weight_bits, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**bits), 2**bits - 1, 60_000).astype(dtype) for bits in (x_bits, weight_bits))
    result = signal.correlate(a, b)
    assert result.dtype == dtype and signal.choose_conv_method(a, b) == "fft"
    for lag in [0, 1, 59_999, *rng.integers(0, 60_000, 40)]:
        assert result[lag] == (a[: lag + 1] * b[-lag - 1 :]).sum(dtype=dtype)


@pytest.mark.parametrize("kind", [lambda rng, shape, _: rng.random(shape), *uneven.KINDS])
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("mode", ["full", "same"])
def test_more_than_three_axes(kind, dtype, mode):
    rng = np.random.default_rng(0)
    x, kernel = kind(rng, (5, 4, 4, 5, 4), 5).astype(dtype), rng.random((3,) * 5, dtype)
    padding = [k - 1 if mode == "full" else k // 2 for k in kernel.shape]
    result = signal.fftconvolve(x, kernel, mode)
    reference.assert_local(
        result[None, None], x[None, None], np.flip(kernel)[None, None], padding=[(p, p) for p in padding]
    )


def test_a_long_line_takes_the_place_of_many_axes():
    a, b = np.random.default_rng(0).random((2, 6, 5, 6, 5, 6))
    a[2, 2, 2, 2, 2] = 1e3
    for mode in "full", "same", "valid":
        np.testing.assert_allclose(
            signal.fftconvolve(a, b, mode), scipy.signal.fftconvolve(a, b, mode), 0, 1e-9
        )
