"""Four kernels of their own for a 1-D or 2-D transposed convolution.

They take over from the forward engine where they are cheaper. Three scatter each input's shares: on batches
of small maps, where most of the work would be padding; with few channels; and with weights too large to repay
rearranging. The fourth is for strides with channels first. The names are the input gradient's: dy in, dx out.
"""

from __future__ import annotations

import numpy as np

from fastconv._conv.backward.chunks import run_dense
from fastconv._conv.backward.scatter_costs import Method, plan_scatter
from fastconv._conv.options import Options
from fastconv._conv.plan import Filters
from fastconv._core.activations import ACTIVATIONS
from fastconv._core.arrays import dense, image_chunks
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import POINT


def scatter(
    dy: np.ndarray,
    filters: Filters,
    dx: np.ndarray,
    forward: Options,
    channels_last: bool,
    reused: bool,
    machine: Machine,
    threads: int,
) -> bool:
    """Fill dx, or return False. The arrays are (N, C, H, W) or (N, C, L), checked and not empty."""
    (weight, bias, connections), windows, groups = filters, forward.windows, forward.groups
    if len(windows) == 1:  # as a column, because the kernels cut their work between rows
        dy, weight, dx, windows = dy[..., None], weight[..., None], dx[..., None], (*windows, POINT)
    activated = forward.activation is not None
    if activated and connections is not None:  # it could hide the NaN that is looked for below
        return False
    plan = plan_scatter(
        dy.shape, dx.shape, windows, groups, dx.itemsize, machine, channels_last, activated, reused
    )
    if not plan:
        return False
    by_channels = plan.method == Method.by_channels
    by_rows = plan.method == Method.by_rows
    masked = weight if connections is None else np.where(connections[:, :, None, None], weight, 0)
    last = (
        channels_last
        if by_channels
        else by_rows and not dy.flags.c_contiguous and dy.strides[1] == dy.itemsize
    )
    masked, packed = (
        dense(masked, dx.dtype),
        np.empty(weight.size * (plan.method == Method.by_phases), dx.dtype),
    )

    def run(dy: np.ndarray, dx: np.ndarray) -> None:
        kernels.input_gradient(
            dy,
            masked,
            dx,
            packed,
            dense(bias, dx.dtype) if by_channels and bias is not None else None,
            isa=machine.isa,
            windows=windows,
            groups=groups,
            method=plan.method,
            channel_parts=plan.channel_parts,
            channels_last=last,
            activation=ACTIVATIONS[forward.activation].code,
            activation_parameter=forward.negative_slope,
            task_size=plan.task_size,
            threads=min(threads, plan.useful_threads),
        )

    grain = machine.vector_bytes // dx.itemsize if plan.method == Method.by_images else 1
    run_dense(run, dy, dx, last, grain, any_strides=by_rows)
    if bias is not None and not by_channels:
        dx += bias[:, None, None]
    # A zero weight stands for a missing connection, unless it has carried a NaN across.
    return connections is None or all(
        np.isfinite(dx[chunk]).all() for chunk in image_chunks(len(dx), dx.size)
    )
