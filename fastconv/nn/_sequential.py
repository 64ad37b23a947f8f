"""A classifier made of a chain of layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._core.checks import integer, is_sequence
from fastconv._core.dtypes import FLOAT32, FLOAT64
from fastconv._io.no_data import NO_DATA_CHOICES
from fastconv._io.pixel_scale import PixelScale
from fastconv._io.pixels import in_memory
from fastconv._io.weights import ClassWeight, combined_weights
from fastconv.nn import _training
from fastconv.nn._arguments import Seed, as_labels, as_seed, encode_labels, named_layers, reporting
from fastconv.nn._images import (
    BY_TYPE,
    Scaler,
    as_batch,
    check_axis_order,
    find_scale,
    framed,
    known_divisor,
    layout_hint,
)
from fastconv.nn._layer import Layer, Shape, blaming, fraction
from fastconv.nn._linear import Conv2d, Subsample
from fastconv.nn._loss import softmax
from fastconv.nn._optimizers import Optimizer, Schedule, get_optimizer, get_schedule
from fastconv.nn._pooling import Pool
from fastconv.nn._prediction import Predictor
from fastconv.nn._summary import LayerSummary, Summary


class Sequential:
    """Layers applied in order, trained to classify by a softmax over the last one's outputs.

    Parameters
    ----------
    layers
        Each one with no name gets one here, such as "conv2d_1".
    input_shape
        (channels, height, width), (height, width) for grey images, or (features,). By default the first
        training set decides.
    margin
        Images may lack this many pixels on every side; black ones are added.
    random_state
        Decides the first weights, the order of the images, the shifts and every draw in a layer.
    dtype
        float32 or float64.
    no_data
        "raise" refuses NaN and masked pixels; "fill" gives them the mean of their image's band.
    check_images
        Refuse images that are plainly on another scale than the training images, or have channels last.

    Attributes
    ----------
    classes_
        The label of each output. These are 0, 1, 2, ... unless training labels say otherwise.
    image_shape_
        (height, width, channels) of the last training images, as they were given.
    loss_curve_, validation_scores_
        For each epoch so far, the mean training loss, and the accuracy on `validation` where that was given.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        input_shape: Iterable[int] | None = None,
        *,
        margin: int = 0,
        random_state: Seed = None,
        dtype: DTypeLike = np.float32,
        no_data: str = "raise",
        check_images: bool = True,
    ) -> None:
        self._layers = named_layers(layers)
        self.margin = integer(margin, "margin", least=0)
        self.seed = as_seed(random_state)
        self.dtype = np.dtype(dtype)
        if self.dtype not in (FLOAT32, FLOAT64):
            raise TypeError(f"dtype must be float32 or float64, not {self.dtype}")
        self.no_data, self.check_images, self.pixel_scale_ = no_data, check_images, BY_TYPE
        self._scaler(BY_TYPE)
        self.loss_curve_: list[float] = []
        self.validation_scores_: list[float] = []
        self._shapes: list[Shape] = []  # of the input, then of each layer's output
        self._predictors: dict[tuple, Predictor] = {}
        if input_shape is not None:
            self._build(input_shape)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def input_shape(self) -> Shape:
        self._check_built()
        return self._shapes[0]

    def __getitem__(self, key: int | str) -> Layer:
        """A layer, by position or name."""
        return (
            {layer.name: layer for layer in self._layers}[key] if isinstance(key, str) else self._layers[key]
        )

    def __repr__(self) -> str:
        return "Sequential([\n" + "".join(f"    {layer!r},\n" for layer in self._layers) + "])"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictors": {}}

    def summary(self) -> Summary:
        """Each layer's output shape and its numbers of parameters, neurons and connections."""
        self._check_built()
        rows = []
        for layer, shape in zip(self._layers, self._shapes[1:], strict=True):
            connections = layer.count_connections(shape)
            neurons = math.prod(shape) if connections else 0  # an activation or a reshape adds none
            rows.append(LayerSummary(str(layer.name), shape, layer.count_parameters(), neurons, connections))
        return Summary(rows)

    def fit(
        self,
        images: ArrayLike,
        labels: ArrayLike,
        epochs: int = 20,
        batch_size: int = 64,
        *,
        optimizer: str | Optimizer = "adam",
        schedule: str | Schedule = "linear",
        shift: int = 0,
        label_smoothing: float = 0.05,
        class_weight: ClassWeight = None,
        sample_weight: ArrayLike | None = None,
        validation: tuple[ArrayLike, ArrayLike] | None = None,
        progress: bool | Callable[[int], object] = False,
    ) -> Sequential:
        """Train, starting from the present weights, and return the network.

        Parameters
        ----------
        images
            (N, C, H, W), or (N, H, W) if grey. The first training set fixes the scale of each band.
        labels
            N integers or strings.
        optimizer
            "adam", "sgd", or an `Adam` or `SGD` with other settings.
        schedule
            "linear" or "cosine" (each after a short warm-up), "step", "constant", or a function from the
            fraction of training done to a factor on the learning rate.
        shift
            Each time an image is shown, it is moved by up to this many pixels along each axis.
        label_smoothing
            The share of each target's probability that is spread over all classes.
        class_weight, sample_weight
            Factors on the loss: "balanced" or a dict for the classes, and one for each image.
        validation
            Images and labels to score after each epoch.
        progress
            True for a bar on the terminal, or a function to call with the number of images just finished.
        """
        epochs, batch_size = integer(epochs, "epochs"), integer(batch_size, "batch_size")
        optimizer, schedule = get_optimizer(optimizer), get_schedule(schedule)
        smoothing = fraction(label_smoothing, "label_smoothing")
        images = in_memory(images)
        labels, weights = as_labels(labels, images), None
        if class_weight is not None or sample_weight is not None:
            weights = combined_weights(labels, sample_weight, class_weight)
            weights = weights / weights.mean()
        is_spatial = any(isinstance(layer, (Conv2d, Subsample, Pool)) for layer in self._layers)
        if (
            self.check_images
            and is_spatial
            and not self.loss_curve_
            and self._shapes[:1] in ([], [images.shape[1:]])
        ):
            check_axis_order(images.shape)
        if not self._shapes:
            self._build(images.shape[1:])
        batch, shape = self._as_batch(images), self.input_shape
        if integer(shift, "shift", least=0) and (len(shape) != 3 or shift >= min(shape[1:])):
            raise ValueError(f"inputs of shape {shape} cannot be shifted by {shift} pixels")
        if validation is not None:
            as_labels(validation[1], self._as_batch(validation[0]))
        classes, targets = self._encode(labels)
        rng = np.random.default_rng([self.seed, 1 + len(self.loss_curve_)])
        scale = self.pixel_scale_ if self.loss_curve_ else find_scale(batch)
        batches = _training.Batches(
            batch, targets, weights, shape, self._scaler(scale), batch_size, shift, rng
        )
        if validation is not None:
            batches.scaler.unit_of(self._as_batch(validation[0]))
        update = optimizer.start([array for layer in self._layers for array in layer.parameters()])
        trainer = _training.Trainer(self._layers, batches, len(classes), epochs, update, schedule, smoothing)
        with reporting(progress, epochs * len(batch)) as advance:
            self.classes_, self.image_shape_ = classes, (*batch.shape[2:], batch.shape[1])
            self.pixel_scale_ = scale
            for epoch in range(epochs):
                self.loss_curve_.append(trainer.run_epoch(epoch, advance))
                if validation is not None:
                    self.validation_scores_.append(self.score(*validation))
        return self

    def decision_function(self, images: ArrayLike) -> np.ndarray:
        """The (N, classes) scores that enter the softmax."""
        scores = self._scores(images)
        return scores if len(self.classes_) == scores.shape[1] else scores[:, : len(self.classes_)]

    def predict_proba(self, images: ArrayLike) -> np.ndarray:
        """The probability of each of `classes_`, for each image."""
        return softmax(self.decision_function(images))

    def predict(self, images: ArrayLike) -> np.ndarray:
        """The likeliest label for each image."""
        best = self.decision_function(images).argmax(1)
        return self.classes_[best]

    def score(self, images: ArrayLike, labels: ArrayLike) -> float:
        """The fraction of images that get their label."""
        predicted = self.predict(images)
        labels = as_labels(labels, predicted)
        if isinstance(labels[0], str) != isinstance(predicted[0], str):
            raise ValueError(f"labels such as {labels[0]!r} cannot match classes such as {predicted[0]!r}")
        return float(np.mean(predicted == labels))

    def activations(self, images: ArrayLike) -> dict[str, np.ndarray]:
        """Every layer's output for these images, by the layer's name."""
        tape = _training.forward(self._layers, self._input(images))
        return {str(layer.name): y for layer, (y, _) in zip(self._layers, tape, strict=True)}

    def loss_and_gradients(self, images: ArrayLike, labels: ArrayLike) -> tuple[float, list[np.ndarray]]:
        """The mean cross-entropy of one batch, and its gradient at each layer's `parameters()` in turn.

        Layers that draw at random make the same draws in every call.
        """
        x = self._input(images)
        classes, targets = self._encode(as_labels(labels, x))
        return _training.backpropagate(
            self._layers, x, targets, len(classes), rng=np.random.default_rng(self.seed)
        )

    def _build(self, input_shape: Iterable[int]) -> None:
        lengths = input_shape if is_sequence(input_shape) else [input_shape]
        shape = tuple(integer(length, "input_shape") for length in lengths)  # type: ignore[union-attr]
        if not 1 <= len(shape) <= 3:
            raise ValueError(
                f"an input must be (channels, height, width), (height, width) or (features,): {shape}"
            )
        shapes = [(1, *shape) if len(shape) == 2 else shape]
        if self.margin and (len(shape) == 1 or 2 * self.margin >= min(shape[-2:])):
            raise ValueError(f"a margin of {self.margin} does not fit an input of shape {shape}")
        rng = np.random.default_rng([self.seed, 0])
        for layer in self._layers:
            with blaming(layer, layout_hint(shapes[0])):
                shapes.append(layer.build(shapes[-1], rng, self.dtype))
        self._shapes, self.classes_ = shapes, np.arange(math.prod(shapes[-1]))

    def _check_built(self) -> None:
        if not self._shapes:
            raise ValueError("the network has no weights yet: give Sequential an input_shape, or call fit")

    def _as_batch(self, images: ArrayLike) -> np.ndarray:
        return as_batch(images, self.input_shape, self.margin, str(self._layers[0].name))

    def _input(self, images: ArrayLike) -> np.ndarray:
        batch = self._as_batch(images)
        return framed(np.concatenate(list(self._scaler(self.pixel_scale_).blocks(batch))), self.input_shape)

    def _scaler(self, scale: PixelScale) -> Scaler:
        if self.no_data not in NO_DATA_CHOICES:
            raise ValueError(f"no_data must be one of {NO_DATA_CHOICES}, not {self.no_data!r}")
        return Scaler(scale, self.no_data == "fill", self.check_images, self.dtype, self._layers[0])

    def _scores(self, given: ArrayLike) -> np.ndarray:
        images = in_memory(given)
        key = (images.shape[1:], images.dtype)
        predictor = self._predictors.get(key)
        if (
            predictor
            and predictor.edits == Layer.edits
            and type(images) is np.ndarray
            and predictor.divisor == known_divisor(images, self.pixel_scale_, self.no_data)
        ):
            return predictor.scores(images)
        batch, scaler = self._as_batch(images), self._scaler(self.pixel_scale_)
        if divisor := scaler.divisor(batch):
            return self._predictor(key, batch, divisor).scores(batch)
        return np.concatenate(
            [self._predictor(batch.shape[1:], block, 1).scores(block) for block in scaler.blocks(batch)]
        )

    def _predictor(self, key: tuple, batch: np.ndarray, divisor: float) -> Predictor:
        predictor = self._predictors.get(key)
        if predictor is None or (predictor.edits, predictor.divisor) != (Layer.edits, divisor):
            predictor = self._predictors[key] = Predictor(
                self._layers, self._shapes, batch, self.dtype, divisor
            )
        return predictor

    def _encode(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        classes, targets = encode_labels(labels, self.classes_, is_trained=bool(self.loss_curve_))
        if len(classes) > (outputs := math.prod(self._shapes[-1])):
            raise ValueError(
                f"layer {self._layers[-1].name} has {outputs} outputs, too few for {len(classes)} classes"
            )
        return classes, targets
