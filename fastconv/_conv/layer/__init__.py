"""Plans for the fused layer's kernels. src/kernels/layer/interface.hpp defines unit, wave, strip and batch.

`cuts` divides an axis, `schedules` and `direct` list ways to divide a job, `costs` and `direct_costs` count
what each would do, `sweep` does both for its own kernel, and `plan` hands one to the kernels.
"""

from fastconv._conv.layer.plan import candidates

__all__ = ["candidates"]
