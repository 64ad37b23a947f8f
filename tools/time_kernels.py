"""Times one call of each main family of kernels on one thread, to compare compilers and systems.

    python tools/time_kernels.py LABEL

Results go into arrays that exist already, so that the system's page faults are not what is timed.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import fastconv as fc

SECONDS_EACH = 0.25


def calls() -> dict[str, Callable[[], object]]:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    headline = fc.FilterBank(normal((400, 3, 8, 8)), activation="sigmoid", pool="mean", pool_size=19)
    deep = fc.FilterBank(normal((256, 256, 3, 3)), activation="relu", padding=1)

    def into_its_result(
        call: Callable[..., np.ndarray], keyword: str, *arguments: object
    ) -> Callable[[], object]:
        return partial(call, *arguments, **{keyword: call(*arguments)})

    return {
        "headline": into_its_result(headline, "out", normal((16, 3, 64, 64))),
        "deep 3x3": into_its_result(deep, "out", normal((8, 256, 14, 14))),
        "Gaussian": into_its_result(fc.ndimage.gaussian_filter, "output", normal((1024, 1024)), 3),
        "max pool": into_its_result(fc.max_pool2d, "out", normal((4, 64, 112, 112)), 3, 2),
    }


def best_milliseconds(call: Callable[[], object]) -> float:
    best, end = np.inf, time.perf_counter() + SECONDS_EACH
    while (start := time.perf_counter()) < end:
        call()
        best = min(best, time.perf_counter() - start)
    return 1e3 * best


if __name__ == "__main__":
    fc.set_num_threads(1)
    times = (f"{name} {best_milliseconds(call):.3f} ms" for name, call in calls().items())
    print(f"{sys.argv[1]:16}", ", ".join(times))
