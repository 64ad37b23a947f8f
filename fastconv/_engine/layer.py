"""A layer's filters and options, and the calls to the kernels that apply them to an array in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._arrays import FLOAT32, FLOAT64, as_array, check_real
from fastconv._engine import normalize
from fastconv._engine.geometry import Options, Shape
from fastconv._engine.plan import Plan, make_plan
from fastconv._extension import kernels

Progress = Callable[[int], object]

_CHUNK_BYTES = 8 << 20  # of each temporary array, where images are converted or results combined
_PROGRESS_CYCLES = 4e8  # about a tenth of a second for each thread
_MOST_PLANS = 64
_MOST_PREPARED_BYTES = 64 << 20
# Normalising a nearly flat patch magnifies round-off. Past this factor, float32 no longer hides it.
_MOST_FLOAT32_GAIN = 256
# On data of full amplitude, a 6x6 Winograd tile errs by up to 1.8 times the accuracy contract's bound
# times the peakedness; smaller tiles stay under 0.7 times.
_MOST_WINOGRAD_PEAKEDNESS = 0.42


@functools.lru_cache(maxsize=256)
def result_type(x: np.dtype, weight: np.dtype, bias: np.dtype | None) -> np.dtype:
    for dtype, name in (x, "x"), (weight, "weight"), (bias, "bias"):
        if dtype is not None:
            check_real(dtype, name)
    promoted = np.result_type(weight, *([x] if x.kind == "f" else []), *([] if bias is None else [bias]))
    return FLOAT32 if promoted.kind == "f" and promoted.itemsize <= 4 else FLOAT64


def check_bias(bias_shape: Shape, weight_shape: Shape) -> None:
    if bias_shape != weight_shape[:1]:
        raise ValueError(
            f"bias must have shape {weight_shape[:1]} for a weight of shape {weight_shape}, not {bias_shape}"
        )


def connection_table(connections: Any, weight_shape: Shape) -> np.ndarray:
    table = as_array(connections, "connections")
    if table.shape != weight_shape[:2]:
        raise ValueError(
            f"connections must have shape {weight_shape[:2]} for a weight of shape {weight_shape}, "
            f"not {table.shape}"
        )
    if table.dtype != bool and not np.isin(table, (0, 1)).all():
        raise ValueError(f"connections, of shape {table.shape}, must hold only True and False")
    if not (connected := table.any(axis=1)).all():
        raise ValueError(f"filter {connected.argmin()} has no connection in the table of shape {table.shape}")
    return table.astype(bool)


def for_kernels(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Filters and biases, unlike images, reach the kernels contiguous, aligned and of the result's type."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


@np.errstate(all="ignore")
def _peakedness(weight: np.ndarray) -> float:
    """At least the largest ratio of a filter's 2-norm to its 1-norm; NaN if a weight is not finite."""
    taps = weight.reshape(len(weight), -1)
    norms = np.sqrt(np.einsum("kt,kt->k", taps, taps))
    if not math.isfinite(norms.max()):
        return 1.0 if np.isfinite(taps).all() else math.nan
    # For a long, even filter, the first few taps settle it.
    for part in taps[:, : 8 * math.isqrt(taps.shape[1]) + 8], taps:
        ratio = float(np.fmax.reduce(norms / abs(part).sum(axis=1), initial=0))
        if ratio <= _MOST_WINOGRAD_PEAKEDNESS:
            break
    return ratio


class Layer:
    """Thread-safe: its caches only ever gain finished entries, or are replaced whole."""

    def __init__(
        self, weight: np.ndarray, bias: np.ndarray | None, options: Options, connections: Any, reused: bool
    ) -> None:
        self.weight, self.bias, self.options, self.reused = weight, bias, options, reused
        if bias is not None:
            check_bias(bias.shape, weight.shape)
        self.dtype_for(FLOAT32)
        self.connections = None if connections is None else connection_table(connections, weight.shape)
        self._arrays: dict[np.dtype, tuple[np.ndarray, np.ndarray | None]] = {}
        self._prepared: dict[object, np.ndarray] = {}
        self._peakedness: float | None = None
        # For each input that one call to the kernels can finish: its plan, bias and prepared filters.
        self.ready: dict[object, tuple[Plan, np.ndarray | None, np.ndarray]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Prepared filters belong to one instruction set, so the receiver makes its own.
        return Layer, (self.weight, self.bias, self.options, self.connections, self.reused)

    def dtype_for(self, x: np.dtype) -> np.dtype:
        return result_type(x, self.weight.dtype, None if self.bias is None else self.bias.dtype)

    def arrays(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
        """The weights and biases as the kernels take them."""
        if dtype not in self._arrays:
            weight, bias, options = self.weight, self.bias, self.options
            if self.connections is not None:
                weight = np.where(
                    self.connections.reshape(weight.shape[:2] + (1,) * (weight.ndim - 2)), weight, 0
                )
            if options.normalize is not None:
                weight = normalize.centre_filters(weight)
            if options.activation == "split_relu":
                bias = np.zeros(len(weight)) if bias is None else bias.astype(FLOAT64)
                bias = np.concatenate([bias, -bias]) - options.threshold
            self._arrays[dtype] = (
                for_kernels(weight, dtype),
                None if bias is None else for_kernels(bias, dtype),
            )
        return self._arrays[dtype]

    def plan(self, x_shape: Shape, dtype: np.dtype, options: Options | None = None) -> Plan:
        options = options or self.options
        key = x_shape, self.weight.shape, dtype, options, kernels.get_isa(), self.reused
        plan = make_plan(*key)
        if plan.algorithm == "direct":
            return plan
        if self._peakedness is None:
            self._peakedness = _peakedness(self.arrays(dtype)[0])
        if math.isnan(self._peakedness):
            if options.algorithm != "auto":
                raise ValueError(
                    f"algorithm={options.algorithm!r} cannot run a weight that holds NaN or infinity"
                )
            return self.plan(x_shape, dtype, options._replace(algorithm="direct"))
        if plan.algorithm == "winograd" and self._peakedness > _MOST_WINOGRAD_PEAKEDNESS:
            return make_plan(*key, peaked=True)
        return plan

    def apply(
        self, plan: Plan, x: np.ndarray, out: np.ndarray, threads: int, progress: Progress | None = None
    ) -> None:
        """Fill `out`. The plan may be for a larger batch than `x`, of which `x` is a part."""
        if x.ndim < self.weight.ndim:
            x, out = x[None], out[None]
        threads = min(threads, plan.useful_threads)
        chunk = self._chunk(plan, x, out, threads, progress is not None)
        for start in range(0, len(x), chunk):
            images, results = x[start : start + chunk], out[start : start + chunk]
            if self.options.normalize is not None:
                self._normalized(images, results, threads, min(chunk, max(plan.geometry.images, 1)))
            else:
                self._pooled(
                    plan, images.astype(FLOAT32) if x.dtype.char == "e" else images, results, None, threads
                )
                if self.connections is not None and x.dtype.kind == "f":
                    self._repair_unconnected(images, results, threads)
            if progress is not None:
                progress(len(images))

    def remember(self, key: object, plan: Plan, x: np.dtype) -> None:
        """List a plan in `ready`, if it needs nothing but one call to the kernels."""
        if plan.is_plain and self.connections is None and x.char != "e":
            if len(self.ready) >= _MOST_PLANS:
                self.ready = {}
            entry = plan, self.arrays(plan.dtype)[1], self._filters(plan, 1)
            self.ready[key] = entry

    def _chunk(self, plan: Plan, x: np.ndarray, out: np.ndarray, threads: int, reports: bool) -> int:
        chunk = float(len(x))
        if self.options.normalize is not None or x.dtype.char == "e":
            chunk = min(chunk, _CHUNK_BYTES / (8 * math.prod(x.shape[1:])))
        if not plan.is_plain:
            chunk = min(chunk, _CHUNK_BYTES / (8 * math.prod(out.shape[1:]) * math.prod(plan.pieces)))
        if reports and self.options.normalize is None:
            chunk = min(chunk, _PROGRESS_CYCLES * threads * plan.geometry.images / plan.cycles)
        return max(1, int(chunk))

    def _filters(self, plan: Plan, threads: int) -> np.ndarray:
        prepared = self._prepared.get(plan.filters_key)
        if prepared is None:
            if (
                sum(array.nbytes for array in list(self._prepared.values())) + plan.filter_bytes
                > _MOST_PREPARED_BYTES
            ):
                self._prepared, self.ready = {}, {}
            prepared = self._prepared[plan.filters_key] = plan.prepare(self.arrays(plan.dtype)[0], threads)
        return prepared

    def _run(
        self, plan: Plan, x: np.ndarray, out: np.ndarray, factors: np.ndarray | None, threads: int
    ) -> None:
        weight, bias = self.arrays(plan.dtype)
        if self.reused:
            plan.run(x, out, None, bias, self._filters(plan, threads), factors, threads)
        else:
            plan.run(x, out, weight, bias, None, factors, threads)

    def _pooled(
        self, plan: Plan, x: np.ndarray, out: np.ndarray, factors: np.ndarray | None, threads: int
    ) -> None:
        """Run the kernels, and combine the pieces of any regions that the planner cut up."""
        if max(plan.pieces) == 1 and out.dtype == plan.dtype:
            return self._run(plan, x, out, factors, threads)
        first = 1 if self.options.channels_last else 2
        pieces = [1] * out.ndim
        pieces[first : first + len(plan.pieces)] = plan.pieces
        partial = np.empty([n * p for n, p in zip(out.shape, pieces, strict=True)], plan.dtype)
        self._run(plan, x, partial, factors, threads)
        partial = partial.reshape([length for pair in zip(out.shape, pieces, strict=True) for length in pair])
        axes = tuple(range(1, partial.ndim, 2))
        with np.errstate(all="ignore"):
            out[...] = partial.max(axes) if self.options.pool == "max" else partial.sum(axes, dtype=FLOAT64)

    def _normalized(self, x: np.ndarray, out: np.ndarray, threads: int, planned_images: int) -> None:
        options, dtype = self.options, out.dtype
        with np.errstate(all="ignore"):
            shifted = normalize.shifted_images(x, options)
            factors = normalize.patch_factors(shifted, self.weight.shape, options, threads)
            reach = np.fmax(np.fmax.reduce(shifted, axis=None), -np.fmin.reduce(shifted, axis=None))
            if np.fmax.reduce(factors, axis=None) * reach > _MOST_FLOAT32_GAIN:
                dtype = FLOAT64
            factors = factors.astype(dtype)
        if options.channels_last:
            shifted = np.moveaxis(shifted, 1, -1)
        unpadded = options._replace(padding=((0, 0),) * len(options.padding))
        self._pooled(
            self.plan((planned_images, *shifted.shape[1:]), dtype, unpadded), shifted, out, factors, threads
        )

    def _repair_unconnected(self, x: np.ndarray, out: np.ndarray, threads: int) -> None:
        """A missing connection runs as a zero weight, which would pass on a NaN or an infinity. Where that
        may have happened, run each filter again on only the channels that it reads."""
        assert self.connections is not None
        if not np.isnan(out.max()):
            return
        options = self.options._replace(groups=1, channels_last=False)
        if self.options.channels_last:
            x, out = np.moveaxis(x, -1, 1), np.moveaxis(out, -1, 1)
        filters, channels = self.connections.shape
        for k, reads in enumerate(self.connections):
            first = k // (filters // self.options.groups) * channels
            bias = None if self.bias is None else self.bias[k : k + 1]
            alone = Layer(self.weight[k : k + 1, reads], bias, options, None, reused=False)
            inputs = x[:, first + np.flatnonzero(reads)]
            alone.apply(alone.plan(inputs.shape, out.dtype), inputs, out[:, k::filters], threads)
