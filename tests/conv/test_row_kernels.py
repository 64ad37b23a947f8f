"""The kernels with lanes along the row, against a sum written out in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import PAD_MODES, pad

from fastconv._conv.rows import Problem, plan_direct, plan_spectral
from fastconv._core import machine
from fastconv._core.window import Window

ACTIVATIONS = {None: lambda z: z, "relu": lambda z: np.maximum(z, 0), "abs": np.abs, "tanh": np.tanh}
TOLERANCE = {4: 4e-6, 8: 1e-14}


def problem(arithmetic, size, kernel, outputs, before, stride=(1, 1, 1), dilation=(1, 1, 1), **options):
    return Problem(
        machine.active,
        arithmetic,
        tuple(map(Window, kernel, stride, dilation, before)),
        size,
        outputs,
        **options,
    )


def kernel_shape(p):
    return tuple(window.kernel for window in p.windows)


def reference(p, x, weight, bias):
    axes = [window[:4] for window in p.windows]
    pads = [
        (b, max(0, (n - 1) * s + (k - 1) * d + 1)) for (k, s, d, b), n in zip(axes, p.outputs, strict=True)
    ]
    x = pad(x.astype(np.longdouble), [(0, 0), (0, 0), *pads], PAD_MODES[p.boundary])
    x = x.reshape(p.images, p.groups, -1, *x.shape[2:])
    weight = weight.reshape(p.groups, -1, *weight.shape[1:])
    out = 0
    for tap in np.ndindex(kernel_shape(p)):
        window = [
            slice(j * d, j * d + (n - 1) * s + 1, s)
            for j, (_, s, d, _), n in zip(tap, axes, p.outputs, strict=True)
        ]
        out = out + np.einsum("ngc...,gfc->ngf...", x[..., *window], weight[..., *tap])
    out = out.reshape(p.images, p.filters, *p.outputs) + bias.reshape(-1, *[1] * len(axes))
    return ACTIVATIONS[p.activation](out)


@st.composite
def problems(draw, steps):
    spatial = draw(st.integers(1, 3))
    longest, widest = ((1500, 150), (70, 12), (14, 4))[spatial - 1]

    def sizes(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(spatial))

    groups = draw(st.integers(1, 3))
    return problem(
        np.dtype(draw(st.sampled_from("fd"))),
        size=sizes(1, longest),
        kernel=sizes(1, widest),
        outputs=sizes(1, longest),
        before=sizes(0, widest),
        stride=sizes(1, steps),
        dilation=sizes(1, steps),
        images=draw(st.integers(1, 3)),
        channels=groups * draw(st.integers(1, 3)),
        filters=groups * draw(st.sampled_from([1, 1, 2, 3, 6])),
        groups=groups,
        boundary=draw(st.sampled_from(list(PAD_MODES))),
        activation=draw(st.sampled_from(list(ACTIVATIONS))),
        channels_last=draw(st.booleans()),
    )


def operands(p):
    rng = np.random.default_rng(0)
    shapes = (
        (p.images, p.channels, *p.sizes),
        (p.filters, p.channels // p.groups, *kernel_shape(p)),
        p.filters,
    )
    return [rng.standard_normal(shape).astype(p.arithmetic) for shape in shapes]


def run(plan, p, x, weight, bias, threads=1):
    if not p.channels_last:
        out = np.full((p.images, p.filters, *p.outputs), np.nan, p.arithmetic)
        plan.build().correlate(x, weight, out, threads, bias=bias)
        return out
    out = np.full((p.images, *p.outputs, p.filters), np.nan, p.arithmetic)
    plan.build().correlate(np.moveaxis(x, 1, -1).copy(), weight, out, threads, bias=bias)
    return np.moveaxis(out, -1, 1)


def check(planner, p):
    x, weight, bias = operands(p)
    plan = planner(p)
    out = run(plan, p, x, weight, bias)
    scale = np.abs(weight).reshape(p.filters, -1).sum(1).max() * np.abs(x).max() + np.abs(bias).max()
    assert np.abs(out - reference(p, x, weight, bias)).max() <= TOLERANCE[p.arithmetic.itemsize] * scale
    np.testing.assert_array_equal(run(plan, p, x, weight, bias, threads=3), out)


@settings(max_examples=80)
@given(problems(steps=4))
def test_direct_sums(isa, p):
    check(plan_direct, p)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("taps", [64, 65, 127, 300])
@pytest.mark.parametrize(("rows", "outputs", "filters"), [(1, 512, 1), (3, 1001, 1), (2, 20_011, 2)])
def test_neighbouring_vectors_of_a_row_share_their_loads(isa, dtype, taps, rows, outputs, filters):
    sizes = (rows, outputs)
    check(
        plan_direct,
        problem(np.dtype(dtype), sizes, (1, taps), sizes, (0, taps // 2), channels=filters, filters=filters),
    )


@settings(max_examples=80)
@given(problems(steps=1))
def test_transforms(isa, p):
    check(plan_spectral, p)


@settings(max_examples=80)
@given(problems(steps=1), st.sampled_from([np.nan, np.inf, -np.inf, 1e18, -1e33]), st.booleans(), st.data())
def test_a_transform_keeps_wild_values_local(isa, p, value, positive, data):
    p = p._replace(activation=None)
    x, weight, bias = operands(p)
    weight = np.abs(weight) if positive else weight
    ordinary = np.abs(x).max()
    wild = np.zeros(x.shape, bool)
    for _ in range(2):
        wild[
            tuple(
                slice(s := data.draw(st.integers(0, n - 1)), s + data.draw(st.integers(1, n)))
                for n in x.shape
            )
        ] = 1
    x[wild] = value
    with np.errstate(invalid="ignore"):
        expected = reference(p, x, weight, bias)
    out = run(plan_spectral(p), p, x, weight, bias)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(out[~finite], expected[~finite])
    peak = np.where(reference(p, wild, np.ones_like(weight), 0 * bias) > 0, abs(value), ordinary)
    bound = TOLERANCE[x.itemsize] * (np.abs(weight).sum() * peak + np.abs(bias).max())
    assert (np.abs(out[finite] - expected[finite]) <= bound[finite]).all()


@pytest.mark.parametrize(("size", "kernel"), [((700, 640), (500, 450)), ((400_000,), (300_000,))])
def test_threads_share_a_large_tile(size, kernel):
    p = problem(np.dtype("d"), size, kernel, size, tuple(k // 2 for k in kernel))
    x, weight, _ = operands(p)
    plan = plan_spectral(p)
    out = run(plan, p, x, weight, None)
    np.testing.assert_array_equal(run(plan, p, x, weight, None, threads=2), out)
    padded = np.pad(x[0, 0], [(k // 2, k) for k in kernel])
    for at in np.random.default_rng(0).integers(0, size, (10, len(size))):
        window = padded[tuple(slice(i, i + k) for i, k in zip(at, kernel, strict=True))]
        assert out[0, 0, *at] == pytest.approx((window * weight[0, 0]).sum(), abs=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_direct_sums_do_not_drift(dtype):
    taps = 300_000
    p = problem(np.dtype(dtype), (taps + 2,), (taps,), (3,), (0,))
    x, weight, out = np.full(taps + 2, 0.1, dtype), np.ones(taps, dtype), np.empty(3, dtype)
    plan_direct(p).build().correlate(x, weight, out, 1)
    np.testing.assert_allclose(out, float(x[0]) * taps, rtol=TOLERANCE[x.itemsize])


def test_a_wide_dilation_takes_no_more_scratch():
    p = problem(np.dtype("f"), (40, 40), (3, 3), (40, 40), (10**6, 10**6), dilation=(10**6, 10**6))
    x, weight, _ = operands(p)
    plan = plan_direct(p)
    assert plan.scratch_bytes < 2**20
    np.testing.assert_array_equal(run(plan, p, x, weight, None), x * weight[0, 0, 1, 1])
