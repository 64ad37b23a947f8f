"""The separable filters of fastconv.ndimage against SciPy, whose rounding they follow."""

import dataclasses
import platform

import numpy as np
import pytest
from reference import PAD_MODES, pad

from fastconv import ndimage
from fastconv._core import machine

pytest.importorskip("scipy", minversion="1.15", reason="older filters lack `axes`")
scipy_ndimage = pytest.importorskip("scipy.ndimage")

MODES = ["reflect", "mirror", "nearest", "wrap", "constant", "grid-wrap"]
GAUSSIANS = ["gaussian_filter", "gaussian_filter1d", "gaussian_laplace", "gaussian_gradient_magnitude"]
NAMES = [*GAUSSIANS, "sobel", "prewitt", "laplace", "uniform_filter", "uniform_filter1d"]
LONGEST = {1: 3000, 2: 150, 3: 36, 4: 12, 5: 7}
# Elsewhere, compilers fuse SciPy's multiplications with its additions.
SAME_BITS = platform.machine() in ("x86_64", "AMD64")


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_array(rng, dtype):
    """Values have few bits, so that SciPy's running sums do not drift in their first pass."""
    rank = pick(rng, [1, 2, 2, 2, 3, 3, 3, 4, 5])
    shape = [pick(rng, [1, 3, *rng.integers(2, LONGEST[rank], 6)]) for _ in range(rank)]
    values = rng.integers(0, 2 if dtype == "?" else 128, (2, *shape))
    x = (values[0] + 1j * values[1] if dtype in "FD" else values[0]).astype(dtype)
    return pick(rng, [x, x, x, x.T, x[::-1], x[..., ::2], x.astype(x.dtype.newbyteorder())])


def draw_options(rng, name, rank):
    def each(choices, count):
        return pick(rng, choices) if rng.random() < 0.5 else [pick(rng, choices) for _ in range(count)]

    options = {"cval": pick(rng, [0.0, 3, 2.5])}
    sigmas, sizes = [0.3, 1, np.float32(1.3), 2.2, 6.0], [1, 2, 3, 6, 7, 8, 15, 22, 49, 131]
    if name.endswith("1d") or name in ("sobel", "prewitt"):
        options["axis"] = int(rng.integers(-rank, rank))
        options["mode"] = pick(rng, MODES) if name.endswith("1d") else each(MODES, rank)
        if name == "gaussian_filter1d":
            options |= {"sigma": pick(rng, sigmas), "order": pick(rng, [0, 0, 1, 2, 3, 4, 5])}
        if name == "uniform_filter1d":
            size = pick(rng, sizes)
            options |= {"size": size, "origin": int(rng.integers(-(size // 2), (size + 1) // 2))}
        return options
    axes = pick(rng, [None, rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist()])
    count = rank if axes is None else len(axes)
    options |= {"axes": axes, "mode": each(MODES, count)}
    if name == "uniform_filter":
        size = np.broadcast_to(each(sizes, count), count)
        options |= {"size": size, "origin": rng.integers(-(size // 2), (size + 1) // 2)}
    elif name != "laplace":
        options["sigma"] = each([0, *sigmas], rank if "magnitude" in name else count)
        options |= pick(rng, [{}, {}, {"truncate": 2.5}, {"radius": int(rng.integers(4))}])
        if name == "gaussian_filter":
            options["order"] = each([0, 0, 1, 2], count)
    return options


@pytest.fixture(params=["own caches", "tiny caches"])
def caches(isa, request, monkeypatch):
    """Tiny caches cut small arrays into many blocks and stages, and share them among threads."""
    if request.param == "tiny caches":
        tiny = {"l1_bytes": 2048, "l2_bytes": 16384, "cycles_worth_a_thread": 500}
        monkeypatch.setattr(machine, "active", dataclasses.replace(machine.active, **tiny))


def rounded_once(x, options):
    """The true mean of values with few bits. SciPy rounds float32 after each axis."""
    return scipy_ndimage.uniform_filter(x, **options | {"output": float}).astype("f")


@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("name", NAMES)
def test_results_are_scipys(caches, name):
    rng = np.random.default_rng(NAMES.index(name))
    for _ in range(60):
        x = draw_array(rng, pick(rng, "fffdddBBbhHiIlLFD?"))
        options = draw_options(rng, name, x.ndim)
        if x.dtype.kind != "c":
            options["output"] = pick(rng, [None, None, None, np.float32, np.float64, np.int16, np.uint8])
        kind = np.dtype(options.get("output") or x.dtype)
        is_derivative = not name.startswith("uniform") and np.any(options.get("order", 1))
        if is_derivative and (kind.kind == "b" or (kind.kind == "u" and kind.itemsize > 2)):
            options["output"] = np.int64  # C leaves these types' conversions of negative values undefined
        expected = getattr(scipy_ndimage, name)(x, **options)
        if rng.random() < 0.25 and x.dtype == expected.dtype:
            options["output"] = x
        result = getattr(ndimage, name)(x, workers=pick(rng, [1, 3]), **options)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        context = f"{x.shape} {x.strides} {x.dtype} {options | {'output': result.dtype}}"
        if result.dtype.kind in "fc" and not SAME_BITS:
            np.testing.assert_allclose(
                result, expected, atol=1e-4 * (np.abs(expected).max() + 1), err_msg=context
            )
        elif result.dtype.char in "dD" and name == "uniform_filter":  # SciPy's later passes drift
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12, err_msg=context)
        elif result.dtype.char == "f" and name == "uniform_filter" and not np.array_equal(result, expected):
            np.testing.assert_array_equal(result, rounded_once(x, options), err_msg=context)
        elif SAME_BITS:
            np.testing.assert_array_equal(result, expected, err_msg=context)


def test_more_axes_than_a_view_holds_and_none():
    rng = np.random.default_rng(0)
    for x in rng.random((2, 3, 1, 2, 2, 3, 2, 1, 2, 3)), np.array(2.0), np.empty((3, 0)):
        for name, arguments in (
            ("gaussian_filter", [1]),
            ("gaussian_gradient_magnitude", [1]),
            ("laplace", []),
        ):
            expected = getattr(scipy_ndimage, name)(x, *arguments)
            result = getattr(ndimage, name)(x, *arguments)
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(result, expected, atol=1e-14)


def test_an_output_may_overlap_the_input():
    x = np.random.default_rng(0).random((41, 70))
    for name, arguments in ("gaussian_filter", [2]), ("laplace", []):
        memory = x.copy()
        getattr(ndimage, name)(memory[:-1], *arguments, output=memory[1:])
        np.testing.assert_array_equal(memory[1:], getattr(ndimage, name)(x[:-1], *arguments))
    memory = x.copy()
    np.testing.assert_array_equal(ndimage.laplace(memory, memory), ndimage.laplace(x))


@pytest.mark.parametrize("size", [3, 4, 9, 15, 70])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_mean_feels_only_its_own_window(isa, size, axis):
    for stray in np.nan, np.inf, 1e30:
        x = np.ones((300, 300))
        x[100, 100] = stray
        result = ndimage.uniform_filter1d(x, size, axis)
        np.testing.assert_array_equal(result[result != 1], np.full(size, stray / size))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.float32])
def test_means_of_a_flat_image_are_its_value(isa, dtype):
    top = 2**24 - 1 if np.dtype(dtype).itemsize == 4 else np.iinfo(dtype).max
    x = np.repeat(np.array([[top, top - 1, 1, 49, top // 3]], dtype), 4, 1).repeat(9, 0)
    for size in range(1, 300):
        np.testing.assert_array_equal(ndimage.uniform_filter1d(x, size, 0), x)
        x[0] -= 1
        np.testing.assert_array_equal(
            ndimage.uniform_filter1d(x, size, 0), scipy_ndimage.uniform_filter1d(x, size, 0)
        )
        x[0] += 1


def draw_dense(rng, dtype):
    """Rows long enough for the fused loops, and some that they cut into strips."""
    shape = *pick(rng, [(), (), (1,), (2,), (11,), (2, 5)]), pick(rng, [1, 2, 9, 37])
    width = pick(rng, [*range(33, 50), 130, 617, 2049, 4099][: None if len(shape) < 3 else -2])
    top = 2**16 if dtype != "B" else 256
    x = pick(rng, [rng.integers(0, top, (*shape, width + 3)), top - rng.integers(1, 3, (*shape, width + 3))])
    return x.astype(dtype)[..., :: pick(rng, [1, -1]), 3:]


@pytest.mark.parametrize("dtype", "fHB")
def test_means_over_boxes_of_dense_rows(caches, dtype):
    rng = np.random.default_rng(0)
    for across in [*range(3, 34, 2)] * 4:
        x = draw_dense(rng, dtype)
        size = np.append(rng.choice([3, 4, 6, 7, 14, 15, 16, 33], rng.integers(1, min(x.ndim, 3))), across)
        options = {"size": size, "origin": rng.integers(-(size // 2), (size + 1) // 2), "cval": 200}
        options |= {"mode": [pick(rng, MODES) for _ in size]}
        options["axes"] = range(-len(size), 0)
        if x.shape[-1] > 2048:
            options["mode"][-1] = pick(rng, ["reflect", "mirror", "nearest", "constant"])
        expected = rounded_once(x, options) if dtype == "f" else scipy_ndimage.uniform_filter(x, **options)
        result = ndimage.uniform_filter(x, workers=pick(rng, [1, 3]), **options)
        # A mean half way between two floats may round either way.
        exact = scipy_ndimage.uniform_filter(x, output=float, **options) if dtype == "f" else expected
        assert (abs(result - exact) <= abs(expected - exact) + 1e-9).all(), (x.shape, options)


@pytest.mark.parametrize("shape", [(70, 90), (40, 40, 70)])
@pytest.mark.parametrize("size", [3, 7, 19])
def test_a_box_keeps_a_flat_array_flat_and_a_stray_value_in_its_windows(isa, shape, size):
    for stray in np.nan, -np.inf, 3.4e38:
        x = np.full(shape, 0.7, "f")
        x[(20,) * x.ndim] = stray
        expected = x.copy()
        expected[(slice(20 - size // 2, 21 + size // 2),) * x.ndim] = float(np.float32(stray)) / size**x.ndim
        np.testing.assert_array_equal(ndimage.uniform_filter(x, size), expected)


@pytest.mark.skipif(not SAME_BITS, reason="SciPy fuses its products here")
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
@pytest.mark.parametrize("dtype", "fd")
def test_differences_of_dense_rows(isa, dtype):
    rng, top = np.random.default_rng(0), np.finfo(dtype).max
    for _ in range(60):
        x = draw_dense(rng, dtype)
        x *= rng.standard_normal(x.shape) ** 9
        x.flat[rng.integers(0, x.size, 12)] = [np.nan, np.inf, *[top, -top] * 5]
        axes = range(-rng.integers(2, min(x.ndim, 3) + 1), 0)
        options = {"mode": [pick(rng, MODES) for _ in axes], "cval": pick(rng, [2.5, 0.1]), "axes": axes}
        np.testing.assert_array_equal(ndimage.laplace(x, **options), scipy_ndimage.laplace(x, **options))
        image, name = x[(0,) * (x.ndim - 2)], pick(rng, ["sobel", "prewitt"])
        arguments = image, pick(rng, [0, 1]), None, options["mode"][:2]
        np.testing.assert_array_equal(*[getattr(m, name)(*arguments) for m in (ndimage, scipy_ndimage)])


def test_threads_change_no_bit():
    x = np.random.default_rng(0).standard_normal((700, 330))
    np.testing.assert_array_equal(*[ndimage.uniform_filter(x, 21, workers=count) for count in (1, 5)])


BAD_CALLS = [
    ("gaussian_filter", {"sigma": [1, 2, 3]}),
    ("gaussian_filter", {"sigma": "1"}),
    ("gaussian_filter", {"sigma": 1, "order": -1}),
    ("gaussian_filter", {"sigma": 1, "order": 1.5}),
    ("gaussian_filter", {"sigma": 1, "radius": 1.5}),
    ("gaussian_filter", {"sigma": np.inf}),
    ("gaussian_filter", {"sigma": 1, "axes": (0, 0)}),
    ("gaussian_filter", {"sigma": 1, "mode": "edge"}),
    ("gaussian_filter", {"sigma": 1, "cval": 1j}),
    ("gaussian_filter", {"sigma": 1, "cval": "1"}),
    ("gaussian_filter", {"sigma": 1, "output": np.empty(3)}),
    ("gaussian_filter", {"sigma": 1, "input": np.ones(4, np.float16)}),
    ("gaussian_filter", {"sigma": 1, "input": np.ones(4, complex), "output": float}),
    ("gaussian_filter1d", {"sigma": 0}),
    ("gaussian_filter1d", {"sigma": -1}),
    ("gaussian_filter1d", {"sigma": 1, "axis": 2}),
    ("gaussian_laplace", {"sigma": 1, "order": 1}),
    ("gaussian_gradient_magnitude", {"sigma": [1], "axes": [0]}),
    ("sobel", {"input": 1.0}),
    ("sobel", {"mode": ["wrap"]}),
    ("laplace", {"axes": [2]}),
    ("uniform_filter", {"origin": 2}),
    ("uniform_filter", {"size": None}),
    ("uniform_filter1d", {"size": 0}),
    ("uniform_filter1d", {"size": 2.0}),
]


@pytest.mark.parametrize(("name", "options"), BAD_CALLS)
def test_bad_calls_raise_what_scipy_raises(name, options):
    options = {"input": np.ones((4, 5))} | options
    with pytest.raises(Exception) as theirs:
        getattr(scipy_ndimage, name)(**options)
    with pytest.raises(theirs.type):
        getattr(ndimage, name)(**options)


def test_arguments_are_not_mistaken_for_earlier_ones():
    x, sigmas = np.random.default_rng(0).random((20, 30)), [1.0, 1.5]
    for sigma in (
        1.5,
        np.float32(1.5),
        sigmas,
        sigmas,
        np.array(sigmas, "f"),
        np.array(sigmas),
        [1, np.array(2)],
    ):
        expected = scipy_ndimage.gaussian_filter(x, sigma)
        np.testing.assert_allclose(ndimage.gaussian_filter(x, sigma), expected, rtol=1e-14)
        sigmas[0] += 1
    ndimage.gaussian_filter(x, 1, radius=[2, 2])
    with pytest.raises(ValueError, match="Radius"):
        ndimage.gaussian_filter(x, 1, radius=[2.0, 2])


@pytest.mark.parametrize("name", ["sobel", "prewitt", "laplace"])
@pytest.mark.parametrize("shape", [(20, 30), (6, 7, 8)])
def test_edges_of_a_mask(name, shape):
    mask = np.random.default_rng(0).random(shape) < 0.4
    expected = getattr(scipy_ndimage, name)(mask).view(np.uint8) != 0
    np.testing.assert_array_equal(getattr(ndimage, name)(mask).view(np.uint8), expected)


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
@pytest.mark.parametrize(("length", "size"), [(3, 700), (90, 100), (90, 2001), (5000, 512), (20_001, 4099)])
@pytest.mark.parametrize("dtype", "dfB")
def test_very_long_means(isa, mode, length, size, dtype):
    x = np.random.default_rng(0).integers(0, 256, (2, length)).astype(dtype)
    fill = {"constant_values": 7} if mode == "constant" else {}
    padded = pad(x.astype(int), [(0, 0), (size // 2 - 5, (size - 1) // 2 + 5)], PAD_MODES[mode], **fill)
    sums = np.pad(padded.cumsum(1), [(0, 0), (1, 0)])
    expected = ((sums[:, size:] - sums[:, :-size]) / size).astype(dtype)
    np.testing.assert_array_equal(ndimage.uniform_filter1d(x, size, mode=mode, cval=7, origin=-5), expected)


@pytest.mark.parametrize("dtype", "dfH")
def test_every_short_pass_along_a_row(isa, dtype):
    for size in range(2, 36):
        x = np.random.default_rng(size).integers(0, 256, (3, 7 * size + 20)).astype(dtype)
        sums = scipy_ndimage.correlate1d(x.astype(float), np.ones(size))
        np.testing.assert_array_equal(ndimage.uniform_filter1d(x, size), (sums / size).astype(dtype))
        for order, exact in (0, True), (1, True), (0, False), (1, False):
            options = {"order": order, "radius": size // 2, "output": "d" if dtype == "d" else "f"}
            result = ndimage.gaussian_filter1d(x, 2, exact=exact, **options)
            expected = scipy_ndimage.gaussian_filter1d(x, 2, **options)
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12 if exact else 4e-6 * 255)
