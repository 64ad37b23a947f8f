"""Extremes, morphology and ranks: against sorted windows, and against SciPy."""

import inspect
import warnings

import numpy as np
import pytest
from dropin_strategies import LAYOUTS
from reference import PAD_MODES, by_sorting

import fastconv as fc
from fastconv import ndimage, signal
from fastconv._dropin.originals import this_thread
from fastconv._order import routes

scipy_ndimage = pytest.importorskip("scipy.ndimage")
scipy_signal = pytest.importorskip("scipy.signal")

LONGEST = {1: (700, 70), 2: (75, 12), 3: (20, 5), 4: (8, 3), 5: (5, 2)}
MORPHOLOGY = ["erosion", "dilation", "opening", "closing"]
EXTREMES = ["maximum_filter", "minimum_filter", *(f"grey_{name}" for name in MORPHOLOGY)]
RANKS = ["median_filter", "rank_filter", "percentile_filter"]
BINARY = [f"binary_{name}" for name in MORPHOLOGY]


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.random(shape) < 0.5 if dtype.kind == "b" else rng.standard_normal(shape).astype(dtype)


def some_footprint(rng, sizes):
    mask = rng.random(sizes) < pick(rng, [0.3, 0.9, 1, 1])
    mask.flat[rng.integers(mask.size)] = True
    return mask


def some_origins(rng, sizes):
    return [int(rng.integers(-(k // 2), (k + 1) // 2)) for k in sizes]


@pytest.fixture(params=["as chosen", "planned"])
def compiled(request, monkeypatch):
    """Fails a test in which a call was left to SciPy, which short signals are only for speed."""
    monkeypatch.setattr(ndimage._ranks, "_suits_a_heap", lambda *arguments: False)
    if request.param == "planned":  # which small arrays are not, otherwise
        monkeypatch.setattr(routes, "_SHORT_AXIS", np.inf)
        monkeypatch.setattr(routes, "_TINY_SIZE", 0)
    before = this_thread.hand_backs
    yield
    assert this_thread.hand_backs == before


@pytest.mark.parametrize("dtype", "?bBhHiIlLfd")
def test_any_rank_of_any_footprint(isa, compiled, dtype):
    rng = np.random.default_rng(ord(dtype))
    for _ in range(40):
        dimensions = pick(rng, [1, 2, 2, 2, 3, 3, 4, 5])
        length, width = LONGEST[dimensions]
        shape = [rng.integers(1, pick(rng, [4, length, length]) + 1) for _ in range(dimensions)]
        sizes = [pick(rng, [1, *rng.integers(1, width + 1, 3)]) for _ in shape]
        x, footprint = values(rng, shape, dtype), some_footprint(rng, sizes)
        if dtype in "fd" and rng.random() < 0.4:
            x.flat[rng.integers(x.size, size=4)] = np.nan, -np.nan, np.inf, -np.inf
        x = pick(rng, LAYOUTS.values())(x)
        rank = pick(rng, [0, -1, footprint.sum() // 2, rng.integers(footprint.sum())])
        options = {
            "mode": pick(rng, PAD_MODES),
            "cval": values(rng, (), dtype)[()],
            "origin": some_origins(rng, sizes),
        }
        output = pick(rng, [None, None, np.empty(shape, dtype, "F"), np.empty([*shape, 2], dtype)[..., 0]])
        result = ndimage.rank_filter(x, rank, footprint=footprint, output=output, **options)
        np.testing.assert_array_equal(
            result, by_sorting(x, rank, footprint, **options), f"{shape} {sizes} {rank}"
        )


@pytest.mark.parametrize("dtype", "BhfdL")
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((131, 277), (3, 3)),
        ((67, 277), (5, 5)),
        ((5, 6), (5, 5)),
        ((35, 90), (7, 7)),
        ((45, 70), (15, 15)),
        ((41, 70, 3), (5, 5, 1)),
        ((11, 19, 70), (3, 3, 3)),
        ((9, 150), (1, 41)),
        ((70_001,), (27,)),
        ((200,), (301,)),
        ((30, 4, 5, 6), (3, 1, 1, 1)),
    ],
)
def test_common_medians(isa, compiled, dtype, shape, sizes):
    x, box = values(np.random.default_rng(0), shape, dtype), np.ones(sizes, bool)
    if dtype in "fd":
        x.flat[x.size // 3] = np.nan
    result = ndimage.median_filter(x, sizes, mode="wrap")
    np.testing.assert_array_equal(result, by_sorting(x, box.size // 2, box, "wrap"))


@pytest.mark.parametrize("size", [3, (40, 7), (201, 190), (1, 3000)])
@pytest.mark.parametrize("workers", [1, 3])
def test_extremes_across_blocks(compiled, size, workers):
    x = values(np.random.default_rng(0), (403, 1111), "f")
    result = ndimage.maximum_filter(x, size, mode="nearest", workers=workers)
    np.testing.assert_array_equal(result, scipy_ndimage.maximum_filter(x, size, mode="nearest"))


@pytest.mark.parametrize("dtype", "?Bhfd")
@pytest.mark.parametrize("mode", PAD_MODES)
def test_extremes_of_dense_boxes(isa, compiled, dtype, mode):
    rng = np.random.default_rng(ord(dtype))
    for shape, sizes in [
        ((21, 131), (3, 2)),
        ((9, 70), (5, 1)),
        ((19, 45, 3), (11, 4, 1)),
        ((4, 10, 67), (3, 8, 7)),
        ((10, 16450), (4, 3)),
    ]:
        x, box = values(rng, shape, dtype), np.ones(sizes, bool)
        options = {"mode": mode, "cval": values(rng, (), dtype)[()], "origin": some_origins(rng, sizes)}
        if dtype in "fd":
            x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
            options["cval"] = pick(rng, [0.5, np.nan])
        for rank, function in (0, ndimage.minimum_filter), (-1, ndimage.maximum_filter):
            np.testing.assert_array_equal(function(x, sizes, **options), by_sorting(x, rank, box, **options))


def test_a_long_window_on_a_signal_keeps_nan_and_holes():
    x, box = values(np.random.default_rng(8), 900, "d"), np.ones(201, bool)
    holed = np.arange(201) % 7 > 0
    for data, footprint in (x, box), (x, holed), (np.where(x > 2.8, np.nan, x), box):
        expected = by_sorting(data, 50, footprint)
        np.testing.assert_array_equal(ndimage.rank_filter(data, 50, footprint=footprint), expected)


def assert_as_scipy(name, *arguments, **options):
    result, expected = (getattr(module, name)(*arguments, **options) for module in (ndimage, scipy_ndimage))
    np.testing.assert_array_equal(result, expected, str(options), strict=True)


def some_problem(rng, types):
    """No window is longer than its axis, where SciPy's reflections go wrong."""
    shape = rng.integers(5, 14, rng.integers(2, 4))
    axes = pick(rng, [None, rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist()])
    sizes = rng.integers(3, 6, len(axes or shape)).tolist()
    origin = rng.integers(-1, 2, len(sizes)).tolist()
    return values(rng, shape, pick(rng, types)), sizes, {"axes": axes, "origin": origin}


@pytest.mark.parametrize("name", EXTREMES + RANKS)
def test_arguments_mean_what_they_do_in_scipy(compiled, name):
    rng = np.random.default_rng(1)
    for _ in range(60):
        x, sizes, options = some_problem(rng, "BhIfd")
        modes = [*PAD_MODES, "grid-wrap", "grid-constant", "grid-mirror"]
        options |= {
            "mode": pick(rng, modes),
            "cval": 7,
            "output": pick(rng, [None, "d", np.float32, np.int64]),
        }
        options |= pick(rng, [{"size": sizes}, {"size": 4}, {"footprint": some_footprint(rng, sizes)}])
        if name in EXTREMES and "size" in options and rng.random() < 0.5:
            options["mode"] = [pick(rng, modes) for _ in sizes]
        which = {"rank_filter": [pick(rng, [0, -1])], "percentile_filter": [rng.uniform(-100, 100)]}
        assert_as_scipy(name, x, *which.get(name, []), **options)


@pytest.mark.parametrize("name", ["maximum_filter1d", "minimum_filter1d"])
def test_one_axis(compiled, name):
    x = values(np.random.default_rng(2), (9, 40, 11), "h")
    for axis, size, origin, mode in (0, 4, -2, "wrap"), (1, 37, 5, "mirror"), (-1, 1, 0, "constant"):
        assert_as_scipy(name, x, size, axis, None, mode, -3, origin)


@pytest.mark.parametrize("name", BINARY)
def test_binary_morphology(compiled, name):
    rng = np.random.default_rng(3)
    for _ in range(80):
        x, sizes, options = some_problem(rng, "?Bhf")
        x = x * (rng.random(x.shape) < pick(rng, [0.1, 0.95]))
        options["structure"] = pick(rng, [None, some_footprint(rng, sizes)])
        options["mask"] = pick(rng, [None, rng.integers(0, 3, x.shape)])
        options |= {
            "iterations": pick(rng, [1, 2, 3]),
            "border_value": pick(rng, [0, 1]),
            "brute_force": True,
        }
        assert_as_scipy(name, x, **options)


def test_booleans_come_out_as_zeros_and_ones(compiled):
    x = np.full((5, 40), 254, np.uint8)
    assert ndimage.binary_dilation(x.view(bool)).view(np.uint8).max() == 1
    assert (ndimage.binary_erosion(x, border_value=1, output=x) == 1).all()


@pytest.mark.parametrize("name", ["maximum_filter", "median_filter", "grey_opening"])
def test_output_may_be_the_input(compiled, name):
    x = values(np.random.default_rng(4), (300, 200), "f")
    expected = getattr(ndimage, name)(x, 3)
    assert getattr(ndimage, name)(x, 3, output=x) is x
    np.testing.assert_array_equal(x, expected)


def test_rare_options_are_scipys():
    x = values(np.random.default_rng(5), (9, 12), "B")
    assert_as_scipy("grey_dilation", x, structure=np.arange(6.0).reshape(2, 3))
    assert_as_scipy("maximum_filter", x, 3, mode="constant", cval=-1.5)
    assert_as_scipy("minimum_filter", x, 3, output=np.int8)
    assert_as_scipy("binary_dilation", x > 250, iterations=0, mask=x > 90)
    assert_as_scipy("median_filter", x[0, 0], ())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": (3, 3, 3)},
        {"size": 3, "origin": 2},
        {"size": 3, "mode": "edge"},
        {"size": 3, "axes": (0, 0)},
        {"size": 3, "output": np.empty(3)},
        {"size": 3, "output": np.float16},
        {"footprint": np.zeros((3, 3))},
        {"footprint": [1, 0, 1]},
        {"footprint": np.eye(3), "mode": ["wrap", "wrap"]},
        {"size": 3, "footprint": np.eye(3)},
        {"size": 3, "input": np.ones((4, 4), complex)},
        {"size": 3, "input": np.ones((4, 4), np.float16)},
    ],
)
@pytest.mark.parametrize("name", ["minimum_filter", "grey_dilation", "median_filter"])
def test_bad_input_raises_what_scipy_raises(name, options):
    options = {"input": np.ones((6, 6)), **options}
    with warnings.catch_warnings(action="error"):
        with pytest.raises((ValueError, TypeError, RuntimeError, IndexError, UserWarning)) as expected:
            getattr(scipy_ndimage, name)(**options)
        with pytest.raises(expected.type):
            getattr(ndimage, name)(**options)


@pytest.mark.parametrize("name", [*EXTREMES, *RANKS, *BINARY, "maximum_filter1d", "minimum_filter1d"])
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (ndimage, scipy_ndimage))
    described = [[(p.name, p.default, p.kind) for p in each if p.name != "axes"] for each in (ours, theirs)]
    assert described[0] == [*described[1], ("workers", None, inspect.Parameter.KEYWORD_ONLY)]


@pytest.mark.parametrize("name", ["medfilt", "medfilt2d"])
@pytest.mark.parametrize("dtype", "Bhfd")
def test_medfilt(compiled, name, dtype):
    x = values(np.random.default_rng(6), (19, 45), dtype)
    for size in None, 5, [3, 7], np.int64(1):
        expected = getattr(scipy_signal, name)(x, size)
        np.testing.assert_array_equal(getattr(signal, name)(x, size), expected, strict=True)
    with pytest.raises(ValueError, match="odd"):
        getattr(signal, name)(x, 4)


@pytest.mark.parametrize("dtype", ["?", "B", "h", "L", "f", ">f8"])
@pytest.mark.parametrize(
    ("shape", "block"),
    [((301,), 5), ((50, 67), 2), ((50, 67), (1, 2)), ((90, 70, 3), (7, 4, 1)), ((9, 30, 31), 3)],
)
def test_medians_of_blocks(isa, dtype, shape, block):
    x = values(np.random.default_rng(7), shape, dtype)
    if x.dtype.kind == "f":
        x.flat[77] = np.nan
    for edge in "pad", "drop", "partial":
        expected = fc.block_reduce(x, block, lambda blocks, axis: np.median(blocks, axis), edge=edge)
        np.testing.assert_array_equal(fc.block_reduce(x, block, np.median, edge=edge), expected, strict=True)


@pytest.mark.parametrize("name", ["maximum_filter", "median_filter"])
def test_an_awkward_cval_keeps_nans_and_large_integers(name):
    function, y = getattr(fc.ndimage, name), np.ones((7, 7), np.float32)
    y[3, 3] = np.nan
    assert np.isnan(function(y, 3, mode="constant", cval=0.1, output=float)).sum() == 9
    large = np.full((5, 5), 2**62 + 1)
    assert (function(large, 3, mode="constant", cval=-np.inf)[1:-1] == 2**62 + 1).all()


@pytest.mark.parametrize("dtype", "BhfdL")
def test_a_wide_rank_on_a_small_array_plans_no_network(isa, monkeypatch, dtype):
    monkeypatch.setattr("fastconv._order.selection.rank_program", None)
    rng = np.random.default_rng(0)
    x, footprint = values(rng, (23, 30), dtype), rng.random((17, 19)) < 0.7
    if x.dtype.kind == "f":
        x[0, 0], x[15, 20:], x[20, 3] = np.nan, -np.inf, np.inf
    for rank in 1, 100, footprint.sum() - 2:
        result = ndimage.rank_filter(x, rank, footprint=footprint)
        np.testing.assert_array_equal(result, by_sorting(x, rank, footprint))


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("name", ["maximum_filter", "minimum_filter"])
def test_every_short_run_along_a_row(isa, dtype, name):
    for size in range(2, 36):
        x = values(np.random.default_rng(size), (20, 110 + 3 * size), dtype)
        for box in (1, size), (5, size):
            np.testing.assert_array_equal(
                getattr(ndimage, name)(x, box), getattr(scipy_ndimage, name)(x, box)
            )


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4"])
@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_medians_of_3x3_on_long_rows(isa, dtype, mode):
    rng = np.random.default_rng(0)
    for shape, size, origin in [
        ((75, 701), 3, 0),
        ((19, 9001), 3, (1, -1)),
        ((2, 18, 700), (1, 3, 3), (0, -1, 1)),
        ((21, 300, 3), (3, 3, 1), 0),
    ]:
        x, options = rng.integers(0, 256, shape).astype(dtype), {"mode": mode, "cval": 99, "origin": origin}
        expected = scipy_ndimage.median_filter(x, size, **options)
        np.testing.assert_array_equal(ndimage.median_filter(x, size, **options), expected)


@pytest.mark.parametrize("dtype", ["d", "f", "q", ">f4"])
@pytest.mark.parametrize("options", [{"size": 3}, {"size": 21}, {"size": 3, "mode": "constant", "cval": 0.5}])
def test_the_ranks_of_a_line_stay_inside_a_narrower_output(dtype, options):
    x, room = (np.arange(40) * 9).astype(dtype), np.zeros(400, np.uint8)
    ndimage.median_filter(x, output=room[:40], **options)
    np.testing.assert_array_equal(
        room[:40], ndimage.median_filter(x.astype(float), **options).astype(int) % 256
    )
    assert not room[40:].any()
