"""A network prepared for prediction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fastconv._core.extension import kernels
from fastconv._io.pixels import first_not_finite
from fastconv.nn._chain import make_chain
from fastconv.nn._fusion import Fused, Fuser, Unfused
from fastconv.nn._images import framed, not_finite
from fastconv.nn._layer import Layer, Shape

_BLOCK_VALUES = 1 << 21  # images go through the banks in blocks whose largest maps stay in cache
_FEW_IMAGES = 10  # too few to fill the lanes of a vector or to pay for the banks' set-up


class Predictor:
    """The layers as they are now, for images of one shape and type that only need dividing by a number."""

    def __init__(
        self,
        layers: Sequence[Layer],
        shapes: Sequence[Shape],
        batch: np.ndarray,
        dtype: np.dtype,
        divisor: float,
    ) -> None:
        self.edits, self.first_layer, self.dtype = Layer.edits, layers[0], dtype
        self.divisor = divisor
        self.given_shape, self.shape, self.outputs = batch.shape[1:], shapes[0], math.prod(shapes[-1])
        self.block = max(1, _BLOCK_VALUES // max(map(math.prod, shapes)))
        fuser = Fuser(1 / divisor)
        for layer, shape, output_shape in zip(layers, shapes, shapes[1:], strict=False):
            fuser.add(layer, shape, output_shape)
        if fuser.scale != 1 or not fuser.stages:
            fuser.stages.append(Unfused(shapes[-1], None, fuser.scale))
        self.stages = fuser.stages
        first = self.stages[0]
        if isinstance(first, Fused) and not first.flat:
            # The first bank's padding supplies the margin.
            margin = (self.shape[1] - self.given_shape[1]) // 2
            first.options["padding"] = np.add(first.options["padding"], margin)
            first.shape = self.shape = self.given_shape
        # A bank converts integers as it reads them, but wider floats would promote its result.
        self.converts = isinstance(first, Unfused) or (batch.dtype.kind == "f" and batch.dtype != dtype)
        self.chain_shape = (-1, *(1, 1, *self.shape)[-3:])
        self.chain_reads_images = self.shape == self.given_shape and batch.dtype.char != "e"

    @functools.cached_property
    def steps(self) -> list[Callable[[np.ndarray], np.ndarray]]:
        return [stage.finish() for stage in self.stages]

    @functools.cached_property
    def chain(self) -> kernels.ChainKernel | None:
        fused = [stage for stage in self.stages if isinstance(stage, Fused)]
        if len(fused) < len(self.stages) or not self.chain_reads_images:
            return None
        return make_chain(fused, self.chain_shape[1:], self.outputs, self.dtype)

    def scores(self, images: np.ndarray) -> np.ndarray:
        """The last layer's outputs, one row for each image."""
        count = len(images)
        scores = np.empty((count, self.outputs), self.dtype)
        if count <= _FEW_IMAGES and self.chain and self.chain.run(images.reshape(self.chain_shape), scores):
            return scores
        for start in range(0, count, self.block):
            x = framed(images[start : start + self.block].reshape(-1, *self.given_shape), self.shape)
            if self.converts:
                x = x.astype(self.dtype, copy=False)
            for step in self.steps:
                x = step(x)
            scores[start : start + self.block] = x.reshape(-1, self.outputs)
        if (bad := first_not_finite(scores)) is None:
            return scores
        if not np.isfinite(images[bad]).all():
            raise not_finite(bad, self.first_layer)
        raise FloatingPointError(f"image {bad} has no finite scores: a weight is NaN, or a layer overflowed")
