"""The pictures that --report writes."""

import os
import warnings

import numpy as np

from fastconv._io.files import atomic_write
from fastconv.cli._common import ImageModel

_PICTURES = ("filters", "feature_maps", "loss", "confusion_matrix", "predictions")


def picture_paths(folder: str | None) -> dict[str, str]:
    return {name: os.path.join(folder, f"{name}.png") for name in _PICTURES} if folder else {}


def write_report(
    folder: str, model: ImageModel, image: np.ndarray, truth: np.ndarray | None, predicted: np.ndarray | None
) -> None:
    from fastconv import plot  # matplotlib is slow to import

    if model.features is not None:
        weight, maps = model.features.filters_, model.features.feature_maps(image)
        stages = {"Filters": model.features, "Classifier": model.estimator[-1]}
    else:
        network = model.estimator
        weight = network.layers[0].weight
        maps = next(iter(network.activations(model.arrange(image[None])).values()))[0]
        stages = {"Network": network}
    figures = {"filters": plot.filters(weight), "feature_maps": plot.feature_maps(image, maps)}
    curves = {
        name: stage.loss_curve_ for name, stage in stages.items() if len(getattr(stage, "loss_curve_", ()))
    }
    if curves:
        figures["loss"] = plot.loss_curve(curves)
    if truth is not None and predicted is not None:
        if model.target_names:
            figures["predictions"] = plot.predictions(truth, predicted, model.target_names)
        else:
            figures["confusion_matrix"] = plot.confusion_matrix(truth, predicted)
    for name, figure in figures.items():
        with atomic_write(picture_paths(folder)[name]) as stream, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # one for each letter that the font lacks
            figure.savefig(stream, format="png", dpi=110)
