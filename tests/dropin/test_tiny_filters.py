"""Tiny arrays with plain arguments have a kernel of their own."""

import numpy as np
import pytest

from fastconv import ndimage
from fastconv.ndimage import _tiny

scipy_ndimage = pytest.importorskip("scipy.ndimage")

WEIGHTED = ["correlate1d", "convolve1d"]
SIZED = [f"{kind}_filter{form}" for kind in ("uniform", "maximum", "minimum") for form in ("", "1d")]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_call(rng, name):
    shape = rng.integers(1, pick(rng, [60], [11, 11], [5, 5, 5]))
    x = rng.integers(0, 128, shape).astype(pick(rng, *"ddfBhiq"))
    x = pick(rng, x, x.T, x[::-1])
    size = pick(rng, 2, 3, 4, 5, 9, 40)
    options = {"mode": pick(rng, "reflect", "mirror", "nearest", "wrap", "constant")}
    options["cval"] = 0 if name[:3] in ("max", "min") else pick(rng, 0.0, 3, 2.5)
    if name.endswith("1d"):
        options["axis"] = int(rng.integers(-x.ndim, x.ndim))
    else:
        options["mode"] = pick(rng, options["mode"], ["wrap", "constant", "mirror"][: x.ndim])
    if name == "gaussian_filter1d":
        return x, pick(rng, 0.4, 1, 3.3), options | {"order": pick(rng, 0, 0, 1, 2), "output": float}
    options["origin"] = int(rng.integers(-(size // 2), (size + 1) // 2))
    weights = rng.standard_normal(size)
    weights = pick(rng, weights, weights + weights[::-1], weights - weights[::-1])
    return x, weights if name in WEIGHTED else size, options | ({"output": "d"} if name in WEIGHTED else {})


@pytest.mark.parametrize("name", [*WEIGHTED, *SIZED, "gaussian_filter1d"])
def test_results_are_those_of_the_planned_kernels(isa, monkeypatch, name):
    rng, function, kernel = np.random.default_rng(0), getattr(ndimage, name), _tiny.filter_tiny
    for _ in range(100):
        x, window, options = draw_call(rng, name)
        monkeypatch.setattr(_tiny, "filter_tiny", lambda *arguments: None)
        expected, results = function(x, window, **options), []
        monkeypatch.setattr(_tiny, "filter_tiny", lambda *a, kept=results: kept.append(kernel(*a)) or kept[0])
        x = x.astype(expected.dtype) if rng.random() < 0.5 else x
        in_place = [x, x[::-1]] if x.dtype == expected.dtype else []
        options["output"] = pick(rng, expected.dtype, np.empty_like(expected), *in_place)
        assert function(x, window, **options) is results[0]
        tolerance = 1e-12 if name == "uniform_filter" and x.dtype == float else 0
        np.testing.assert_allclose(results[0], expected, rtol=0, atol=tolerance, strict=True)


def test_values_that_doubles_would_lose_go_to_the_planned_kernels():
    large = np.array([2**53 + 1, 2**53, 0])
    assert ndimage.maximum_filter1d(large, 2).tolist() == [2**53 + 1, 2**53 + 1, 2**53]
    np.testing.assert_array_equal(
        ndimage.minimum_filter1d(np.array([1, 2, np.nan, 2, 1]), 3), [1, np.nan, np.nan, np.nan, 1]
    )
    assert ndimage.uniform_filter1d(np.array([1e17, 1, 1, 1, 1, 1]), 3)[2:].tolist() == [1] * 4


@pytest.mark.parametrize(
    "options",
    [
        {"axis": 1},
        {"axis": ...},
        {"origin": 2},
        {"output": np.empty(4)},
        {"output": np.broadcast_to(0.0, 5)},
        {"mode": "edge"},
    ],
)
def test_bad_calls_raise_what_scipy_raises(options):
    with pytest.raises(Exception) as theirs:
        scipy_ndimage.uniform_filter1d(np.ones(5), 3, **options)
    with pytest.raises(theirs.type):
        ndimage.uniform_filter1d(np.ones(5), 3, **options)
