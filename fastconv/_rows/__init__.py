"""Plans for the kernels whose SIMD lanes run along the image row, which suit one filter or a few.

A plan is built once from a `Problem`, and then called as `plan(x, weight, bias, out, threads, fill=None)`
from any thread. It has `cycles`, an estimate of its cost on one core, and `scratch_bytes` for each thread.
The arrays must have the problem's shapes, which nothing checks, and `out` must be in native byte order.
Their leading axes of length one may be left out.
"""

from fastconv._rows.direct import Summation, plan_direct
from fastconv._rows.problem import Plan, Problem
from fastconv._rows.spectral import least_spectral_cycles, plan_spectral

__all__ = ["Plan", "Problem", "Summation", "least_spectral_cycles", "plan_direct", "plan_spectral"]
