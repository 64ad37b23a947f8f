"""fastconv against itself: the planner's choice, threads, size, and the cost of a tiny call."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.case import Call, Case, Setup, Suite, Trial, Way, installed, ready
from benchmarks.draw import any_layers, layers_like_the_headline
from benchmarks.layer import Layer
from benchmarks.suites.layers import WELL_KNOWN


def bank_call(layer: Layer, workers: int | None = None, **options: Any) -> Setup:
    x, weight, bias = layer.data()
    return lambda: partial(fc.FilterBank(weight, bias, **layer.options, **options), x, workers=workers)


def filter_call(shape: tuple[int, int], size: int, workers: int | None = None) -> Setup:
    from fastconv import signal

    rng = np.random.default_rng(0)
    image, kernel = rng.random(shape, np.float32), rng.random((size, size), np.float32)
    return ready(signal.convolve, image, kernel, "same", workers=workers)


def planner_trial(layer: Layer, threads: int) -> Trial:
    def forced() -> Iterator[tuple[str, Setup]]:
        for algorithm in ("direct", "winograd", "fft"):
            setup = bank_call(replace(layer, batch=(0, *layer.batch[1:])), algorithm=algorithm)
            try:
                setup()()
            except ValueError:  # it cannot run this case
                continue
            yield algorithm, bank_call(layer, algorithm=algorithm)

    return Trial({"auto": Way(bank_call(layer))}, forced())


def planner(seed: int) -> Iterator[Case]:
    for layer in any_layers(seed, 32) + layers_like_the_headline(seed):
        yield Case(str(layer), partial(planner_trial, layer), target=1 / 1.15)


def threads_trial(call: partial[Setup], threads: int) -> Trial:
    return Trial({"all threads": Way(call(workers=threads))}, [("one thread", call(workers=1))])


def thread_scaling(seed: int) -> Iterator[Case]:
    calls = {name: partial(bank_call, layer) for name, (layer, _) in WELL_KNOWN.items()}
    calls["One image"] = partial(bank_call, Layer((1, 3, 200, 200), 400, 8, "sigmoid", "mean", 19))
    calls["One image, one 31x31 kernel"] = partial(filter_call, (2048, 2048), 31)
    for name, call in calls.items():
        yield Case(name, partial(threads_trial, call), target=1.8)


def size_trial(small: partial[Setup], large: partial[Setup], threads: int) -> Trial:
    def ten_times() -> Call:
        call = small()()
        return lambda: [call() for _ in range(10)]

    return Trial({"one large call": Way(large())}, [("ten small calls", ten_times)])


def size_scaling(seed: int) -> Iterator[Case]:
    for name in ("Headline", "LeNet C1", "VGG", "Gabor bank"):
        layer = WELL_KNOWN[name][0]
        images, channels, height, width = layer.batch
        taller = 10 * (height + 2 * layer.padding - layer.kernel + 1) + layer.kernel - 1 - 2 * layer.padding
        batches = {
            "images": (10 * images, channels, height, width),
            "pixels": (images, channels, taller, width),
        }
        for what, batch in batches.items():
            calls = partial(bank_call, layer), partial(bank_call, replace(layer, batch=batch))
            yield Case(f"{name}, ten times the {what}", partial(size_trial, *calls), target=10 / 11)
    for size in (7, 63):
        calls = partial(filter_call, (1024, 1024), size), partial(filter_call, (3238, 3238), size)
        yield Case(
            f"One {size}x{size} kernel, ten times the pixels", partial(size_trial, *calls), target=10 / 11
        )


def tiny_trial(name: str, threads: int) -> Trial:
    x, weight = np.ones((1, 1, 8, 8), np.float32), np.ones((2, 1, 3, 3), np.float32)
    arguments = (x, 2) if "pool" in name else (x, weight)
    ours = ready(fc.FilterBank(weight), x) if name == "FilterBank" else ready(getattr(fc, name), *arguments)
    if not installed("torch"):
        return Trial({name: Way(ours)})
    import torch

    function = getattr(torch.nn.functional, "conv2d" if name == "FilterBank" else name)
    other = 2 if "pool" in name else torch.from_numpy(weight)
    return Trial({name: Way(ours)}, [("torch", ready(lambda: function(torch.from_numpy(x), other).numpy()))])


def tiny_calls(seed: int) -> Iterator[Case]:
    for name in ("FilterBank", "conv2d", "max_pool2d", "avg_pool2d"):
        yield Case(name, partial(tiny_trial, name), "1x1x8x8", time_limit=10e-6)


SUITES = [
    Suite("planner", "The planner against the best forced algorithm", planner, (1,), has_peers=False),
    Suite("threads", "Two threads against one", thread_scaling, (2,), has_peers=False),
    Suite("size", "Ten times the size", size_scaling, (1,), has_peers=False),
    Suite("tiny", "Tiny calls", tiny_calls, (2,)),
]
