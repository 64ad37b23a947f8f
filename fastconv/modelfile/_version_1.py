"""Format version 1 stored each object's attributes as they were, and had no pixel scale."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastconv._io.pixel_scale import PixelScale
from fastconv.modelfile import _classes


def build(name: str, attributes: dict[str, Any]) -> Any:
    cls = _classes.class_named(name)
    if name == "fastconv.learn.ConvFeatures" and "white_" in attributes:
        white = float(attributes.pop("white_"))
        scale = PixelScale.by_type(white, white)
        # A model of images from 0 to 1 refused values past 128, which is eight times this.
        attributes["pixel_scale_"] = replace(scale, brightest=np.full(1, 16.0)) if white == 1 else scale
    elif name == "fastconv.nn.Sequential":
        attributes["pixel_scale_"] = PixelScale.by_type(integers=255)
    return _classes.build(name, _classes.KINDS[name].describe(cls, attributes))
