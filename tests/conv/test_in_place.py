"""Direct sums that read whole pixels where they lie, and pass over the padding."""

import numpy as np
import plans
import pytest
import reference
from pooling_reference import VIEWS, stored_as
from systems import fenced

# Channels, filters and groups for each kind of lanes. The deep ones take several bundles of chunks.
LAYERS = [
    ("filters", 5, 37, 1),
    ("filters", 40, 140, 2),
    ("filters", 530, 9, 1),
    ("mixed", 37, 7, 1),
    ("mixed", 12, 38, 2),
    ("mixed", 2100, 3, 1),
    ("channels", 37, 1, 1),
    ("tail", 37, 81, 1),
    ("tail", 1100, 34, 2),
    ("patches", 6, 74, 2),
    ("patches", 1, 9, 1),
    ("channels", 4200, 2, 2),
    ("outputs", 83, 83, 83),
    ("outputs", 6, 6, 6),
    ("outputs", 11, 33, 11),
    ("outputs", 26, 39, 13),
]
KINDS = {
    "tail": {"lanes": "filters", "mixed_tail": True},
    "patches": {"lanes": "filters", "in_place": False},  # short sums, which use the same product
}
GEOMETRIES = [
    {"padding": 0},
    {"padding": 1, "stride": 2, "activation": "relu"},
    {"padding": 7, "dilation": 7},
    {"padding": ((9, 0), (0, 14)), "dilation": 3, "stride": (1, 3), "activation": "tanh"},
]


def run(x, weight, bias, lanes, joined_taps=False, **options):
    kind = {"lanes": lanes, "in_place": lanes != "outputs", "mixed_tail": False} | KINDS.get(lanes, {})
    accept = plans.schedule_with(joined_taps=joined_taps, **kind)
    rng = np.random.default_rng(0)
    return plans.run_any_plan(
        x, weight, bias, rng, accept=accept, algorithm="direct", layout="NHWC", **options
    )


def arrays(channels, filters, groups, dtype=np.float32):
    rng = np.random.default_rng(channels)
    shapes = (2, 9, 11, channels), (filters, channels // groups, 3, 3), filters
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("options", GEOMETRIES)
@pytest.mark.parametrize(("lanes", "channels", "filters", "groups"), LAYERS)
def test_sums_are_right_and_read_nothing_past_the_array(isa, lanes, channels, filters, groups, options):
    x, weight, bias = arrays(channels, filters, groups, np.float64 if "dilation" in options else np.float32)
    if isa == "baseline" and lanes == "outputs" and channels > groups:
        x, weight, bias = arrays(channels, filters, groups)  # two lanes are too few for two channels
    options = options | {"groups": groups}
    shape = reference.layer(x, weight, layout="NHWC", **options).shape
    residual = np.random.default_rng(1).uniform(-1, 1, shape).astype(x.dtype)
    expected = reference.layer(x, weight, bias, layout="NHWC", residual=residual, **options)
    for at_end in False, True:
        result = run(fenced(x, at_end), weight, bias, lanes, residual=fenced(residual, at_end), **options)
        assert abs(result - expected).max() <= reference.contract(x.dtype, x, weight, bias)


@pytest.mark.parametrize(("lanes", "channels", "filters", "groups"), LAYERS[::2] + LAYERS[7:10:2])
def test_the_way_an_input_is_stored_changes_no_bit(isa, lanes, channels, filters, groups):
    x, weight, bias = arrays(channels, filters, groups)
    x, options = (9 * x).round(), {"padding": 4, "dilation": 4, "groups": groups}
    expected = run(x, weight, bias, lanes, **options)
    for other in x.astype(np.int8), *(stored_as(x.copy(), view) for view in VIEWS):
        np.testing.assert_array_equal(run(other, weight, bias, lanes, **options), expected)


@pytest.mark.parametrize(("lanes", "channels", "filters", "groups"), LAYERS[::2])
def test_an_infinite_weight_over_padding_still_gives_nan(isa, lanes, channels, filters, groups):
    x, weight, bias = arrays(channels, filters, groups)
    weight[0, 0, 0, 0] = np.inf
    spoiled = np.isnan(run(x, weight, bias, lanes, padding=20, dilation=20, groups=groups))
    assert spoiled[..., 0].all() and not spoiled[..., 1:].any()


@pytest.mark.parametrize(
    "options",
    [*GEOMETRIES[:2], {"padding": ((9, 0), (2, 14)), "dilation": (3, 1)}, {"padding": (1, 0), "stride": 4}],
)
@pytest.mark.parametrize(
    ("lanes", "channels", "filters"), [("mixed", 3, 7), ("mixed", 2, 19), ("filters", 5, 70), ("tail", 5, 33)]
)
def test_joined_taps_read_their_own_window_only(isa, lanes, channels, filters, options):
    clean, weight, bias = arrays(channels, filters, 1)
    x = clean.copy()
    x[1, 4, 5, 0] = np.nan
    expected = reference.layer(x, weight, bias, layout="NHWC", **options).astype(float)
    for view in VIEWS:
        result = run(stored_as(x.copy(), view), weight, bias, lanes, True, **options)
        np.testing.assert_allclose(
            result, expected, rtol=0, atol=reference.contract(x.dtype, clean, weight, bias)
        )


@pytest.mark.parametrize(
    "options", [{"dilation": (90, 2), "padding": (70, 1)}, {"stride": (9, 1), "padding": 1}]
)
@pytest.mark.parametrize(("lanes", "channels", "filters", "groups"), LAYERS[::3])
def test_a_copy_of_only_the_rows_that_are_read(isa, lanes, channels, filters, groups, options):
    _, weight, bias = arrays(channels, filters, groups)
    x = np.random.default_rng(0).integers(0, 255, (1, 170, 7, channels), np.uint8)
    result = run(x, weight, bias, lanes, groups=groups, **options)
    np.testing.assert_array_equal(result, run(x.astype("f"), weight, bias, lanes, groups=groups, **options))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("options", [{"stride": (3, 2)}, {"dilation": 2, "pool": "max", "pool_size": 2}])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(1, 9, 1), (6, 74, 2), (40, 20, 1)])
def test_an_input_that_is_its_own_patches(isa, channels, filters, groups, options, layout):
    x, weight, bias = arrays(channels, filters, groups)
    x = x if layout == "NHWC" else np.moveaxis(x, -1, 1).copy()
    options = options | {"groups": groups, "layout": layout}

    def unpacked(x):
        accept, rng = plans.schedule_with(lanes="filters", in_place=False), np.random.default_rng(0)
        return plans.run_any_plan(x, weight, bias, rng, accept=accept, algorithm="direct", **options)

    result = unpacked(x)
    error = abs(result - reference.layer(x, weight, bias, **options)).max()
    assert error <= reference.contract(x.dtype, x, weight, bias)
    for same in fenced(x, False), fenced(x, True), *(stored_as(x, view) for view in VIEWS):
        np.testing.assert_array_equal(unpacked(same), result)


def test_a_nan_stays_in_its_own_group(isa):
    x, weight, bias = arrays(42, 6, 2)
    x[..., 21] = np.nan
    spoiled = np.isnan(run(x, weight, bias, "mixed", groups=2))
    assert spoiled[..., 3:].all() and not spoiled[..., :3].any()


@pytest.mark.parametrize(("lanes", "channels", "filters", "groups"), LAYERS[6:11])
def test_the_way_a_residual_is_stored_changes_no_bit(isa, lanes, channels, filters, groups):
    x, weight, bias = arrays(channels, filters, groups)
    residual = np.random.default_rng(1).integers(-9, 9, (2, 9, 11, filters), np.int8)
    options = {"padding": 1, "groups": groups, "activation": "relu"}
    np.testing.assert_array_equal(
        run(x, weight, bias, lanes, residual=residual, **options),
        run(x, weight, bias, lanes, residual=residual.astype("f"), **options),
    )
