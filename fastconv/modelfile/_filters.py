"""The records of filter banks and of pixel scales."""

from typing import Any

import numpy as np

from fastconv.modelfile import _limits
from fastconv.modelfile._records import Kind, Record, parameters


def _build_bank(cls: type, record: Record) -> Any:
    bank = cls(**record)
    options, (filters, channels, *kernel) = bank.options, bank.weight.shape
    sides = _limits.padded([1] * len(kernel), options["padding"], kernel, options["dilation"])
    _limits.check_shape((max(filters, channels), *sides), "a single pixel with a bank's padding")
    return bank


def _build_scale(cls: type, record: Record) -> Any:
    scale = cls(**record)
    bands = [value for value in record.values() if isinstance(value, np.ndarray)]
    if any(values.ndim != 1 or len(values) not in (1, len(scale.white)) for values in bands):
        raise ValueError("its pixel scale does not have one value for each band")
    if not all(0 < len(units) <= 4 and min(units) > 0 for units in scale.units.values()):
        raise ValueError("its pixel scale has no valid units")
    return scale


BANK = Kind(lambda cls, attributes: attributes, _build_bank)
PIXEL_SCALE = Kind(lambda cls, attributes: {name: attributes[name] for name in parameters(cls)}, _build_scale)
