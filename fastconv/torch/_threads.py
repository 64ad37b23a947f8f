"""Lets torch's threads and fastconv's take turns on the same cores."""

from __future__ import annotations

import functools
from typing import Any

import threadpoolctl
import torch

from fastconv.runtime import get_num_threads

_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft


@functools.cache
def _pauses() -> list[Any]:
    libraries = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
    return [pause for one in libraries if (pause := getattr(one.dynlib, "omp_pause_resource_all", None))]


def take_cores() -> int:
    """Send torch's idle threads to rest, and return how many fastconv may use.

    They would spin for milliseconds after each operation. torch's next one brings them back.
    """
    threads = min(torch.get_num_threads(), get_num_threads())
    if threads > 1:
        for pause in _pauses():
            pause(_SOFT_PAUSE)
    return threads
