"""The two process-wide settings: how many threads a call uses, and which instruction set."""

from __future__ import annotations

import math
import operator
import os
import sys

import numpy as np
import threadpoolctl

import fastconv
from fastconv._core import machine, system
from fastconv._core.extension import kernels
from fastconv._core.machine import MAX_THREADS

_QUOTA_CORES = math.ceil(min(system.quota_cores(), MAX_THREADS))
_CORES_BEFORE_OPENMP = system.cores_before_openmp()


def usable_cores() -> int:
    return max(1, min(len(_CORES_BEFORE_OPENMP) or system.allowed_cores(), _QUOTA_CORES))


def _default_threads() -> int:
    for variable in ("FASTCONV_NUM_THREADS", "OMP_NUM_THREADS"):
        value = os.environ.get(variable, "").split(",")[0].strip()  # OpenMP lists one count a nesting level
        if value.isdecimal() and int(value) > 0:
            return min(int(value), MAX_THREADS)
        if value and variable == "FASTCONV_NUM_THREADS":
            raise ValueError(f"{variable} must be a positive integer, not {value!r}")
    return usable_cores()


def thread_count(workers: int | None) -> int:
    """The threads that a call's `workers` argument asks for."""
    if workers is None:
        return kernels.get_num_threads()
    try:
        count = operator.index(workers)
    except TypeError:
        raise TypeError(f"the number of workers must be an integer, not {workers!r}") from None
    if count == -1:
        return usable_cores()
    if count < 1:
        raise ValueError(f"the number of workers must be positive, or -1 for every core, not {count}")
    return min(count, MAX_THREADS)


def get_num_threads() -> int:
    """Return the number of threads that a call uses unless it is given `workers`."""
    return kernels.get_num_threads()


def set_num_threads(n: int) -> None:
    """Set the number of threads that a call uses unless it is given `workers`; -1 is every usable core."""
    kernels.set_num_threads(thread_count(n))


def show_config() -> None:
    """Print the version, instruction set and thread count."""
    best = machine.SUPPORTED[-1].isa.name
    print(f"fastconv {fastconv.__version__} (NumPy {np.__version__}, Python {sys.version.split()[0]})")
    print(f"instruction set: {machine.active.isa.name} (this processor supports {best})")
    print(f"threads: {get_num_threads()} ({usable_cores()} usable cores)")


class _PoolController(threadpoolctl.LibController):
    user_api = internal_api = "fastconv"
    filename_prefixes = ("_fastconv",)
    check_symbols = ("fastconv_get_num_threads",)

    def get_num_threads(self) -> int:
        return self.dynlib.fastconv_get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        self.dynlib.fastconv_set_num_threads(num_threads)

    def get_version(self) -> str:
        return fastconv.__version__


threadpoolctl.register(_PoolController)
kernels.set_helper_cores(_CORES_BEFORE_OPENMP)
kernels.set_num_threads(_default_threads())
machine.cap_instruction_set(os.environ.get("FASTCONV_ISA", "").strip().lower() or machine.active.isa.name)
