"""Plans for the fused layer's kernels. src/kernels/layer/interface.hpp defines unit, wave, strip and batch.

`cuts` divides an axis, `schedules` lists ways to divide a job, `costs` counts what each would do, and `plan`
hands one to the kernels.
"""

from fastconv._conv.layer.plan import candidates

__all__ = ["candidates"]
