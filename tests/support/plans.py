"""Lists and forces a layer's plans. The planner's favourite would leave most of them untested."""

from dataclasses import replace

import numpy as np
from systems import fenced

from fastconv._conv.choose import candidates, plan_job
from fastconv._conv.job import Job
from fastconv._conv.options import parse_options, result_shape
from fastconv._conv.plan import Filters
from fastconv._conv.weights import classify
from fastconv._core import machine
from fastconv._core.dtypes import layer_type
from fastconv._core.extension import kernels


class NoPlan(Exception):
    pass


def schedule_with(**fields):
    """Accepts the plans of the layer kernels whose schedule has these values."""
    return lambda plan: all(
        getattr(plan.build.args[1], name, None) == value for name, value in fields.items()
    )


def run_any_plan(
    x, weight, bias, rng, connections=None, accept=lambda candidate: True, residual=None, **options
):
    """Run a layer on a plan that is drawn from all that it has, for a drawn size class and thread count."""
    parsed = parse_options(weight.shape, weight.ndim - 2, connected=connections is not None, **options)
    parsed = parsed.for_input(x.shape)._replace(residual=residual is not None)
    filters, dtype = Filters(weight, bias, connections), layer_type(x.dtype, weight.dtype, None)
    out_shape, shape, _ = result_shape(x.shape, parsed)
    least = (1, *(window.least_size(1) for window in parsed.windows))
    images, *sizes = kernels.round_up_shape(shape, least, int(rng.choice([0, 2, 9])))
    on = replace(machine.active, cycles_worth_a_thread=1)
    job = Job(parsed, images, tuple(sizes), dtype, on, reused=bool(rng.integers(2)))

    def pick(job):
        if not (found := list(filter(accept, candidates(job, thorough=True)))):
            raise NoPlan
        return found[rng.integers(len(found))].build()

    plan = plan_job(job, pick)
    plan = plan_job(replace(job, weights=classify(plan.multiplied(filters).weight)), pick)
    out, threads = fenced(np.full(out_shape, 777, dtype), at_end=True), int(rng.integers(1, 4))
    plan.run(x, out, plan.prepare(filters, threads), threads, None, residual)
    return out
