"""Stand-alone pooling and block_reduce."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import fastconv as fc
from benchmarks.case import Call, Case, Setup, Suite, Trial, Way, error_against, installed, ready
from benchmarks.draw import pools
from benchmarks.layer import channels_last_view
from benchmarks.peers.graphs import Graph, engines
from benchmarks.peers.layers import graph_call
from benchmarks.timing import one_read

WINDOWS = [  # input, window, stride
    ((8, 400, 57, 57), 19, 19),
    ((8, 64, 112, 112), 2, 2),
    ((8, 64, 112, 112), 3, 2),
    ((1, 1, 4096, 4096), 4, 4),
    ((1, 16, 256, 256), 15, 1),
]
OTHER_WINDOWS = [  # the same, then the dtype and whether the channels come last
    ((64, 6, 28, 28), 2, 2, "float32", False),
    ((64, 16, 10, 10), 2, 2, "float32", False),
    ((8, 256, 13, 13), 3, 2, "float32", False),
    ((8, 192, 28, 28), 3, 1, "float32", False),
    ((8, 2048, 7, 7), 7, 7, "float32", False),
    ((8, 2048, 7, 7), 7, 7, "float32", True),
    ((8, 64, 112, 112), 3, 2, "float32", True),
    ((8, 64, 56, 56), 2, 2, "float64", False),
]
BLOCKS = [  # input, dtype, block, function
    ((8, 400, 57, 57), "float32", (1, 1, 19, 19), np.mean),
    ((8, 400, 57, 57), "float32", (1, 1, 19, 19), np.max),
    ((8, 64, 112, 112), "float32", (1, 1, 2, 2), np.mean),
    ((8, 64, 112, 112), "float32", (1, 1, 2, 2), np.max),
    ((4096, 4096), "float32", (4, 4), np.mean),
    ((4096, 4096), "float32", (4, 4), np.max),
    ((1024, 1024), "float64", (3, 3), np.sum),
    ((256, 256), "float64", (2, 2), np.min),
    ((64, 64), "float32", (2, 2), np.mean),
    ((1080, 1920, 3), "uint8", (2, 2, 1), np.max),
    ((4003, 4007), "float32", (10, 10), np.nanmean),
]


def times(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def pool_peers(
    x: np.ndarray, kind: str, window: int, stride: int, threads: int
) -> Iterator[tuple[str, Setup]]:
    is_global = x.shape[2:] == (window, window)
    for name, engine in engines(x.dtype):
        graph, operator = Graph(), "MaxPool" if kind == "max" else "AveragePool"
        if is_global:
            graph.add(f"Global{operator}", "x")
        else:
            graph.add(operator, "x", kernel_shape=[window] * 2, strides=[stride] * 2)
        yield name, partial(graph_call, graph, engine, x, len(x), threads)
    if installed("torch"):
        import torch

        def torch_pool(order: torch.memory_format, by_axes: bool) -> Call:
            pool = getattr(torch.nn.functional, f"{kind}_pool2d")
            images = torch.from_numpy(x).contiguous(memory_format=order)
            if by_axes:
                return lambda: (images.amax if kind == "max" else images.mean)((2, 3), keepdim=True).numpy()
            return lambda: pool(images, window, stride).numpy()

        torch.set_num_threads(threads)
        for order, by_axes in product((torch.channels_last, torch.contiguous_format), {False, is_global}):
            yield "torch", partial(torch_pool, order, by_axes)


def pool_trial(
    shape: tuple[int, ...], kind: str, window: int, stride: int, dtype: str, last: bool, threads: int
) -> Trial:
    x = np.random.default_rng(0).random(shape, np.float32).astype(dtype, copy=False)
    stored = channels_last_view(x) if last else x
    windows = sliding_window_view(x[-1, -1, :256].astype(float), (window, window))[::stride, ::stride]
    truth = (np.max if kind == "max" else np.mean)(windows, axis=(2, 3))
    ours = Way(ready(getattr(fc, f"{kind}_pool2d"), stored, window, stride))
    peers = list(pool_peers(x, kind, window, stride, threads))
    error = error_against(truth, (-1, -1, slice(len(truth))))
    return Trial({"pool2d": ours}, peers, error, floor=one_read(x, threads))


def pooling(seed: int) -> Iterator[Case]:
    rows = [(*row, "float32", False) for row in WINDOWS] + OTHER_WINDOWS
    rows += [(*row[:3], "float32", index % 2 == 1) for index, row in enumerate(pools(seed))]
    for (shape, window, stride, dtype, last), kind in product(rows, ("max", "avg")):
        name = f"{kind}_pool2d, {times(shape)}, window {window}, stride {stride}"
        name += ", channels last" * last + f", {dtype}" * (dtype != "float32")
        yield Case(name, partial(pool_trial, shape, kind, window, stride, dtype, last), target=2)


def block_trial(
    shape: tuple[int, ...], dtype: str, block: tuple[int, ...], function: Any, threads: int
) -> Trial:
    from skimage.measure import block_reduce

    image = (np.random.default_rng(0).random(shape, np.float32) * 255).astype(dtype, copy=False)
    if function is np.nanmean:
        image[image < 10] = np.nan
    error = error_against(block_reduce(image[: 4 * block[0]].astype(float), block, function), slice(4))
    peers = [("scikit-image", ready(block_reduce, image, block, function))]
    return Trial(
        {"block_reduce": Way(ready(fc.block_reduce, image, block, function))},
        peers,
        error,
        floor=one_read(image, threads),
    )


def blocks(seed: int) -> Iterator[Case]:
    for shape, dtype, block, function in BLOCKS if installed("skimage") else ():
        name = f"{function.__name__} of {times(block)} blocks, {times(shape)} {dtype}"
        yield Case(name, partial(block_trial, shape, dtype, block, function))


def volume_trial(block: tuple[int, int, int], threads: int) -> Trial:
    volume = np.random.default_rng(0).integers(0, 2**63, (64, 2048, 256)).view(np.uint8).T
    corner = volume[:64, :64].reshape(32, 2, 32, 2, -1, block[2]).mean(axis=(1, 3, 5))
    means = partial(ready, fc.block_reduce, volume, block, np.mean)
    ways = {
        "float64 means": Way(means()),
        "float32 means": Way(means(func_kwargs={"dtype": np.float32})),
        "uint8 means": Way(means(keep_dtype=True)),
    }
    peers = []
    if installed("tinybrain"):
        from tinybrain import downsample_with_averaging

        peers = [("tinybrain", ready(lambda: downsample_with_averaging(volume, block)[0]))]
    # tinybrain truncates its means to uint8, so the tolerance is one level.
    return Trial(
        ways, peers, error_against(corner, np.s_[:32, :32]), 1 / corner.max(), floor=one_read(volume, threads)
    )


def volumes(seed: int) -> Iterator[Case]:
    for block in ((2, 2, 1), (2, 2, 2)):
        yield Case(
            f"means of {times(block)}", partial(volume_trial, block), "2048x2048x64 uint8, Fortran order", 1
        )


SUITES = [
    Suite(
        "pooling",
        "Pooling against torch, ONNX Runtime and OpenVINO",
        pooling,
        mean_target=2,
        floor_target=1.5,
        effort=0.5,
    ),
    Suite("blocks", "block_reduce against scikit-image", blocks, (1,), mean_target=20),
    Suite("volumes", "block_reduce on a microscopy volume", volumes, (1,)),
]
