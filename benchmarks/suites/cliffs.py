"""Inputs on which a fast library can fall far behind an ordinary one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.case import Call, Case, Suite, Trial, Way, error_against, installed, ready
from benchmarks.layer import Layer
from benchmarks.peers.layers import torch_in_the_same_layout
from benchmarks.suites.layers import plain_trial
from benchmarks.suites.torch_models import in_layout, model_and_input

Operands = tuple[np.ndarray, np.ndarray]
LAYERS = {  # each with whether the channels come last
    "Most taps over padding": (Layer((1, 2048, 33, 33), 256, 3, padding=18, dilation=18), True),
    "Depthwise, small maps": (Layer((32, 512, 14, 14), 512, 3, stride=2, padding=1, groups=512), True),
    "Long, thin and strided": (Layer((2, 16, 4, 31481), 16, 3, stride=4, groups=2), True),
    "Pointwise to two channels": (Layer((1, 64, 256, 256), 2, 1), False),
    "Pointwise to two channels, channels last": (Layer((1, 64, 256, 256), 2, 1), True),
}


def counts(rng: np.random.Generator) -> Operands:
    blur = np.exp(-np.add.outer(*[np.arange(-63, 64) ** 2] * 2) / 800)
    return rng.poisson(0.1, (1024, 1024)) + 1e-12, blur / blur.sum()


def complex_bank(rng: np.random.Generator) -> Operands:
    x, bank = (
        rng.standard_normal((*shape, 2)).view(complex)[..., 0] for shape in [(16, 1, 10_000), (1, 30, 501)]
    )
    return x, bank


TRANSFORMS: dict[str, tuple[str, Callable[[np.random.Generator], Operands], dict[str, Any]]] = {
    "1024x1024 counts above 1e-12 by 127x127": ("fftconvolve", counts, {"mode": "same"}),
    "1024x1024 float32 near 1e31 by 255x255": (
        "fftconvolve",
        lambda rng: ((1 + rng.random((1024, 1024), "f")) * 1e31, rng.random((255, 255), "f") / 255**2),
        {"mode": "same"},
    ),
    "480,000 16-bit samples in int64, with themselves": (
        "correlate",
        lambda rng: (rng.integers(-(2**15), 2**15, 480_000),) * 2,
        {},
    ),
    "8x8x8x8x8 by 8x8x8x8x8": ("fftconvolve", lambda rng: tuple(rng.random((2, *[8] * 5))), {}),
    "Complex 16x1x10000 by 1x30x501": ("fftconvolve", complex_bank, {"axes": 2}),
}


def transform_trial(name: str, make: Callable[..., Operands], options: dict[str, Any], threads: int) -> Trial:
    from scipy import signal

    operands, theirs = make(np.random.default_rng(0)), getattr(signal, name)
    truth = theirs(*(array.astype(np.result_type(array, float)) for array in operands), **options)
    ours = Way(ready(getattr(fc.signal, name), *operands, **options))
    return Trial({name: ours}, [("SciPy", ready(theirs, *operands, **options))], error_against(truth))


def missing_values_trial(threads: int) -> Trial:
    layer = Layer((8, 64, 56, 56), 64, 3, padding=1)
    x, weight, bias = layer.data()
    x[np.random.default_rng(0).random(x.shape) < 0.3] = np.nan
    ours = Way(ready(fc.conv2d, x, weight, bias, **layer.options))
    peers = torch_in_the_same_layout(layer, (x, weight, bias), False)
    return Trial({"conv2d": ours}, peers, layer.error(x, weight, bias))


def shapes_trial(
    ours: Callable, peer: str, theirs: Callable, shapes: list[tuple[int, ...]], dtype: str
) -> Trial:
    """One call for each shape. There are more shapes than either library remembers."""
    rng = np.random.default_rng(0)
    values = rng.random(max(map(np.prod, shapes)), dtype)
    arrays = [values[: np.prod(shapes[i])].reshape(shapes[i]) for i in rng.permutation(len(shapes))]

    def on_each(function: Callable) -> Any:
        for x in arrays:
            result = function(x)
        return result

    error = error_against(theirs(arrays[-1].astype(float)))
    return Trial({"each shape": Way(ready(on_each, ours))}, [(peer, ready(on_each, theirs))], error)


def layer_shapes_trial(threads: int) -> Trial:
    import torch

    weight = np.random.default_rng(0).standard_normal((16, 3, 3, 3), "f")
    weights = {np.dtype(dtype): torch.from_numpy(weight.astype(dtype)) for dtype in "fd"}
    shapes = [(1, 3, height, width) for height in range(20, 101, 2) for width in range(20, 101, 2)]

    def theirs(x: np.ndarray) -> np.ndarray:
        return torch.nn.functional.conv2d(torch.from_numpy(x), weights[x.dtype]).numpy()

    return shapes_trial(lambda x: fc.conv2d(x, weight), "torch", theirs, shapes, "f")


def whole_map_trial(threads: int) -> Trial:
    import torch

    def theirs(x: np.ndarray) -> np.ndarray:
        return torch.nn.functional.avg_pool2d(torch.from_numpy(x), x.shape[2:]).numpy()

    shapes = [(1, 16, height, width) for height in range(4, 45) for width in range(4, 45)]
    return shapes_trial(lambda x: fc.avg_pool2d(x, x.shape[2:]), "torch", theirs, shapes, "f")


def filter_shapes_trial(
    name: str, taps: tuple[int, ...], shapes: list[tuple[int, ...]], threads: int
) -> Trial:
    from scipy import ndimage

    kernel = np.random.default_rng(0).standard_normal(taps)
    ours, theirs = (partial(getattr(module, name), weights=kernel) for module in (fc.ndimage, ndimage))
    return shapes_trial(ours, "SciPy", theirs, shapes, "d")


def resnet_on_banks(model: Any, x: np.ndarray, product: Callable) -> Call:
    from torch.nn.utils import fuse_conv_bn_eval

    def bank(convolution: Any, norm: Any, **options: Any) -> fc.FilterBank:
        fused = fuse_conv_bn_eval(convolution, norm)
        arrays = (tensor.detach().numpy() for tensor in (fused.weight, fused.bias))
        return fc.FilterBank(*arrays, stride=fused.stride, padding=fused.padding, **options)

    stem, head = (
        bank(model.conv1, model.bn1, activation="relu"),
        (model.fc.weight.numpy(), model.fc.bias.numpy()),
    )
    blocks = [
        (
            bank(block.conv1, block.bn1, activation="relu"),
            bank(block.conv2, block.bn2),
            bank(*block.downsample) if block.conv1.stride[0] > 1 else np.asarray,
        )
        for stage in (model.layer1, model.layer2, model.layer3, model.layer4)
        for block in stage
    ]

    def forward() -> np.ndarray:
        maps = fc.max_pool2d(stem(x), 3, 2, 1)
        for first, second, shortcut in blocks:
            y = second(first(maps))
            y += shortcut(maps)
            maps = np.maximum(y, 0, out=y)
        return product(maps.mean(axis=(2, 3)), head[0].T) + head[1]

    return forward


def spinning_trial(threads: int) -> Trial:
    """NumPy's product leaves its workers spinning. The floor does that product without them."""
    model, x = model_and_input("ResNet-18", 1)
    ours = Way(partial(resnet_on_banks, model, x.numpy(), np.matmul))
    peers = [("torch", partial(in_layout, model, x, last)) for last in (True, False)]
    floor = resnet_on_banks(model, x.numpy(), partial(np.einsum, "ij,jk"))
    return Trial({"FilterBank": ours}, peers, error_against(model(x)), floor=floor)


def cases(seed: int) -> Iterator[Case]:
    for name, (layer, last) in LAYERS.items():
        yield Case(name, partial(plain_trial, layer, last), f"{layer}{', channels last' * last}")
    yield Case("64 3x3 filters, 30 % NaN", missing_values_trial, "8x64x56x56")
    for name, call in TRANSFORMS.items():
        yield Case(name, partial(transform_trial, *call), call[0])
    crops = [(height, width) for height in range(8, 60) for width in range(8, 99)]
    for name, taps, shapes, sides in [
        ("convolve", (3, 3), crops, "3x3, sides 8 to 98"),
        ("convolve1d", (9,), [(length,) for length in range(200, 3001)], "9 taps, 200 to 3,000 samples"),
    ]:
        build = partial(filter_shapes_trial, name, taps, shapes)
        yield Case(f"ndimage.{name} on {len(shapes):,} shapes", build, sides)
    if installed("torch"):
        yield Case("conv2d on 1,681 shapes", layer_shapes_trial, "3 to 16 channels, 3x3, sides 20 to 100")
        yield Case("avg_pool2d of whole maps on 1,681 shapes", whole_map_trial, "16 channels, sides 4 to 44")
        yield Case("ResNet-18 on banks, with NumPy's product for its head", spinning_trial, "1x3x224x224")


SUITES = [
    Suite(
        "cliffs", "Awkward shapes and values", lambda seed: [replace(case, target=1) for case in cases(seed)]
    )
]
