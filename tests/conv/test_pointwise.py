"""Pointwise layers with few filters, which the row kernel sums where their channels lie."""

import numpy as np
import plans
import pytest
import reference
from pooling_reference import VIEWS, stored_as
from systems import fenced

from fastconv._conv.rows.plan import RowPlan


def run(x, weight, bias, **options):
    def accept(candidate):
        return candidate.build.func is RowPlan

    rng = np.random.default_rng(0)
    return plans.run_any_plan(x, weight, bias, rng, accept=accept, algorithm="direct", **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "filters", "groups"),
    [((2, 37, 11, 13), 1, 1), ((1, 6, 4099), 14, 2), ((2, 2, 5, 21, 23), 3, 1), ((1, 2100, 10, 10), 5, 1)],
)
def test_sums_are_right_however_the_input_is_stored(isa, shape, filters, groups, dtype):
    rng = np.random.default_rng(0)
    x, bias = rng.random(shape, dtype), rng.standard_normal(filters, dtype)
    weight = rng.standard_normal((filters, shape[1] // groups, *[1] * (len(shape) - 2)), dtype)
    options = {"groups": groups, "activation": "tanh" if filters == 3 else None}
    result = run(fenced(x, at_end=True), weight, bias, **options)
    assert abs(result - reference.layer(x, weight, bias, **options)).max() <= reference.contract(
        dtype, x, weight, bias
    )
    for view in set(VIEWS):
        np.testing.assert_array_equal(run(stored_as(x.copy(), view), weight, bias, **options), result)


def test_a_long_sum_of_equal_terms_does_not_drift(isa):
    x, weight = np.full((1, 4096, 100), 0.1, "f"), np.full((2, 4096, 1), 0.7, "f")
    reference.assert_local(run(x, weight, None), x, weight)
