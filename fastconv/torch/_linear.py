"""The step that runs a large linear layer on a few inputs, where the time goes in reading the weight."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import fastconv as fc
from fastconv.torch._graph import Node, Values
from fastconv.torch._steps import Step, as_array
from fastconv.torch._threads import take_cores

_MOST_INPUTS = 16
_LEAST_SPARSE_WEIGHTS = 1 << 21  # fewer may stay in a cache
_MOST_DENSITY = 0.7  # of an input whose zeros are worth skipping
_TERMS_IN_A_BAG = 128  # threads take whole bags, so their number does not change the sums
_ROWS_AT_ONCE = 64


class Linear(Step):
    def __init__(self, nodes: list[Node], weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__(nodes)
        self.weight, self.bias = weight, bias

    @functools.cached_property
    def _columns(self) -> torch.Tensor | None:
        """The weight, transposed. None unless it is finite, as only then does a zero add nothing."""
        columns = torch.from_numpy(np.empty(self.weight.shape[::-1], as_array(self.weight).dtype))
        for start in range(0, len(self.weight), _ROWS_AT_ONCE):
            rows = self.weight[start : start + _ROWS_AT_ONCE]
            if not rows.sum().isfinite():
                return None
            columns[:, start : start + _ROWS_AT_ONCE] = rows.T
        return columns

    def _skipping_zeros(self, x: torch.Tensor) -> np.ndarray | None:
        """After a ReLU, half of the weight's columns or more need not be read."""
        (used,) = x.nonzero(as_tuple=True)
        if not 0 < len(used) <= _MOST_DENSITY * len(x) or self._columns is None:
            return None
        bags = torch.arange(0, len(used), _TERMS_IN_A_BAG)
        sums = functional.embedding_bag(used, self._columns, bags, mode="sum", per_sample_weights=x[used])
        with np.errstate(all="ignore"):
            return as_array(sums).sum(0, keepdims=True)

    def compute(self, values: Values, x: Any) -> torch.Tensor | None:  # type: ignore[override]
        weight = self.weight
        if x.shape[1:] != weight.shape[1:] or x.dtype != weight.dtype or not 0 < len(x) <= _MOST_INPUTS:
            return None
        sums = self._skipping_zeros(x[0]) if len(x) == 1 and weight.numel() >= _LEAST_SPARSE_WEIGHTS else None
        if sums is None:  # the weight's rows are the pixels of a 1x1 convolution, so they need no copy
            sums = fc.conv1d(as_array(weight), as_array(x)[..., None], layout="NHWC", workers=take_cores()).T
        return torch.from_numpy(np.add(sums, 0 if self.bias is None else as_array(self.bias), order="C"))
