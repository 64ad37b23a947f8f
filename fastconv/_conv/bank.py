"""A layer's filters and options, with the plans and prepared filters that its inputs have needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fastconv._conv.choose import planner
from fastconv._conv.options import Options, check_residual
from fastconv._conv.plan import Filters, Plan, Term
from fastconv._conv.weights import Weights, classify
from fastconv._core import machine
from fastconv._core.arrays import Shape
from fastconv._core.dtypes import check_real, float_type, layer_type

Progress = Callable[[int], object]

_PROGRESS_CYCLES = 4e8  # about a tenth of a second for each thread
_MOST_SHAPES = 64
_MOST_PREPARED_BYTES = 64 << 20


class Bank:
    """Thread-safe: its caches only ever gain finished entries, or are replaced whole."""

    def __init__(
        self, filters: Filters, options: Options, reused: bool = True, residual_type: np.dtype | None = None
    ) -> None:
        self.filters, self.options, self.reused, self.residual_type = filters, options, reused, residual_type
        self._siblings: dict[np.dtype, Bank] = {}
        self.rank = len(options.windows) + 2  # of a batch
        self._weights: Weights | None = None
        self._prepared: dict[Hashable, tuple[Any, int]] = {}
        self.ready: dict[Hashable, tuple[Plan, Shape, Any]] = {}  # by the input's shape and type, and machine

    def __reduce__(self) -> tuple[Any, ...]:
        # Prepared filters belong to one instruction set, so the receiver makes its own.
        return Bank, (self.filters, self.options, self.reused, self.residual_type)

    def with_residual(self, residual: Any, x_shape: Shape) -> Bank:
        """The bank that adds a residual like this one, which is checked."""
        check_residual(residual.shape, x_shape, self.options)
        if (sibling := self._siblings.get(dtype := residual.dtype)) is None:
            check_real(dtype, "residual")
            sibling = self._siblings[dtype] = Bank(
                self.filters, self.options._replace(residual=True), self.reused, dtype
            )
        return sibling

    def dtype_for(self, x_type: np.dtype) -> np.dtype:
        weight, bias, _ = self.filters
        others = weight.dtype, None if bias is None else bias.dtype
        if self.residual_type is None or self.residual_type.kind != "f":
            return layer_type(x_type, *others)
        return float_type(layer_type(x_type, *others), self.residual_type)

    def plan(self, x_shape: Shape, x_type: np.dtype) -> tuple[Plan, Shape]:
        """The plan for an input, and the shape of its result."""
        layer = self.options, self.dtype_for(x_type), machine.active, self.reused
        plan, out_shape = planner(*layer, Weights.EVEN).plan(x_shape)
        if plan.method.algorithm == "direct":
            return plan, out_shape
        if self._weights is None:
            self._weights = classify(plan.multiplied(self.filters).weight)
        if not self._weights.allow(*plan.method[:2]):
            return planner(*layer, self._weights).plan(x_shape)
        return plan, out_shape

    def prepared(self, plan: Plan, threads: int) -> Any:
        if (entry := self._prepared.get(plan.filters_key)) is None:
            size = plan.method.filter_bytes
            if size + sum(held for _, held in list(self._prepared.values())) > _MOST_PREPARED_BYTES:
                self._prepared, self.ready = {}, {}
            entry = self._prepared[plan.filters_key] = plan.prepare(self.filters, threads), size
        return entry[0]

    def make_ready(self, x: np.ndarray, threads: int) -> tuple[Plan, Shape, Any]:
        plan, out_shape = self.plan(x.shape, x.dtype)
        entry = plan, out_shape, self.prepared(plan, threads)
        if len(self.ready) >= _MOST_SHAPES:
            self.ready = {}
        self.ready[x.shape, x.dtype, plan.job.machine] = entry
        return entry

    def apply(
        self,
        plan: Plan,
        x: np.ndarray,
        out: np.ndarray,
        threads: int,
        progress: Progress | None = None,
        residual: Term = None,
    ) -> None:
        """Fill `out`. The plan may be for a larger batch, of which `x` is a part."""
        prepared = self.prepared(plan, threads)
        if progress is None:
            return plan.run(x, out, prepared, threads, None, residual)
        length = _PROGRESS_CYCLES * threads * plan.job.images / max(plan.cycles, 1)
        for images, results, terms in plan.chunks(
            max(length // plan.grain, 1) * plan.grain, x, out, residual
        ):
            plan.run(images, results, prepared, threads, None, terms)
            progress(len(images))
