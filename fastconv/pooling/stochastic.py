"""Stochastic pooling (Zeiler and Fergus, 2013)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.arrays import as_array
from fastconv._core.checks import Sizes
from fastconv._core.dtypes import check_real, float_type
from fastconv.pooling._options import options
from fastconv.pooling._select import Selection, plan_selection


def stochastic_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    *,
    rng: np.random.Generator | int | None = None,
    return_indices: bool = False,
    layout: str = "NCHW",
    workers: int | None = None,
) -> Any:
    """Draw one value from each window, with a probability in proportion to the value.

    A window of zeros gives zero, and one that holds a NaN or an infinity gives that.

    Args:
        x: Activations that are not negative: `(N, C, H, W)`, `(C, H, W)` or `(H, W)`.
        kernel_size: The window: one integer, or one for each axis.
        stride: The step between windows; by default, the window.
        rng: A generator or a seed. None, for prediction, gives the expected value, `sum(x**2) / sum(x)`.
        return_indices: Also return where each value was drawn, as a flat index into its `H x W` map.
        layout: `"NCHW"`, or `"NHWC"` for channels last. The result follows.
        workers: Threads for this call; None is the library's setting, and -1 every usable core.
    """
    x = as_array(x, "x")
    check_real(x.dtype, "x")
    if return_indices and rng is None:
        raise ValueError("return_indices needs an rng: without one, no value is drawn")
    dtype, pooling = float_type(x.dtype), options(2, kernel_size, stride, 0, 1, False, layout)
    selection = Selection.expected if rng is None else Selection.drawn
    plan = plan_selection(selection, x.shape, x.strides, dtype, pooling, machine.active)
    x = plan.dense(x)
    if x.size and not x.min() >= 0 and (lowest := np.fmin.reduce(x, axis=None)) < 0:
        raise ValueError(f"stochastic pooling needs input that is not negative, but x holds {lowest}")
    draws = None if rng is None else plan.dense(np.random.default_rng(rng).random(plan.shape, dtype))
    values = plan.empty(plan.shape, plan.dtype)
    indices = plan.empty(plan.shape, np.dtype(np.int64)) if return_indices else None
    plan.run(x, draws, values, indices, workers)
    values = values.astype(dtype, copy=False)
    return (values, indices) if return_indices else values
