"""Full-batch sums over the rows of a matrix, one cache-sized block a thread.

A threaded BLAS speeds up only the matrix products, and sends every intermediate through memory. Giving each
thread whole blocks and a single-threaded BLAS keeps the element-wise steps parallel and in cache too. Blocks
depend on the shape alone and are added in order, so results do not depend on the number of threads.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

import fastconv as fc

BLOCK_ROWS = 1024

BlockSum = Callable[[Callable[[slice], Sequence[Any]]], list[np.ndarray]]


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_limiting_blas = threading.Lock()


@contextmanager
def _serial_blas() -> Iterator[None]:
    """BLAS's thread count is process-wide, so of overlapping fits only the first sets it and puts it back."""
    with ExitStack() as stack:
        if _limiting_blas.acquire(blocking=False):
            stack.callback(_limiting_blas.release)
            stack.enter_context(_blas().limit(limits=1))
        yield


@contextmanager
def block_sums(n_rows: int, block_rows: int = 0) -> Iterator[BlockSum]:
    """Yield `total(terms)`, which adds up in float64 what `terms(rows)` returns for each block."""
    blocks = slices(n_rows, block_rows or BLOCK_ROWS)
    threads = min(fc.get_num_threads(), len(blocks))
    with _serial_blas(), ThreadPoolExecutor(threads) as pool:

        def total(terms: Callable[[slice], Sequence[Any]]) -> list[np.ndarray]:
            results = iter(pool.map(terms, blocks) if threads > 1 else map(terms, blocks))
            sums = [np.array(term, np.float64) for term in next(results)]
            for result in results:
                for running, term in zip(sums, result, strict=True):
                    running += term
            return sums

        yield total
