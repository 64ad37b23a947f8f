"""Every algorithm, instruction set and schedule against the plain NumPy layer, on drawn shapes."""

import math

import numpy as np
import plans
import pytest
import reference
import uneven
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastconv as fc
from fastconv._conv.wrappers import Dilated

EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33]  # around the vector lengths
SEEDS = st.integers(0, 2**32 - 1)


def make_case(seed, algorithm):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    spatial = pick(2, 2, 2, 2, 1, 3)
    groups = pick(1, 1, 1, 2, 3, 17)
    channels, filters = (
        (pick(*EDGES), pick(*EDGES, 49, 70)) if groups == 1 else (pick(1, 1, 3), pick(1, 2, 5))
    )
    sizes, kernel, stride, dilation, padding, outputs = [], [], [], [], [], []
    for _ in range(spatial):
        s, d = pick(1, 1, 1, 2, 3), pick(1, 1, 1, 2)
        d = d if s == 1 or algorithm == "direct" else 1
        k = int(
            rng.integers(1, (4 * s // d + 1 if algorithm == "winograd" else 10 if spatial < 3 else 4) + 1)
        )
        pads = pick((0, 0), (0, 0), (1, 1), (int(rng.integers(k + 2)), int(rng.integers(k + 2))))
        span = (k - 1) * d + 1
        size = max(1, span - sum(pads)) + int(rng.integers({1: 300, 2: pick(6, 20, 40), 3: 7}[spatial]))
        for values, value in zip(
            (sizes, kernel, stride, dilation, padding, outputs),
            (size, k, s, d, pads, (size + sum(pads) - span) // s + 1),
            strict=True,
        ):
            values.append(value)
    work = math.prod(outputs) * math.prod(kernel) * channels * filters * groups
    while work > 3e6 and channels > 1:
        channels, work = channels // 2, work / 2
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options["activation"] = pick(None, *reference.ACTIVATIONS, "split_relu")
    options["negative_slope"], options["padding_mode"] = (
        pick(0.2, -0.5),
        pick("zeros", "zeros", *reference.PADDINGS),
    )
    options["threshold"] = 0.25
    options["layout"] = pick("NCHW", "NHWC")
    if pool := pick(None, None, "mean", "max", "sum"):
        sides = [int(rng.integers(1, min(n, pick(3, 40)) + 1)) for n in outputs]
        steps = pick(None, [int(step) for step in rng.integers(1, 5, spatial)])
        options |= {"pool": pool} | pick({"pool_grid": sides}, {"pool_size": sides, "pool_stride": steps})
    if rng.random() < 0.1:
        options["connections"] = (rng.random((filters * groups, channels)) < 0.6) | (np.arange(channels) == 0)
    dtype = pick(np.float32, np.float64)
    x = rng.standard_normal((pick(1, 2, 3, 18 if work < 3e5 else 1), channels * groups, *sizes)).astype(dtype)
    weight = rng.standard_normal((filters * groups, channels, *kernel)).astype(dtype)
    if algorithm == "winograd":  # its widest tiles refuse filters in which a few taps outweigh the rest
        weight = np.sign(weight) * (1 + abs(weight) / 10)
    bias = pick(None, rng.standard_normal(filters * groups).astype(dtype))
    if rng.random() < 0.3:
        residual = rng.uniform(-1, 1, (len(x), filters * groups, *outputs)).astype(pick(dtype, np.float16))
        options["residual"] = (
            np.moveaxis(residual, 1, -1).copy(pick("C", "K")) if options["layout"] == "NHWC" else residual
        )
    if options["layout"] == "NHWC":
        x = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    return x, weight, bias, options, rng


def run_any_schedule(x, weight, bias, options, algorithm, rng, **choices):
    try:
        return plans.run_any_plan(x, weight, bias, rng, algorithm=algorithm, **options, **choices)
    except plans.NoPlan:
        assume(False)


def assert_within_contract(result, x, clean, weight, bias, options):
    expected = reference.layer(x, weight, bias, **options)
    assert result.dtype == x.dtype and result.shape == expected.shape
    allowed = reference.contract(x.dtype, clean, weight, bias) + 4 * np.finfo(x.dtype).eps
    if options.get("pool") == "sum":
        allowed *= reference.layer(
            np.zeros_like(x), weight, np.ones(len(weight)), **options | {"activation": None, "residual": None}
        ).max()
    np.testing.assert_allclose(result, expected.astype(float), rtol=0, atol=allowed)


@pytest.mark.parametrize("algorithm", ["direct", "fft", "winograd"])
@settings(max_examples=60)
@given(seed=SEEDS)
def test_every_schedule_meets_the_contract(isa, algorithm, seed):
    x, weight, bias, options, rng = make_case(seed, algorithm)
    result = run_any_schedule(x, weight, bias, options, algorithm, rng)
    assert_within_contract(result, x, x, weight, bias, options)


@pytest.mark.parametrize("algorithm", ["direct", "fft", "winograd"])
@settings(max_examples=25)
@given(seed=SEEDS)
def test_nan_and_infinity_reach_exactly_the_windows_that_hold_them(isa, algorithm, seed):
    clean, weight, bias, options, rng = make_case(seed, algorithm)
    x = clean.copy()
    x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf], 3)
    result = run_any_schedule(x, weight, bias, options, algorithm, rng)
    assert_within_contract(result, x, clean, weight, bias, options)


@pytest.mark.parametrize("kind", uneven.KINDS)
@pytest.mark.parametrize("algorithm", ["direct", "fft", "winograd"])
@settings(max_examples=12)
@given(seed=SEEDS)
def test_each_output_is_as_good_as_its_own_window(isa, algorithm, kind, seed):
    x, weight, bias, options, rng = make_case(seed, algorithm)
    geometry = {
        name: options[name] for name in ("stride", "padding", "dilation", "groups", "layout", "padding_mode")
    }
    last = geometry["layout"] == "NHWC"
    data = kind(rng, np.moveaxis(x, -1, 1).shape if last else x.shape, weight.ndim - 2).astype(x.dtype)
    x = np.ascontiguousarray(np.moveaxis(data, 1, -1) if last else data)
    weight = abs(weight) if rng.random() < 0.4 else weight
    if rng.random() < 0.3:  # each filter has a scale of its own, some near the end of the type's range
        scales = rng.choice(
            [2e-38, 1e-20, 1, 1 if kind in (uneven.extreme, uneven.no_data) else 1e15], len(weight)
        )
        weight, bias = weight * scales.reshape(-1, *[1] * (weight.ndim - 1)).astype(x.dtype), None
    reference.assert_local(
        run_any_schedule(x, weight, bias, geometry, algorithm, rng), x, weight, bias, **geometry
    )


@settings(max_examples=60)
@given(seed=SEEDS)
def test_defaults_meet_the_contract_and_threads_change_no_bit(seed):
    x, weight, bias, options, _ = make_case(seed, "direct")
    conv = {3: fc.conv1d, 4: fc.conv2d, 5: fc.conv3d}[weight.ndim]
    result = conv(x, weight, bias, workers=1, **options)
    assert_within_contract(result, x, x, weight, bias, options)
    np.testing.assert_array_equal(conv(x, weight, bias, workers=5, **options), result)


@settings(max_examples=40)
@given(seed=SEEDS)
def test_a_dilated_layer_as_subgrids(isa, seed):
    clean, weight, bias, options, rng = make_case(seed, "direct")
    sizes = np.array(clean.shape[1:-1] if options["layout"] == "NHWC" else clean.shape[2:])
    steps = np.minimum(rng.integers(2, 5, len(sizes)), sizes)
    assume(steps.max() > 1 and max(np.array(weight.shape[2:])[steps > 1]) > 1)
    halos = np.array(weight.shape[2:]) // 2 * steps
    options = {
        name: value
        for name, value in options.items()
        if not name.startswith(("pool", "connections", "padding_mode", "residual"))
    }
    options |= {"stride": 1, "dilation": steps.tolist(), "padding": halos.tolist()}
    x = clean.copy()
    x.flat[rng.integers(x.size)] = np.nan
    result = run_any_schedule(x, weight, bias, options, "auto", rng, accept=lambda c: c.build.func is Dilated)
    assert_within_contract(result, x, clean, weight, bias, options)


@pytest.mark.parametrize("algorithm", ["direct", "fft", "winograd"])
@settings(max_examples=25)
@given(seed=SEEDS)
def test_patch_normalisation(algorithm, seed):
    x, weight, bias, options, rng = make_case(seed, algorithm)
    options["normalize"] = 0.1
    x = x + x.dtype.type(rng.choice([0, 1000]) * (not np.any(options["padding"])))
    result = run_any_schedule(x, weight, bias, options, algorithm, rng)
    # The filters see patches of about this size.
    assert_within_contract(result, x, np.array(4.0), weight, bias, options)
