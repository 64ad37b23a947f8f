"""Equal conditions for every library, and the stopwatch."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
WARM_BYTES = 1 << 30


def warm_the_allocator() -> None:
    """Make glibc keep what is freed, as the peers' tuning guides advise, so that no call pays page faults."""
    with suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
        np.ones(WARM_BYTES, np.uint8)


@lru_cache(1)
def _thread_pools(modules_loaded: int) -> ThreadpoolController:
    return ThreadpoolController()  # finding them takes longer than a small case


@contextmanager
def held_to(threads: int) -> Iterator[None]:
    """Give every loaded library, fastconv included, the same number of threads."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(threads)
    with _thread_pools(len(sys.modules)).limit(limits=threads):
        yield


def _others_are_running() -> bool:
    if not os.path.isdir("/proc/self/task"):
        before = time.process_time()
        time.sleep(0.005)
        return time.process_time() - before > 0.001
    for task in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
        with suppress(OSError), open(f"/proc/self/task/{task}/stat", "rb") as file:  # it may have ended
            if file.read().rpartition(b") ")[2].startswith(b"R"):
                return True
    return False


def wait_until_idle() -> None:
    """Let the last library's workers stop spinning, or they steal a core from the next."""
    deadline = time.perf_counter() + 2
    while _others_are_running() and time.perf_counter() < deadline:
        time.sleep(0.0005)


def best_time(call: Callable[[], Any], budget: float, least: int = 3) -> float:
    best, repeats, rounds, deadline = float("inf"), 1, 0, time.perf_counter() + budget
    while rounds < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        best = min(best, (time.perf_counter() - start) / repeats)
        repeats, rounds = max(1, int(1e-4 / best)), rounds + 1  # a tiny call is timed in batches
    return best


@cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count)


def side_by_side(function: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
    """A thread for each part, of which this one takes the first."""
    tasks = [_helpers(len(parts) - 1).submit(function, part) for part in parts[1:]]
    return [function(parts[0]), *(task.result() for task in tasks)]


def one_read(array: np.ndarray, threads: int) -> Callable[[], Any]:
    """The quickest way at hand to read a contiguous array once, on so many threads: a pool's floor."""
    values = array.ravel("K")
    if threads == 1:
        return values.max
    calls = [values.max, partial(side_by_side, np.max, np.array_split(values, threads))]
    if torch := sys.modules.get("torch"):  # its workers start sooner than Python's
        calls.append(torch.from_numpy(values).amax)
    return min(calls, key=lambda call: best_time(call, 0.002))
