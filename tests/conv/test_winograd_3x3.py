"""Winograd's short cuts for 3x3 filters: streaming them, pixels in place, and short tiles at the edges."""

from dataclasses import replace

import numpy as np
import plans
import pytest
import reference
import uneven

import fastconv as fc
from fastconv._core import machine

SHAPES = {  # the input, and the number of filters
    "few tiles": ((1, 144, 7, 7), 40),
    "few tiles, a ragged vector": ((1, 75, 3, 10), 19),
    "one tile": ((1, 32, 4, 3), 33),
    "several batches": ((3, 80, 19, 23), 53),
    "ragged": ((2, 67, 9, 14), 70),
    "volume": ((1, 80, 5, 6, 9), 35),
    "ragged volume": ((2, 21, 7, 4, 5), 20),
}


def streams(candidate):
    return candidate.build.args[1].stream_filters


@pytest.fixture
def small_cache(isa, monkeypatch):
    """Only filters that overflow L2 are streamed."""
    monkeypatch.setattr(machine, "active", replace(machine.active, l2_bytes=1 << 10))


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("seed", range(len(uneven.KINDS)))
def test_each_output_is_as_good_as_its_window(small_cache, name, seed):
    rng, (shape, filters), dtype = np.random.default_rng(seed), SHAPES[name], "ffd"[seed % 3]
    axes, kind = len(shape) - 2, uneven.KINDS[seed]
    x, weight = kind(rng, shape, axes).astype(dtype), rng.uniform(1, 1.1, (filters, shape[1], *[3] * axes))
    weight *= rng.choice([-1, 1], weight.shape)
    weight[0] *= 1e-20 if seed % 4 == 3 else 1
    options = {"padding": 1, "layout": "NHWC" if seed % 2 else "NCHW"}
    x, weight = np.moveaxis(x, 1, -1).copy() if seed % 2 else x, weight.astype(dtype)
    result = plans.run_any_plan(x, weight, None, rng, accept=streams, algorithm="winograd", **options)
    reference.assert_local(result, x, weight, None, **options)


@pytest.mark.parametrize("name", [*SHAPES, "long sums"])
@pytest.mark.parametrize("seed", range(6))
def test_square_tiles_between_views_with_channels_last(isa, name, seed):
    rng, dtype = np.random.default_rng(seed), "ffd"[seed % 3]
    (images, channels, *sizes), filters = SHAPES.get(name, ((1, 4100, 5, 6), 3))
    x = rng.standard_normal((images, *sizes, channels + seed % 2 * 5)).astype(dtype)[..., :channels]
    x = x[:, ::-1, ::-1] if seed == 4 else x
    weight = rng.uniform(1, 1.1, (filters, channels, *[3] * len(sizes))).astype(dtype)
    weight *= rng.choice([-1, 1], weight.shape)
    bias, padding = rng.standard_normal(filters).astype(dtype), [1, 1, 0, 7, 2, 1][seed]
    options = {"padding": padding, "layout": "NHWC", "activation": [None, "relu", "relu6"][seed // 2]}
    options["padding_mode"] = "replicate" if seed == 5 else "zeros"
    if seed % 2:
        options["residual"] = rng.random((images, *[n + 2 * padding - 2 for n in sizes], filters), dtype)

    def is_square(candidate):
        return candidate.build.args[1].tile[-2:] == (6, 6)

    result = plans.run_any_plan(x, weight, bias, rng, accept=is_square, algorithm="winograd", **options)
    allowed = reference.contract(x.dtype, x, weight, bias)
    np.testing.assert_allclose(result, reference.layer(x, weight, bias, **options), rtol=0, atol=allowed)


@pytest.mark.parametrize(
    "sizes", [(5, 6), (6, 7), (7, 5), (1, 2), (5, 6, 7), (6, 7, 5), (7, 5, 10), (2, 1, 8)]
)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", [None, uneven.stars, uneven.not_finite])
def test_tiles_cut_short_by_the_edges(small_cache, sizes, streamed, kind):
    rng, axes = np.random.default_rng(sizes), len(sizes)
    shape, dtype = (3, 80, *sizes), "fd"[sum(sizes) % 2]
    x = (kind(rng, shape, axes) if kind else rng.standard_normal(shape)).astype(dtype)
    weight = (rng.uniform(1, 1.1, (37, 80, *[3] * axes)) * rng.choice([-1, 1], (37, 80, *[3] * axes))).astype(
        dtype
    )

    def is_largest(candidate):
        return candidate.build.args[1].tile == (6,) * axes and streams(candidate) == streamed

    result = plans.run_any_plan(x, weight, None, rng, accept=is_largest, algorithm="winograd", padding=1)
    reference.assert_local(result, x, weight, None, padding=1)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("groups", [1, 2])
def test_strips_of_a_volume_share_rows_and_what_the_guard_saw_in_them(isa, monkeypatch, layout, groups):
    monkeypatch.setattr(machine, "active", replace(machine.active, cycles_worth_a_thread=1))
    rng, options = np.random.default_rng(0), {"padding": 1, "groups": groups, "layout": layout}
    x = rng.random((2, 16 * groups, 9, 30, 10), "f")
    x[0, 3, 4, 7, 5], x[1, -1, 2, 20, 2] = 1e9, np.nan  # in rows that two strips read
    x = np.moveaxis(x, 1, -1).copy() if layout == "NHWC" else x
    weight = rng.choice(np.float32([-1, 1]), (32, 16, 3, 3, 3))
    weight *= rng.uniform(1, 1.1, weight.shape)
    bank = fc.FilterBank(weight, algorithm="winograd", **options)
    assert bank.explain(x.shape).tile[1:] == (6, 6)
    reference.assert_local(result := bank(x, workers=1), x, weight, **options)
    for workers in 2, 5:
        np.testing.assert_array_equal(bank(x, workers=workers), result)


@pytest.mark.parametrize("scale", [1, 1e-30])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_deep_bank_on_a_small_map_keeps_only_its_taps(isa, scale, groups):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 520 * groups, 7, 7), "f")
    weight = rng.standard_normal((528, 520, 3, 3), "f") * np.float32(scale)
    bank = fc.FilterBank(weight, padding=1, groups=groups, algorithm="winograd")
    if machine.active.registers >= 32:
        assert bank.explain(x.shape).filter_bytes < 1.1 * weight.nbytes
    reference.assert_local(result := bank(x, workers=1), x, weight, padding=1, groups=groups)
    np.testing.assert_array_equal(bank(x, workers=3), result)


@pytest.mark.parametrize("name", ["several batches", "volume", "few tiles"])
@pytest.mark.parametrize("kind", [uneven.stars, uneven.black_border, uneven.not_finite])
def test_threads_and_strides_change_no_bit(isa, monkeypatch, name, kind):
    """They decide which tiles are stored straight from the transform."""
    monkeypatch.setattr(machine, "active", replace(machine.active, cycles_worth_a_thread=1))
    rng, (shape, filters) = np.random.default_rng(0), SHAPES[name]
    shape = (3, shape[1], *[2 * side for side in shape[2:]])
    x = np.moveaxis(kind(rng, shape, len(shape) - 2), 1, -1).astype("f", order="C")
    weight = rng.uniform(-1, 1, (filters, shape[1], *[3] * (len(shape) - 2))).astype("f")
    bank = fc.FilterBank(weight, padding=1, layout="NHWC", algorithm="winograd")
    for images in x, rng.random(x.shape, "f"):
        expected = bank(images, workers=1)
        for workers in 2, 3, 7:
            np.testing.assert_array_equal(bank(images, workers=workers), expected)
        np.testing.assert_array_equal(bank(images, out=np.empty_like(expected, order="F")), expected)
