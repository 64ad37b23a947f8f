"""The direct sums whose lanes run along a row of a channels-last result."""

import numpy as np
import plans
import pytest
import reference
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pooling_reference import VIEWS, stored_as
from systems import fenced

import fastconv as fc


def run(x, weight, bias, seed=0, having=(), **options):
    accept = plans.schedule_with(lanes="outputs", **dict(having))
    return plans.run_any_plan(
        x, weight, bias, np.random.default_rng(seed), accept=accept, algorithm="direct", **options
    )


def draw(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    groups = pick(1, 2, 3, 5, 8, 15, 16, 17, 32, 37, 144)
    channels, filters = pick((1, 1), (1, 1), (1, 2), (1, 7), (2, 1), (3, 5), (5, 2), (1, 19))
    axes = pick(1, 2, 2, 3)
    kernel = rng.integers(1, pick(4, 4, 14 if axes < 3 else 6), axes)
    stride, dilation = ([pick(1, 1, 1, 2, 2, 3, 4, 6) for _ in kernel] for _ in range(2))
    padding = [
        pick((0, 0), (k // 2 * d,) * 2, tuple(rng.integers(0, 9, 2)))
        for k, d in zip(kernel, dilation, strict=True)
    ]
    most = pick((3, 12, 6), (2, 3, 70), (1, 40, 25) if groups < 30 and axes == 2 else (1, 1, 300))[-axes:]
    sides = (kernel - 1) * dilation + 1 - np.sum(padding, 1) + rng.integers(0, most) * stride
    dtype = pick(np.float32, np.float32, np.float64)
    shape = (pick(1, 2), *np.maximum(sides, 1), groups * channels)
    assume(np.prod(shape) < 1e6)
    x, weight = rng.standard_normal(shape), rng.standard_normal((groups * filters, channels, *kernel))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "layout": "NHWC"}
    options["activation"] = pick(None, "relu", "relu6", "silu", "tanh")
    return (
        x.astype(dtype),
        weight.astype(dtype),
        pick(None, weight.reshape(len(weight), -1)[:, 0].astype(dtype)),
        options,
        pick,
    )


@settings(max_examples=120)
@given(seed=st.integers(0, 2**32 - 1))
def test_drawn_layers_are_right_however_they_are_stored(isa, seed):
    x, weight, bias, options, pick = draw(seed)
    expected = reference.layer(x, weight, bias, **options)
    if view := pick(None, *VIEWS):
        residual = np.random.default_rng(0).uniform(-1, 1, expected.shape).astype(pick(x.dtype, np.float16))
        options["residual"] = stored_as(residual, view)
        expected = reference.layer(x, weight, bias, **options)
    try:
        result = run(fenced(x, pick(False, True)), weight, bias, seed, **options)
    except plans.NoPlan:
        assume(False)
    assert (
        abs(result - expected).max()
        <= reference.contract(x.dtype, x, weight, bias) + 4 * np.finfo(x.dtype).eps
    )
    np.testing.assert_array_equal(
        run(stored_as(x.copy(), pick(*VIEWS)), weight, bias, seed, **options), result
    )


TILES = [{"sweep_tile": "sharing_rows", "upright": False}, {"upright": True}, {"sweep_tile": "pixel"}]


@pytest.mark.parametrize("having", TILES)
@pytest.mark.parametrize(("channels", "stride"), [(32, 1), (48, 1), (128, 2), (144, 2), (141, 2)])
def test_where_the_input_starts_changes_no_bit(isa, channels, stride, having):
    rng = np.random.default_rng(0)
    x, weight = rng.random((2, 11, 13, channels), "f"), rng.standard_normal((channels, 1, 3, 3), "f")
    options = {"stride": stride, "padding": 1, "groups": channels, "layout": "NHWC"}
    expected, memory = run(x, weight, None, 0, having, **options), np.full(x.size + 16, np.nan, "f")
    reference.assert_local(expected, x, weight, **options)
    for start in range(16):
        shifted = memory[start : start + x.size].reshape(x.shape)
        memory[:], shifted[...] = np.nan, x
        np.testing.assert_array_equal(run(shifted, weight, None, 0, having, **options), expected)


@pytest.mark.parametrize("having", TILES)
def test_an_infinite_weight_over_padding_gives_nan(isa, having):
    x, weight = np.ones((1, 9, 9, 40), "f"), np.ones((40, 1, 3, 3), "f")
    weight[37, 0, 0, 0] = np.inf
    spoiled = np.isnan(run(x, weight, None, 0, having, padding=1, groups=40, layout="NHWC"))
    expected = np.zeros_like(spoiled)
    expected[0, 0, :, 37] = expected[0, :, 0, 37] = True
    np.testing.assert_array_equal(spoiled, expected)


def test_a_long_sum_of_equal_terms_does_not_drift(isa):
    x, weight = np.full((1, 50, 50, 5), 0.1, "f"), np.full((5, 1, 45, 45), 0.7, "f")
    options = {"groups": 5, "layout": "NHWC"}
    reference.assert_local(run(x, weight, None, **options), x, weight, **options)


@pytest.mark.parametrize("channels", [3, 20])
def test_a_result_can_go_between_other_channels(isa, channels):
    rng = np.random.default_rng(0)
    x, weight = rng.random((2, 19, 23, channels), "f"), rng.random((channels, 1, 3, 3), "f")
    options = {"padding": 1, "groups": channels, "layout": "NHWC"}
    for own in np.s_[..., 2 : 2 + channels], np.s_[..., : 2 * channels : 2]:
        wide = np.full((2, 19, 23, 2 * channels), -1, "f")
        fc.conv2d(x, weight, out=wide[own], **options)
        reference.assert_local(wide[own], x, weight, **options)
        wide[own] = -1
        assert (wide == -1).all()
