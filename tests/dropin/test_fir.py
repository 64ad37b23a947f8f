"""The FIR filters and resamplers against SciPy."""

import numpy as np
import pytest

from fastconv import signal
from fastconv._dropin.originals import this_thread
from fastconv.signal import _long_taps, _phases, _resample

scipy_signal = pytest.importorskip("scipy.signal")

NAMES = ("decimate", "filtfilt", "lfilter", "resample_poly", "savgol_filter", "upfirdn")
MODES = ("constant", "wrap", "edge", "symmetric", "reflect", "line", "smooth", "antireflect", "antisymmetric")


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def array(self, shape, *types):
        dtype = np.dtype(self.pick(*types))
        values = self.rng.standard_normal(shape) + 1j * self.rng.standard_normal(shape)
        return (values if dtype.kind == "c" else values.real * (1 if dtype.kind == "f" else 30)).astype(dtype)

    def taps(self, least=1):
        return self.array(self.rng.integers(least, self.pick(6, 30, 140)), "f4", "f8", "f8", "c8", "c16")

    def signal(self, least=2, types=("f4", "f8", "f8", ">f8", "i2", "c8", "c16")):
        shape = list(self.pick((), (), (2,), (3, 2), (21,), (2, 13, 1)))
        axis = int(self.rng.integers(len(shape) + 1))
        shape.insert(axis, least + int(self.rng.integers(self.pick(8, 200, 3000))))
        x = self.array(shape, *types)
        return self.pick(x, x, np.asfortranarray(x), x[..., ::-1]), axis - self.pick(0, len(shape))

    def factors(self):
        return self.pick(
            (1, 1), (1, 2), (1, 7), (2, 1), (3, 2), (4, 6), (5, 1), (16, 15), (11, 40), (49, 48), (3, 700)
        )


def upfirdn(draw):
    x, axis = draw.signal()
    return draw.taps(), x, *draw.factors(), axis, draw.pick("constant", *MODES), draw.pick(0, 1.5)


def resample_poly(draw):
    (x, axis), padtype = draw.signal(), draw.pick(*MODES, "constant", "mean", "median", "minimum", "maximum")
    window = draw.pick(("kaiser", 5.0), "hann", draw.taps().real, draw.taps().real.tolist())
    return x, *draw.factors(), axis, window, padtype, draw.pick(None, -2) if padtype == "constant" else None


def decimate(draw):
    x, axis = draw.signal()
    return x, draw.pick(2, 3, 10), draw.pick(None, 7, 30), "fir", axis, draw.pick(True, False)


def lfilter(draw):
    (x, axis), b = draw.signal(1), draw.taps()
    shape = [len(b) - 1 if a == axis % x.ndim else draw.pick(n, 1) for a, n in enumerate(x.shape)]
    return (
        b,
        draw.pick(1, [2.0], np.float32(3)),
        x,
        axis,
        draw.pick(None, draw.array(shape, "f4", "f8", "c8")),
    )


def filtfilt(draw):
    b = draw.taps(2)
    padlen = draw.pick(None, 0, 1, len(b) - 2, len(b) - 1, len(b) + 5)
    x, axis = draw.signal(1 + (3 * len(b) if padlen is None else padlen))
    gain = draw.pick(1, [2.0], np.float32(3), np.int8(1), np.int8(2))
    return b, gain, x, axis, draw.pick("odd", "odd", "even", "constant", None), padlen


def savgol_filter(draw):
    length = draw.pick(2, 5, 8, 31)
    x, axis = draw.signal(length, ("f4", "f8", ">f8", "i2"))
    order, mode = (
        min(draw.pick(0, 2, 3), length - 1),
        draw.pick("interp", "interp", "mirror", "constant", "wrap"),
    )
    return x, length, order, draw.pick(0, 0, 1, 2), draw.pick(1.0, 0.5), axis, mode, 2.0


@pytest.mark.parametrize("name", NAMES)
def test_random_calls_run_here_and_agree_with_scipy(name, isa, monkeypatch):
    pytest.importorskip("scipy", minversion="1.17", reason="older ones answer some of these differently")
    monkeypatch.setattr(_resample, "_is_quicker_in_scipy", lambda *call: False)
    for seed in range(80):
        monkeypatch.setattr(_phases, "_suits_the_row_kernels", lambda *call, seed=seed: seed % 2)
        arguments, hand_backs = globals()[name](Draw(seed)), this_thread.hand_backs
        results = [getattr(module, name)(*arguments) for module in (signal, scipy_signal)]
        assert this_thread.hand_backs == hand_backs, seed
        single = any(getattr(a, "dtype", np.dtype("d")).char in "fF" for a in arguments)
        for ours, theirs in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
            assert (ours.shape, ours.dtype.char) == (theirs.shape, theirs.dtype.char), seed
            coarse = ours.dtype.char in "fF" or (single and name == "filtfilt")  # SciPy's state is float32
            allowed = (2e-5 if coarse else 1e-12) * np.abs(theirs).max(initial=1)
            assert np.abs(ours - theirs).max(initial=0) <= allowed, seed


def test_known_answers():
    assert [part.tolist() for part in signal.lfilter([1.0, 2, 3], 1, [4], zi=[10, 20])] == [[14], [28, 12]]
    assert signal.upfirdn([1, 1, 1], [1, 2, 3], up=2).tolist() == [1, 1, 3, 2, 5, 3, 3]


@pytest.mark.parametrize(("up", "down"), [(1, 1), (1, 3), (4, 1), (16, 15), (160, 147)])
@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_windows(up, down, spoiler):
    x, taps = np.ones(60_011), np.ones(20 * up + 81)
    x[15_000] = spoiler
    result = signal.upfirdn(taps, x, up, down)
    lag = np.arange(len(result)) * down - 15_000 * up
    reached = (lag >= 0) & (lag < len(taps))
    np.testing.assert_array_equal(result[reached], spoiler)
    assert np.isfinite(result[~reached]).all()


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((300_007, 2), 0, "f8"), ((3, 70_001), 1, ">f4"), ((90_001,), 0, "i2")]
)
def test_a_long_signal_is_resampled_alike_on_any_threads(shape, axis, dtype):
    x = Draw(0).array(shape, dtype)
    ours, theirs = (
        signal.resample_poly(x, 160, 147, axis, workers=1),
        scipy_signal.resample_poly(x, 160, 147, axis),
    )
    np.testing.assert_allclose(ours, theirs, 0, (4e-6 if dtype == ">f4" else 1e-14) * np.abs(x).max())
    np.testing.assert_array_equal(ours, signal.resample_poly(x, 160, 147, axis, workers=3))


@pytest.mark.parametrize(("dtype", "bound"), [("f8", 1e-13), ("f4", 1e-5)])
def test_long_taps_keep_a_direct_sums_error_through_the_transform(dtype, bound, monkeypatch, isa):
    rng, pieces, transform = np.random.default_rng(0), [], _long_taps._transform_piece
    monkeypatch.setattr(_long_taps, "_transform_piece", lambda *a: pieces.append(transform(*a)) or pieces[-1])
    x, taps = rng.standard_normal((40_003, 5)).astype(dtype), scipy_signal.firwin(1501, 0.1).astype(dtype)
    x[20_000:30_000, 0] *= np.logspace(0, -20, 10_000)
    x[30_000:34_000, 0], x[32_000, 0] = 0, 1
    x[:, 1] *= 1e-12  # beside lines that are far larger
    x[20_000:, 2] += 3
    x[9000, 3] = np.nan
    x[:, 4] *= 1e20
    ours = signal.lfilter(taps, taps.dtype.type(1), x, axis=0)
    truth, sums = (
        scipy_signal.lfilter(f(taps, dtype=float), 1, f(x, dtype=float), axis=0)
        for f in (np.positive, np.abs)
    )
    assert np.array_equal(np.abs(ours - truth) <= bound * sums, ~np.isnan(truth))
    assert np.isnan(ours).sum() == len(taps)
    [summed_directly] = [piece.mean(axis=1).tolist() for piece in pieces]
    assert 0 < summed_directly[0] < 1 and summed_directly[1:] == [0, 0, 1, 0]


def test_an_empty_signal_cannot_be_extended():
    with pytest.raises(ValueError, match="empty"):
        signal.upfirdn([1, 2, 3], [], mode="wrap")


@pytest.mark.parametrize(("shape", "axis"), [((300_001,), 0), ((2, 20_001, 3), 1), ((9, 30_001), 1)])
def test_long_taps_on_any_layout(shape, axis):
    x, taps = Draw(0).array(shape, "i2"), scipy_signal.firwin(301, 0.1)
    for padlen in None, 10:
        ours, theirs = (module.filtfilt(taps, 1, x, axis, padlen=padlen) for module in (signal, scipy_signal))
        np.testing.assert_allclose(ours, theirs, 0, 1e-11)


def test_savgol_ends_stay_accurate_at_a_high_order():
    x = np.linspace(-1, 1, 301) ** 9
    np.testing.assert_allclose(signal.savgol_filter(x, 201, 9)[:100], x[:100], 0, 1e-13)


X = np.arange(60.0) ** 0.5


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lfilter", ([1, 2], [1, -0.5], X)),
        ("lfilter", ([1, np.inf], 1, X)),
        ("lfilter", ([1, 2], 1, X.astype(np.longdouble))),
        ("filtfilt", ([1, 2], 1, X, -1, "odd", None, "gust")),
        ("decimate", (X, 2)),
    ],
)
def test_other_filters_are_scipys_own(name, arguments):
    np.testing.assert_array_equal(getattr(signal, name)(*arguments), getattr(scipy_signal, name)(*arguments))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lfilter", ([1, 2], 1, [1, 2])),
        ("lfilter", ([[1.0, 2]], 1, X)),
        ("lfilter", ([1, 2], 1, X, 1)),
        ("lfilter", ([1, 2], 1, X, -1, [1, 2])),
        ("filtfilt", (np.ones(20), 1, X)),
        ("filtfilt", ([1, 2], 1, X, -1, "zeros")),
        ("upfirdn", ([], X)),
        ("upfirdn", ([1], X, 0)),
        ("upfirdn", ([1], X, 1, 1, -1, "nearest")),
        ("resample_poly", (X, 1.5, 1)),
        ("resample_poly", (X, 2, 1, 0, "no such window")),
        ("resample_poly", (X, 2, 1, 0, "hann", "mean", 1)),
        ("decimate", (X, 2.5, None, "fir")),
        ("decimate", (X, 2, None, "other")),
        ("savgol_filter", (X, 5, 5)),
        ("savgol_filter", (X, 61, 2)),
    ],
)
def test_bad_input_raises_what_scipy_raises(name, arguments):
    with pytest.raises(Exception) as theirs:
        getattr(scipy_signal, name)(*arguments)
    with pytest.raises(theirs.type):
        getattr(signal, name)(*arguments)


@pytest.mark.parametrize(("taps", "up", "down"), [(5, 1, 50), (31, 1, 1000), (301, 7, 1000), (3, 5, 161)])
@pytest.mark.parametrize("dtype", "fdh")
@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_windows_that_skip_most_of_the_signal(isa, taps, up, down, dtype, mode):
    rng = np.random.default_rng(0)
    x, h = rng.integers(-99, 99, (2, 120_001)).astype(dtype), rng.integers(-9, 9, taps).astype(dtype)
    for own, axis in (x, 1), (x.T.copy(), 0):
        expected = scipy_signal.upfirdn(h, own, up, down, axis, mode)
        np.testing.assert_array_equal(signal.upfirdn(h, own, up, down, axis, mode), expected)
