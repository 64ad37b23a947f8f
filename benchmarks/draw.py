"""Layers drawn from a seed, so that a result does not rest on shapes that the kernels were tuned to."""

import math
import random
from collections.abc import Callable
from dataclasses import replace

from benchmarks.layer import Layer

LARGEST_MAPS = 12e6  # values before pooling; with the limit on work, this keeps a peer's call under 50 ms


def _spread(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _draw(seed: int, count: int, one_image: Callable[[random.Random], Layer], least: int) -> list[Layer]:
    """Layers whose batch brings them to between `least` and 3,000 million operations."""
    rng, layers = random.Random(seed), []
    while len(layers) < count:
        layer, work = one_image(rng), _spread(rng, least, 3000) * 1e6
        if min(layer.maps) < (layer.pool_size or 1) or layer.flops > 4e9 or layer.outputs > LARGEST_MAPS:
            continue
        largest = max(layer.outputs, math.prod(layer.batch))
        images = min(work / layer.flops, LARGEST_MAPS / largest, 256)
        layers.append(replace(layer, batch=(2 ** int(math.log2(max(images, 1))), *layer.batch[1:])))
    return layers


def _like_the_headline(rng: random.Random) -> Layer:
    batch = (1, rng.randint(1, 6), _spread(rng, 32, 160), _spread(rng, 32, 160))
    filters = _spread(rng, 50, 600) | 1  # fills no whole vector
    return Layer(batch, filters, rng.randint(7, 12), "sigmoid", "mean", rng.randint(8, 24))


def _any_layer(rng: random.Random) -> Layer:
    kind = rng.choices(["image", "deep", "grouped", "depthwise"], [8, 8, 1, 2])[0]
    if kind == "image":
        channels, filters = rng.choice([1, 1, 2, 3, 3, 3, 4, 6]), _spread(rng, 2, 1024)
        kernel, size = _spread(rng, 3, 15), _spread(rng, 20, 384)
    else:
        channels, filters = (rng.choice([1, 8, 8]) * _spread(rng, 8, 48) for _ in range(2))
        kernel, size = rng.choice([1, 3, 3, 3, 3, 5, 5, 7]), _spread(rng, 7, 112)
    groups = 1
    if kind == "grouped":
        groups = rng.choice([2, 4, 8])
        channels, filters = channels // groups * groups, filters // groups * groups
    if kind == "depthwise":
        groups, filters, kernel = channels, channels, max(kernel, 3)
    stride, dilation = rng.choices([(1, 1), (2, 1), (1, 2)], [7, 2, kernel > 1])[0]
    pool = rng.choice([None, None, "max", "mean"])
    return Layer(
        (1, channels, size, rng.choice([size, _spread(rng, size * 2 // 3, size * 3 // 2)])),
        filters,
        kernel,
        rng.choice([None, "relu", "relu", "sigmoid", "tanh"]),
        pool,
        rng.choice([2, 2, 3, 4, 8]) if pool else None,
        stride=stride,
        padding=rng.choice([0, dilation * (kernel // 2)]),
        dilation=dilation,
        groups=groups,
    )


def _without_favour(rng: random.Random) -> Layer:
    """Each setting is drawn on its own, and sizes are even on a logarithmic scale."""
    axes = rng.choices([1, 2, 3], [15, 70, 15])[0]
    channels, filters, groups = _spread(rng, 1, 512), _spread(rng, 1, 512), 1
    kind = rng.choices(["dense", "grouped", "depthwise"], [65, 15, 20])[0]
    if kind == "grouped":
        groups = rng.choice([2, 3, 4, 8, 16, 32])
        channels, filters = (groups * max(1, count // groups) for count in (channels, filters))
    if kind == "depthwise":
        groups, filters = channels, channels * rng.choice([1, 1, 1, 2])
    lengths = [
        [1, 2, 3, 3, 4, 5, 7, 9, 15, 31, 64],
        [1, 1, 2, 3, 3, 3, 3, 4, 5, 5, 7, 11],
        [1, 2, 3, 3, 3, 5],
    ]
    taps = [rng.choice(lengths[axes - 1]) for _ in range(axes)]
    taps = taps if rng.random() < 0.15 else taps[:1] * axes
    dilation = _spread(rng, 2, 36) if rng.random() < 0.25 and max(taps) > 1 else 1
    padding = [rng.random() < 0.6] * axes
    padding = [padded * dilation * (length // 2) for padded, length in zip(padding, taps, strict=True)]
    side = _spread(rng, *[(32, 32_000), (7, 300), (6, 64)][axes - 1])
    sides = (
        [side] * axes if rng.random() < 0.5 else [_spread(rng, side * 2 // 3, side * 3 // 2) for _ in taps]
    )
    return Layer(
        (rng.choice([1, 1, 2, 4, 8, 16, 32]), channels, *sides),
        filters,
        tuple(taps),
        stride=rng.choices([1, 2, 3, 4], [60, 25, 7, 8])[0],
        padding=padding[0] if len(set(padding)) == 1 else tuple(padding),
        dilation=dilation,
        groups=groups,
    )


def _fits(layer: Layer, least: float = 1e6) -> bool:
    """Neither so small that only the call's overhead shows, nor so large that hundreds take too long."""
    largest = max(layer.outputs, math.prod(layer.batch))
    return min(layer.maps) > 0 and least <= layer.flops <= 4e9 and largest <= LARGEST_MAPS


def plain_layers(seed: int, count: int = 500) -> list[tuple[Layer, bool]]:
    """Convolutions of one to three axes, each with whether its channels come last."""
    rng, layers = random.Random(seed), {}
    while len(layers) < count:
        if _fits(layer := _without_favour(rng)):
            layers[layer] = rng.random() < 0.5
    return list(layers.items())


def deep_layers(seed: int, axes: int, count: int) -> list[Layer]:
    """Padded kernels of 3 taps a side, over many channels."""
    rng, layers = random.Random(seed), []
    (least, most), sides = {2: ((64, 512), (7, 112)), 3: ((32, 128), (12, 48))}[axes]
    while len(layers) < count:
        channels = 16 * _spread(rng, least // 16, most // 16)
        batch = (rng.choice([1, 1, 4] if axes == 2 else [1]), channels, *[_spread(rng, *sides)] * axes)
        layer = Layer(batch, min(most, channels * rng.choice([1, 1, 2])), 3, "relu", padding=1)
        layers += [layer] * (1e8 <= layer.flops <= 4e9 * (axes - 1) and layer not in layers)
    return layers


def depthwise_and_strided_layers(seed: int, count: int = 10) -> list[Layer]:
    rng, layers = random.Random(seed), []
    while len(layers) < count:
        channels, depthwise = 8 * _spread(rng, 2, 64), len(layers) % 2 == 0
        batch = (rng.choice([2, 8, 32]), channels, *[_spread(rng, 7, 112)] * 2)
        kernel = rng.choice([3, 3, 5, 7] if depthwise else [1, 1, 2, 3, 3])
        filters, groups = (channels, channels) if depthwise else (8 * _spread(rng, 2, 64), 1)
        stride = rng.choice([1, 2] if depthwise else [2, 2, 2, 3])
        layer = Layer(batch, filters, kernel, stride=stride, padding=(kernel - 1) // 2, groups=groups)
        layers += [layer] * _fits(layer, least=5e6)
    return layers


def pools(seed: int, count: int = 8) -> list[tuple[tuple[int, ...], int, int, int]]:
    """Inputs, each with a window, a stride and padding."""
    rng, drawn = random.Random(seed), []
    while len(drawn) < count:
        shape = (rng.choice([1, 8, 32]), _spread(rng, 3, 512), *[_spread(rng, 7, 160)] * 2)
        size, stride = rng.choice([(2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (3, 3), (4, 4), (5, 1), (5, 3)])
        padding = rng.choice([0, size // 2]) if stride < size else 0
        drawn += [(shape, size, stride, padding)] * (5e4 <= math.prod(shape) <= 5e6)
    return drawn


def layers_like_the_headline(seed: int, count: int = 8) -> list[Layer]:
    return _draw(seed, count, _like_the_headline, least=1500)


def any_layers(seed: int, count: int = 24) -> list[Layer]:
    return _draw(seed, count, _any_layer, least=50)
