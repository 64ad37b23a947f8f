"""The filters' values decide which transforms may run, so that every one that does meets the contract."""

import numpy as np
import plans
import pytest
import reference
import uneven

import fastconv as fc
from fastconv._conv.weights import Weights, classify
from fastconv._core import machine
from fastconv._core.extension import kernels


def corners(rng, shape):
    taps = np.zeros((shape[0], 1, np.prod(shape[2:])))
    taps[np.arange(shape[0]), 0, rng.choice([0, -1], shape[0])] = 1.3
    return np.broadcast_to(taps.reshape(shape[0], 1, *shape[2:]), shape)


FILTERS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "heavy tails": lambda rng, shape: rng.standard_normal(shape) ** 3,
    "constant": lambda rng, shape: np.full(shape, 1.37),
    "repeated": lambda rng, shape: np.ones(shape) * rng.standard_normal((shape[0], 1, *shape[2:])),
    "one corner": corners,
    "nearly one corner": lambda rng, shape: corners(rng, shape) * rng.uniform(1, 1.01, shape),
}


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize("shape", [(1, 96, 40, 44), (1, 32, 14, 18, 18), (16, 96, 8, 8), (4, 32, 8, 8, 7)])
def test_identical_channels_of_full_amplitude_meet_the_contract(kind, shape):
    rng = np.random.default_rng(0)
    x = np.ones(shape) * rng.choice([-1, 1], shape[2:]) * rng.uniform(0.9, 1, shape[2:])
    x, weight = x.astype("f"), FILTERS[kind](rng, (32, shape[1], *[3] * len(shape[2:]))).astype("f")
    expected = reference.layer(x, weight)
    for result in fc.FilterBank(weight)(x), getattr(fc, f"conv{x.ndim - 2}d")(x, weight):
        assert abs(result - expected).max() <= reference.contract(np.float32, x, weight)


@pytest.mark.parametrize("shape", [(1, 64, 50, 50), (1, 128, 50, 50), (1, 128, 10, 14, 14)])
@pytest.mark.parametrize("lean", [0, 0.1, 0.25])
def test_many_channels_mixed_at_one_corner_meet_the_contract(shape, lean):
    rng, spatial = np.random.default_rng(0), len(shape) - 2
    x = (rng.uniform(0.95, 1, shape) * rng.choice([-1, 1], shape[2:])).astype("f")
    mix = rng.standard_normal((32, shape[1]), "f")
    mix += lean - mix.mean(1, keepdims=True)
    weight = np.pad(mix.reshape(32, -1, *[1] * spatial), [(0, 0)] * 2 + [(0, 2)] * spatial)
    expected = np.tensordot(mix.astype(float), x[(0, ..., *[slice(-2)] * spatial)], 1)
    errors = abs(fc.FilterBank(weight)(x)[0] - expected).reshape(32, -1)
    assert (errors.max(1) <= 4e-6 * abs(mix).sum(1)).all()


@pytest.mark.parametrize("shape", [(64, 32, 3, 3, 3), (128, 128, 3, 3, 3), (256, 256, 3, 3)])
def test_ordinary_filters_keep_the_largest_tiles(shape):
    weights = classify(np.random.default_rng(0).standard_normal(shape, "f"))
    assert weights.allow("winograd", (6,) * len(shape[2:]))


@pytest.mark.parametrize("shape", [(3, 1, 1), (2, 21, 1), (3, 7, 3), (2, 5, 9), (2, 3, 16), (3, 4, 41)])
@pytest.mark.parametrize(("dtype", "scale"), [("f", 1), ("f", 1e-30), ("f", 1e30), ("d", 1e-200)])
def test_traits_follow_their_definitions(isa, shape, dtype, scale):
    taps = np.random.default_rng(0).choice([-1, 2, 3], shape)
    sums = abs(taps).sum((1, 2))
    squares = np.maximum((taps**2).sum((1, 2)), (taps.sum(1) ** 2).sum(1))
    repeated = abs(taps[:, 1:] * (taps[:, 1:] == taps[:, :-1])).sum((1, 2))
    repeated = np.maximum(repeated, (squares - (taps**2).sum((1, 2))) ** 0.5)
    focus = 1 + 3 * np.maximum(abs(taps).sum(1).max(1) / sums - 0.4, 0)
    found = kernels.weight_traits(machine.active.isa, (taps * scale).astype(dtype))
    np.testing.assert_allclose(
        found, [max(focus * squares**0.5 / sums), max(repeated / sums)], rtol=1e-5, atol=1e-3
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_weight_that_is_not_finite_rules_out_every_transform(isa, value):
    weight = np.ones((3, 20, 3, 3), "f")
    weight[-1, -1, -1, -1] = value
    assert classify(weight) == Weights.NOT_FINITE


def test_winograd_can_be_forced_on_repeated_filters():
    x = np.ones((1, 16, 12, 12), "f")
    for side in 3, 5:
        result = fc.conv2d(x, np.ones((4, 16, side, side), "f"), algorithm="winograd")
        np.testing.assert_allclose(result, 16 * side**2, rtol=4e-6)


@pytest.mark.parametrize("kind", uneven.KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_tiles_with_a_depth_keep_each_output_as_good_as_its_window(isa, kind, seed):
    rng = np.random.default_rng(seed)
    x = kind(rng, (1, 11, 9 + seed, 10, 13), 3).astype("fdf"[seed])
    weight = rng.choice([-1, 1], (9 * seed + 5, 11, 3 - seed // 2, 3, 3)) * rng.uniform(1, 1.1, (11, 1, 1, 1))
    options = {
        "padding": seed,
        "layout": "NHWC" if seed else "NCHW",
        "padding_mode": ["zeros", "reflect"][seed % 2],
    }
    x, weight = np.moveaxis(x, 1, -1).copy() if seed else x, weight.astype(x.dtype)
    result = plans.run_any_plan(
        x, weight, None, rng, accept=lambda plan: plan.build.args[1].deep, algorithm="winograd", **options
    )
    reference.assert_local(result, x, weight, None, **options)
