"""Which types the operations take, and which they compute in."""

from __future__ import annotations

import functools

import numpy as np

from fastconv._core.extension import kernels

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_KERNEL_TYPES = {(code.name[0], int(code.name[1:]) // 8): code for code in kernels.DType}


def kernel_type(dtype: np.dtype) -> kernels.DType:
    return _KERNEL_TYPES[dtype.kind, dtype.itemsize]


def is_real(dtype: np.dtype) -> bool:
    """Whether the kernels can read it."""
    return (dtype.kind, dtype.itemsize) in _KERNEL_TYPES


def check_real(dtype: np.dtype, name: str) -> None:
    if not is_real(dtype):
        raise TypeError(f"{name} must hold booleans, integers or floats of up to 64 bits, not {dtype}")


def float_type(*dtypes: np.dtype) -> np.dtype:
    """The type that a computation on these runs in: the widest float among them, or float64 if none is."""
    return FLOAT32 if max((d.itemsize for d in dtypes if d.kind == "f"), default=8) <= 4 else FLOAT64


@functools.lru_cache(maxsize=256)
def layer_type(x: np.dtype, weight: np.dtype, bias: np.dtype | None) -> np.dtype:
    """The same for a layer, where wide integer filters ask for float64 but integer images do not."""
    for dtype, name in (x, "x"), (weight, "weight"), (bias, "bias"):
        if dtype is not None:
            check_real(dtype, name)
    return float_type(
        np.result_type(weight, *([x] if x.kind == "f" else []), *([] if bias is None else [bias]))
    )
