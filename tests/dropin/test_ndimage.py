"""fastconv.ndimage against SciPy, whose rounding it follows."""

import inspect
import platform

import numpy as np
import pytest
from dropin_strategies import arrays, shapes
from hypothesis import given, settings
from hypothesis import strategies as st

from fastconv import ndimage

scipy_ndimage = pytest.importorskip("scipy.ndimage")

MODES = st.sampled_from(["reflect", "mirror", "nearest", "wrap", "constant", "grid-mirror"])
LONGEST = {1: (900, 40), 2: (70, 9), 3: (18, 5), 4: (7, 3), 5: (4, 3)}
# Elsewhere, compilers fuse SciPy's multiplications with its additions.
SAME_BITS = platform.machine() in ("x86_64", "AMD64")


def assert_same(name, x, weights, **options):
    result = getattr(ndimage, name)(x, weights, **options)
    # SciPy takes some values of a broadcast array for padding.
    expected = getattr(scipy_ndimage, name)(np.array(x), weights, **options)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if SAME_BITS:
        np.testing.assert_array_equal(result, expected)
    else:
        slack = 1 if result.dtype.kind in "iu" else 1e-5 * np.nanmax(np.abs(expected), initial=1)
        np.testing.assert_allclose(result, expected, atol=slack)


def draw_operands(data, shape, kernel):
    """Integer images get weights that keep the sums in range: C leaves other conversions undefined."""
    x = data.draw(arrays(shape, "bBhHiIfdFD"))
    weights = data.draw(arrays(kernel, "fdD"))
    if data.draw(st.booleans()):
        weights = np.where(weights.real > -0.3, weights, 0)
    if x.dtype.kind in "iu":
        weights = np.abs(weights) / (np.abs(weights).sum() + 0.01)
    return x, weights


def origins(length):
    return st.integers(-(length // 2), (length - 1) // 2)


@settings(max_examples=200)
@given(st.data(), st.sampled_from(["correlate", "convolve"]), MODES, st.sampled_from([0.0, 2.5]))
def test_windows(isa, data, name, mode, cval):
    pytest.importorskip("scipy", minversion="1.17", reason="older ones answer some of these differently")
    rank = data.draw(st.sampled_from([1, 2, 2, 2, 3, 4, 5]))
    axes = sorted(data.draw(st.sets(st.integers(0, rank - 1), min_size=1) | st.just(range(rank))))
    shape, kernel = data.draw(shapes(rank, LONGEST[rank][0])), data.draw(shapes(len(axes), LONGEST[rank][1]))
    # SciPy reads outside the array when it reflects more than a few times over.
    kernel = tuple(min(k, 3 * shape[axis]) for k, axis in zip(kernel, axes, strict=True))
    origin = [data.draw(origins(k)) for k in kernel]
    assert_same(name, *draw_operands(data, shape, kernel), mode=mode, cval=cval, origin=origin, axes=axes)


@settings(max_examples=150)
@given(st.data(), st.sampled_from(["correlate1d", "convolve1d"]), MODES, st.sampled_from([0, 1, -1]))
def test_lines(isa, data, name, mode, symmetry):
    rank, taps = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 21))
    x, weights = draw_operands(data, data.draw(shapes(rank, LONGEST[rank][0])), (taps,))
    if x.dtype.kind != "u":
        weights = (weights + symmetry * weights[::-1]) / 2
    axis, origin = data.draw(st.integers(-rank, rank - 1)), data.draw(origins(taps))
    assert_same(name, x, weights, axis=axis, mode=mode, cval=1.5, origin=origin)


@pytest.mark.parametrize("taps", [3, 5, 7])
def test_a_blur_of_flat_regions_truncates_as_scipys(taps):
    image = np.arange(256, dtype=np.uint8).reshape(16, 16).repeat(8, 0).repeat(8, 1)
    assert_same("convolve", image, np.full((taps, taps), 1 / taps**2))
    assert_same("correlate1d", image, np.hanning(taps + 2)[1:-1] / np.hanning(taps + 2).sum(), axis=0)


@pytest.mark.parametrize("output", [*"bBhHiIlLfdD", np.float32, np.dtype(">f8"), bool])
def test_output_types(output):
    x = np.random.default_rng(0).integers(0, 50, (9, 40), np.uint8)
    if output == "D":
        np.testing.assert_array_equal(ndimage.correlate(x, [[2.0]], output), 2.0 * x)
    else:
        assert_same("correlate", x, [[1.5, -2.25], [0, 1]], output=output)


def test_the_output_may_be_the_input_or_a_view():
    x, weights = np.random.default_rng(0).random((90, 300)), np.arange(15.0).reshape(3, 5)
    expected, spaced = ndimage.convolve(x, weights), np.zeros((600, 90))
    ndimage.convolve(x, weights, spaced[::2].T)
    np.testing.assert_array_equal(spaced[::2].T, expected)
    assert not spaced[1::2].any()
    assert ndimage.convolve(x, weights, x) is x
    np.testing.assert_array_equal(x, expected)


def test_a_zero_weight_does_not_spread_nan():
    x = np.ones((30, 30))
    x[10, 10] = np.nan
    assert np.isnan(ndimage.convolve(x, [[0, 1, 0], [1, 1, 1], [0, 1, 0]])).sum() == 5
    assert not ndimage.convolve(x, np.zeros((3, 3))).any()


def test_grid_modes_are_the_plain_ones():
    for mode in ("wrap", "constant"):
        results = [ndimage.correlate([1, 2, 3], [1, 10, 100], mode=m, cval=7) for m in (mode, f"grid-{mode}")]
        np.testing.assert_array_equal(*results)


def test_degenerate_shapes_and_unsorted_axes():
    assert_same("correlate", np.float32(3), 2)
    assert_same("convolve", np.ones((0, 4), np.uint8), np.ones((3, 3)))
    x = np.random.default_rng(0).random((5, 6, 7))
    assert_same("correlate", x, x[0, :3, :4], axes=(2, 0), origin=(1, 0))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("correlate", {"mode": "edge"}),
        ("correlate", {"mode": ["wrap", "wrap"]}),
        ("correlate", {"origin": 2}),
        ("convolve", {"origin": (0, -2)}),
        ("convolve", {"origin": (0, 0, 0)}),
        ("convolve", {"origin": 0.5}),
        ("convolve", {"axes": (0, 0)}),
        ("convolve", {"axes": (2,)}),
        ("convolve", {"axes": 0}),
        ("convolve", {"cval": 1j}),
        ("convolve", {"output": np.ones((2, 2))}),
        ("convolve", {"output": np.float16}),
        ("convolve", {"output": np.broadcast_to(0.0, (4, 4))}),
        ("convolve", {"weights": np.ones((0, 3))}),
        ("convolve", {"weights": np.ones(3)}),
        ("convolve", {"input": np.ones((4, 4), np.float16)}),
        ("convolve", {"input": np.ones((4, 4), complex), "output": "d"}),
        ("convolve1d", {}),
        ("convolve1d", {"weights": []}),
        ("convolve1d", {"weights": [1], "axis": 2}),
        ("correlate1d", {"weights": [1, 2], "origin": 1}),
    ],
)
def test_bad_arguments_raise_what_scipy_raises(name, options):
    options = {"input": np.ones((4, 4)), "weights": np.ones((3, 3)), **options}
    with pytest.raises((ValueError, TypeError, RuntimeError)) as theirs:
        getattr(scipy_ndimage, name)(**options)
    with pytest.raises(theirs.type):
        getattr(ndimage, name)(**options)


@pytest.mark.parametrize("name", ndimage._COMPILED)
def test_signatures_are_scipys_plus_workers(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters for module in (ndimage, scipy_ndimage)
    )
    described = [[(p.name, p.kind, p.default) for p in listed.values()] for listed in (ours, theirs)]
    assert [p for p in described[0] if p[0] not in ("workers", "exact")] == described[1]
    assert ours["workers"].kind is inspect.Parameter.KEYWORD_ONLY


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
@pytest.mark.parametrize("shape", [(20, 50, 3), (9, 4, 2), (1, 30000, 4)])
def test_interleaved_colours_stay_apart_at_the_borders(mode, shape):
    rng = np.random.default_rng(0)
    image, weights = rng.integers(0, 256, shape, np.uint8), rng.random((3, 6)) / 18
    for view in (image, image[..., ::-1]):
        assert_same("convolve", view, weights, mode=mode, cval=9, axes=(0, 1))
        assert_same("correlate1d", view, np.hanning(9) / 4, mode=mode, axis=1)
