"""A layer in torch, ONNX Runtime, OpenVINO, ncnn and SciPy. Every call returns the NCHW result."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.case import Call, Setup, installed
from benchmarks.layer import THRESHOLD, Layer, channels_last_view
from benchmarks.peers import ncnn_nets
from benchmarks.peers.graphs import Engine, Graph, engines

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]


def chunk_sizes(images: int) -> list[int]:
    """Ways to split a batch evenly, into at most 32 steps."""
    divisors = [size for size in range(1, images + 1) if images % size == 0 and images // size <= 32]
    wanted = (images, 8, 2, 1) if images <= 4 else (images, 8, 2)
    return sorted({min(divisors, key=lambda size: abs(size - near)) for near in wanted})


def _normalizing_filters(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Filters that ignore a patch's mean, and the one that takes it."""
    means = weight.mean(axis=tuple(range(1, weight.ndim)), keepdims=True)
    return weight - means, np.full_like(weight[:1], 1 / weight[0].size)


def torch_layer(layer: Layer, arrays: Arrays, chunk: int, channels_last: bool) -> Call:
    import torch
    from torch.nn import functional

    def tensor(array: np.ndarray) -> torch.Tensor:
        last = torch.channels_last if layer.axes == 2 else torch.channels_last_3d
        order = last if channels_last else torch.contiguous_format
        return torch.from_numpy(array).contiguous(memory_format=order)

    centred, box = map(tensor, _normalizing_filters(arrays[1])) if layer.normalize else (None, None)
    images, weight, bias = tensor(arrays[0]), tensor(arrays[1]), torch.from_numpy(arrays[2])
    convolve = partial(getattr(functional, f"conv{layer.axes}d"), **layer.geometry)
    pool = {
        None: lambda z: z,
        "max": partial(functional.max_pool2d, kernel_size=layer.window, ceil_mode=bool(layer.pool_grid)),
        "mean": partial(functional.avg_pool2d, kernel_size=layer.window, ceil_mode=bool(layer.pool_grid)),
        "sum": partial(functional.avg_pool2d, kernel_size=layer.window, ceil_mode=True, divisor_override=1),
    }[layer.pool]
    if (layer.pool, layer.pool_grid) == ("mean", 1):
        pool = partial(torch.mean, dim=(2, 3), keepdim=True)

    def step(x: torch.Tensor) -> torch.Tensor:
        if layer.normalize:
            scale = (convolve(x * x, box) - convolve(x, box) ** 2 + layer.normalize).rsqrt_()
            z = convolve(x, centred).mul_(scale).add_(bias[:, None, None])
        else:
            z = convolve(x, weight, bias)
        if layer.activation == "split_relu":
            return torch.cat([pool((z - THRESHOLD).relu_()), pool(z.neg_().sub_(THRESHOLD).relu_())], 1)
        return pool(getattr(z, f"{layer.activation}_")() if layer.activation else z)

    def run() -> np.ndarray:
        with torch.inference_mode():
            whole = chunk == len(images)
            return (step(images) if whole else torch.cat([step(x) for x in images.split(chunk)])).numpy()

    return run


def torch_in_the_same_layout(layer: Layer, arrays: Arrays, last: bool) -> Iterator[tuple[str, Setup]]:
    """One plain call, on the very input that fastconv reads. Its filters may lie either way."""
    if not installed("torch"):
        return
    import torch

    def setup(filters_last: bool, as_image: bool) -> Call:
        x, weight, bias = arrays
        weight = channels_last_view(weight) if filters_last else weight
        x, weight, bias = map(torch.from_numpy, (x, weight, bias))
        if as_image:  # conv1d would first copy the signal to channels first
            order, geometry = torch.channels_last, layer.geometry | {"padding": (0, layer.padding)}
            x, weight = (tensor.unsqueeze(2).contiguous(memory_format=order) for tensor in (x, weight))
            return lambda: torch.nn.functional.conv2d(x, weight, bias, **geometry).numpy()[:, :, 0]
        convolve, geometry = getattr(torch.nn.functional, f"conv{layer.axes}d"), layer.geometry
        return lambda: convolve(x, weight, bias, **geometry).numpy()

    yield "torch", partial(setup, False, False)
    if last:
        yield "torch", partial(setup, True, layer.axes == 1)


def torch_peers(layer: Layer, arrays: Arrays, chunk: int) -> Iterator[tuple[str, Setup]]:
    if installed("torch"):
        import torch  # noqa: F401  it is then held to the thread count

        for channels_last in (True, False):
            yield "torch", partial(torch_layer, layer, arrays, chunk, channels_last)


def ncnn_peers(layer: Layer, arrays: Arrays, threads: int) -> Iterator[tuple[str, Setup]]:
    return (("ncnn", setup) for setup in ncnn_nets.layer_setups(layer, arrays, threads))


def _layer_graph(layer: Layer, weight: np.ndarray, bias: np.ndarray) -> Graph:
    graph = Graph()
    add = graph.add
    geometry = {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4, "dilations": [layer.dilation] * 2}
    convolve = partial(add, "Conv", group=layer.groups, **geometry)

    def pool(z: str) -> str:
        if not layer.pool:
            return z
        window, grid = layer.window, layer.pool_grid or 0
        overhang = [max(0, grid * size - maps) for size, maps in zip(window, layer.maps, strict=True)]
        attributes = {"kernel_shape": window, "strides": window, "pads": [0, 0, *overhang]}
        if layer.pool == "max":
            return add("MaxPool", z, **attributes)
        mean = add("AveragePool", z, count_include_pad=int(layer.pool == "sum"), **attributes)
        return add("Mul", mean, math.prod(window)) if layer.pool == "sum" else mean

    if layer.normalize:
        centred, box = _normalizing_filters(weight)
        mean = convolve("x", box)
        variance = add("Sub", convolve(add("Mul", "x", "x"), box), add("Mul", mean, mean))
        scale = add("Div", 1, add("Sqrt", add("Add", variance, layer.normalize)))
        z = add("Add", add("Mul", convolve("x", centred), scale), bias[:, None, None])
    else:
        z = convolve("x", weight, bias)
    if layer.activation == "split_relu":
        halves = [add("Sub", z, THRESHOLD), add("Sub", -THRESHOLD, z)]
        add("Concat", *(pool(add("Relu", half)) for half in halves), axis=1)
    else:
        pool(add(layer.activation.capitalize(), z) if layer.activation else z)
    return graph


def graph_call(graph: Graph, engine: Engine, x: np.ndarray, chunk: int, threads: int) -> Call:
    step = engine(graph.model((chunk, *x.shape[1:])), threads, chunk == len(x))
    if chunk == len(x):
        return lambda: step(x)
    return lambda: np.concatenate([step(x[start : start + chunk]) for start in range(0, len(x), chunk)])


def scipy_layer(layer: Layer, arrays: Arrays) -> Call:
    """scipy.signal at its best: one FFT convolution an image, for all filters at once."""
    from scipy.signal import fftconvolve

    x, weight, bias = arrays
    flipped = weight[..., ::-1, ::-1]

    def features(image: np.ndarray) -> np.ndarray:
        z = fftconvolve(image[None], flipped, "valid", axes=(2, 3)).sum(axis=1) + bias[:, None, None]
        return layer.pooled(layer.activated(z))

    return lambda: np.stack([features(image) for image in x])


def layer_peers(layer: Layer, arrays: Arrays, threads: int) -> Iterator[tuple[str, Setup]]:
    x, weight, bias = arrays
    if layer.activation == "split_relu":
        # Twice the filters under a plain ReLU is more arithmetic, but the peers can fuse it.
        doubled = (x, np.concatenate([weight, -weight]), np.concatenate([bias, -bias]) - THRESHOLD)
        yield from layer_peers(replace(layer, filters=2 * layer.filters, activation="relu"), doubled, threads)
    held_to_avx2 = os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"
    for chunk in chunk_sizes(len(x)):
        for name, engine in engines(x.dtype, held_to_avx2):
            yield name, partial(graph_call, _layer_graph(layer, weight, bias), engine, x, chunk, threads)
        yield from torch_peers(layer, arrays, chunk)
    if not held_to_avx2:  # like ONNX Runtime, ncnn has no setting for that
        yield from ncnn_peers(layer, arrays, threads)
