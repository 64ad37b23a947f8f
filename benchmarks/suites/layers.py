"""Layers beside torch, ONNX Runtime, OpenVINO and ncnn: well-known ones, and shapes drawn from a seed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

import fastconv as fc
from benchmarks.case import Call, Case, Suite, Trial, Way, installed, ready
from benchmarks.draw import any_layers, deep_layers, layers_like_the_headline, plain_layers
from benchmarks.layer import Layer, channels_last, channels_last_view
from benchmarks.peers.layers import (
    layer_peers,
    ncnn_peers,
    scipy_layer,
    torch_in_the_same_layout,
    torch_peers,
)

HEADLINE = Layer((16, 3, 64, 64), 400, 8, "sigmoid", "mean", 19)
WELL_KNOWN = {  # each with its target
    "Headline": (HEADLINE, 5.3),
    "Headline, float64": (replace(HEADLINE, batch=(8, 3, 64, 64), dtype="float64"), 10.5),
    "Headline, unpooled": (Layer((8, 3, 64, 64), 400, 8, "sigmoid"), 2),
    "Coates-Ng": (Layer((16, 3, 32, 32), 1600, 6, "relu", "mean", 13), 2.5),
    "Satellite (MOSAIKS)": (Layer((2, 3, 256, 256), 1024, 3, "relu", "mean", pool_grid=1), 2.5),
    "LeNet C1": (Layer((256, 1, 32, 32), 6, 5, "tanh", "mean", 2), 4),
    "LeNet C3": (Layer((256, 6, 14, 14), 16, 5, "tanh", "mean", 2), 1.5),
    "Gabor bank": (Layer((1, 1, 512, 512), 40, 15), 3),
    "VGG": (Layer((8, 64, 56, 56), 64, 3, "relu", padding=1), 2),
    "ResNet": (Layer((8, 256, 14, 14), 256, 3, "relu", padding=1), 2),
    "AlexNet 2": (Layer((8, 64, 27, 27), 192, 5, "relu", padding=2), 2.5),
    "Stem": (Layer((8, 3, 224, 224), 64, 7, "relu", stride=2, padding=3), 1),
    "Pointwise": (Layer((8, 256, 56, 56), 64, 1, "relu"), 1),
}
IN_THE_FIELD = {  # each with the way in that its users take
    "Satellite, 3 bands": (Layer((1, 3, 104, 97), 2000, 3, "split_relu", "mean", pool_grid=1), "uint8"),
    "Satellite, 6 bands": (Layer((1, 6, 93, 110), 512, 4, "split_relu", "mean", pool_grid=1), "int16"),
    "Galaxies": (Layer((32, 3, 15, 15), 3000, 5, "split_relu", "sum", pool_grid=2, normalize=0.01), "NHWC"),
    "PCANet 5x5": (Layer((1000, 1, 28, 28), 8, 5, padding=2), "FilterBank"),
    "PCANet 7x7": (Layer((1000, 1, 28, 28), 8, 7, padding=3), "FilterBank"),
    "Course, strided": (Layer((100, 3, 31, 31), 25, 3, stride=2, padding=1, dtype="float64"), "conv2d"),
    "Course, pooled": (Layer((50, 3, 32, 32), 32, 7, "relu", "max", 2, padding=3, dtype="float64"), "conv2d"),
    "Depthwise 3x3": (Layer((8, 144, 56, 56), 144, 3, "relu", padding=1, groups=144), "FilterBank"),
    "Depthwise 3x3, strided": (Layer((8, 96, 112, 112), 96, 3, stride=2, padding=1, groups=96), "FilterBank"),
    "Depthwise 7x7": (Layer((8, 192, 28, 28), 192, 7, padding=3, groups=192), "FilterBank"),
    "Depthwise 7x7, strided": (Layer((8, 96, 56, 56), 96, 7, stride=2, padding=3, groups=96), "FilterBank"),
    "Grouped": (Layer((8, 256, 28, 28), 256, 3, "relu", padding=1, groups=32), "FilterBank"),
    "Dilated": (Layer((2, 128, 33, 33), 128, 3, "relu", padding=4, dilation=4), "FilterBank"),
}
DEEP = [  # channels and side, as in VGG and ResNet
    Layer((images, channels, side, side), channels, 3, "relu", padding=1)
    for channels, side in ((64, 56), (128, 28), (256, 14), (512, 7))
    for images in (1, 8)
]
VOLUMES = [
    Layer((1, width, *[side] * 3), width, 3, "relu", padding=1)
    for width, side in ((32, 48), (64, 32), (128, 16))
]
HELD_TO_AVX2 = {
    "FASTCONV_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def trial(layer: Layer, ways: tuple[str, ...], threads: int, with_scipy: bool = False) -> Trial:
    """The peers always get float images in their best layout, whichever way into fastconv is timed."""
    arrays = x, weight, bias = layer.data()

    def bank(images: np.ndarray, filters: np.ndarray, layout: str = "NCHW", **changes: float) -> Call:
        prepared = fc.FilterBank(filters, bias, layout=layout, **layer.options | changes)
        if layout == "NHWC":
            return lambda: prepared(images).transpose(0, 3, 1, 2)
        return lambda: prepared(images)

    def way(name: str) -> Way:
        if name == "conv2d":  # only torch also takes its filters unprepared
            return Way(ready(fc.conv2d, x, weight, bias, **layer.options), rivals=("torch",))
        if name == "NHWC":
            return Way(partial(bank, channels_last(x), weight, name))
        if name in ("uint8", "int16"):
            pixels = np.rint(x * 255).astype(name)
            if layer.normalize:
                return Way(partial(bank, pixels, weight, normalize=layer.normalize * 255**2))
            return Way(partial(bank, pixels, weight / 255))
        return Way(partial(bank, x, weight))

    error = layer.error(x, weight, bias)
    peers = layer_peers(layer, arrays, threads)
    if with_scipy and threads == 1 and installed("scipy"):
        peers = chain(peers, [("scipy.signal", partial(scipy_layer, layer, arrays))])
    return Trial(
        {name: way(name) for name in ways}, peers, error, 1e-3 if layer.dtype == "float32" else 1e-11
    )


def bank_trial(layer: Layer, threads: int) -> Trial:
    """Against the peer to beat: ncnn on images, and torch on volumes."""
    arrays = x, weight, bias = layer.data()
    peers = ncnn_peers(layer, arrays, threads) if layer.axes == 2 else torch_peers(layer, arrays, len(x))
    ours = Way(lambda: partial(fc.FilterBank(weight, bias, **layer.options), x))
    return Trial({"FilterBank": ours}, peers, layer.error(*arrays), 1e-3)


def banks(layers: list[Layer], target: float) -> list[Case]:
    return [
        Case(str(one), partial(bank_trial, one), target=target, flops=one.flops)
        for one in dict.fromkeys(layers)
    ]


def plain_trial(layer: Layer, last: bool, threads: int) -> Trial:
    """conv1d, conv2d or conv3d against torch's function of that name, both with unprepared filters."""
    x, weight, bias = layer.data()
    # Both read the same memory: where an array starts in a cache line can change a time by a third.
    arrays = channels_last_view(x) if last else x, weight, bias
    name, options = f"conv{layer.axes}d", layer.options | {"layout": "NHWC" if last else "NCHW"}
    call = partial(getattr(fc, name), np.moveaxis(arrays[0], 1, -1) if last else x, weight, bias, **options)
    order = (0, layer.axes + 1, *range(1, layer.axes + 1))
    ours = Way(lambda: (lambda: call().transpose(order)) if last else call)
    return Trial({name: ours}, torch_in_the_same_layout(layer, arrays, last), layer.error(*arrays), 1e-3)


def drawn(seed: int) -> Iterator[Case]:
    for layer, last in plain_layers(seed):
        depthwise = layer.groups == layer.batch[1] > 1
        kinds = {
            f"{layer.axes}-D": True,
            "channels last" if last else "channels first": True,
            "depthwise" if depthwise else "grouped": layer.groups > 1,
            "strided": layer.stride > 1,
            "dilated": layer.dilation > 1,
            "pointwise": max(layer.taps) == 1,
        }
        name, build = f"{layer}{', channels last' * last}", partial(plain_trial, layer, last)
        yield Case(name, build, target=0.8, flops=layer.flops, kinds=tuple(filter(kinds.get, kinds)))


def case(
    layer: Layer,
    target: float | None,
    name: str = "",
    ways: tuple[str, ...] = ("FilterBank",),
    **options: bool,
) -> Case:
    build = partial(trial, layer, ways, **options)
    return Case(name or str(layer), build, str(layer) if name else "", target, flops=layer.flops)


def well_known(seed: int) -> Iterator[Case]:
    for name, (layer, target) in WELL_KNOWN.items():
        yield case(layer, target, name, with_scipy=layer == HEADLINE)


def ways_in(seed: int) -> Iterator[Case]:
    for name in ("Headline", "LeNet C1", "Gabor bank", "VGG", "ResNet"):
        yield case(WELL_KNOWN[name][0], 1, name, ("conv2d", "NHWC", "uint8"))


SUITES = [
    Suite("layers", "Well-known layers", well_known),
    Suite(
        "drawn",
        "500 drawn convolutions against torch in the same layout",
        drawn,
        mean_target=2.5,
        losing_target=0.03,
        effort=0.2,
        shows_memory=False,
    ),
    Suite(
        "deep",
        "Deep 3x3 banks against ncnn",
        lambda seed: banks(DEEP + deep_layers(seed, 2, 8), 1),
        mean_target=1.4,
    ),
    Suite("deep-3d", "3x3x3 banks against torch", lambda seed: banks(VOLUMES + deep_layers(seed, 3, 4), 3.5)),
    Suite(
        "similar",
        "Drawn layers like the headline",
        lambda seed: [case(layer, 3) for layer in layers_like_the_headline(seed)],
    ),
    Suite(
        "random",
        "Drawn layers with activations and pooling",
        lambda seed: [case(layer, 0.95) for layer in any_layers(seed)],
        mean_target=2,
    ),
    Suite(
        "field",
        "Layers from other fields",
        lambda seed: [case(layer, 1, name, (way,)) for name, (layer, way) in IN_THE_FIELD.items()],
    ),
    Suite("ways", "Unprepared filters, channels last and uint8", ways_in),
    Suite(
        "avx2",
        "Well-known layers, everyone held to AVX2",
        lambda seed: [case(layer, min(goal, 1.5), name) for name, (layer, goal) in WELL_KNOWN.items()],
        threads=(1,),
        mean_target=1.5,
        environment=HELD_TO_AVX2,
    ),
]
