"""Plans for the kernels whose lanes run along the image row, which suit one filter or a few.

`direct` and `spectral` each turn a `problem` into a kernel and its price. The drop-ins call those kernels
themselves; for a layer, `plan` wraps them.
"""

from fastconv._conv.rows.direct import Summation, plan_direct
from fastconv._conv.rows.plan import candidates
from fastconv._conv.rows.problem import PricedKernel, Problem
from fastconv._conv.rows.spectral import least_spectral_cycles, plan_spectral

__all__ = [
    "PricedKernel",
    "Problem",
    "Summation",
    "candidates",
    "least_spectral_cycles",
    "plan_direct",
    "plan_spectral",
]
