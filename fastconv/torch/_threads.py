"""Keeps torch's threads and fastconv's from fighting over the same cores.

torch's would spin for milliseconds after each operation. So the kernels run on them, or else they are sent
to rest, which costs a tenth of a millisecond each time that torch needs them again.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import threadpoolctl
import torch

from fastconv.runtime import get_num_threads

_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft


@functools.cache
def team() -> int:
    """The address of GOMP_parallel in the OpenMP library that torch is linked to, or 0, as on Windows."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


@functools.cache
def _pauses() -> list[Any]:
    libraries = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
    return [pause for one in libraries if (pause := getattr(one.dynlib, "omp_pause_resource_all", None))]


def take_cores() -> int:
    """Return how many threads a kernel may use."""
    threads = min(torch.get_num_threads(), get_num_threads())
    if threads > 1 and not team():
        for pause in _pauses():
            pause(_SOFT_PAUSE)
    return threads
