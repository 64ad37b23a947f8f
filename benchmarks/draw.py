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


def layers_like_the_headline(seed: int, count: int = 8) -> list[Layer]:
    return _draw(seed, count, _like_the_headline, least=1500)


def any_layers(seed: int, count: int = 24) -> list[Layer]:
    return _draw(seed, count, _any_layer, least=50)
