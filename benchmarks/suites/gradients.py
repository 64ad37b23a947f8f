"""Gradients of layers and of pooling, and transposed layers, beside torch in the better of its layouts."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.case import Call, Case, Suite, Trial, Way, error_against, installed, ready
from benchmarks.draw import depthwise_and_strided_layers, pools
from benchmarks.layer import Layer, channels_last, channels_last_view
from benchmarks.suites.layers import WELL_KNOWN

FEW_CHANNELS = 8
SAMPLE = 4  # the channels, filters and rows that are checked
MOBILE = [
    Layer((8, 144, 56, 56), 144, 3, padding=1, groups=144),
    Layer((8, 96, 112, 112), 96, 3, stride=2, padding=1, groups=96),
    Layer((32, 512, 14, 14), 512, 3, padding=1, groups=512),
    Layer((8, 192, 28, 28), 192, 7, padding=3, groups=192),
    Layer((8, 256, 56, 56), 512, 1, stride=2),
    Layer((8, 64, 56, 56), 128, 3, stride=2, padding=1),
]
DECODERS = [  # the convolutions whose transposes they are
    Layer((1, 256, 8, 8), 512, 4, stride=2, padding=1),
    Layer((16, 256, 8, 8), 512, 4, stride=2, padding=1),
    Layer((1, 128, 32, 32), 256, 4, stride=2, padding=1),
    Layer((8, 64, 64, 64), 128, 4, stride=2, padding=1),
    Layer((8, 3, 64, 64), 64, 4, stride=2, padding=1),
    Layer((1, 512, 28, 28), 1024, 2, stride=2),
    Layer((1, 128, 112, 112), 256, 2, stride=2),
    Layer((1, 512, 15, 15), 512, 3, stride=2, padding=1),
    Layer((1, 512, 7, 7), 512, 3, padding=1),
]
POOLS = [  # input, window, stride, padding
    ((64, 6, 28, 28), 2, 2, 0),
    ((8, 64, 112, 112), 2, 2, 0),
    ((8, 64, 112, 112), 3, 2, 0),
    ((8, 256, 13, 13), 3, 2, 0),
    ((8, 192, 28, 28), 3, 1, 1),
]


def tap_views(
    padded: np.ndarray, taps: int, maps: tuple[int, ...], stride: int, dilation: int = 1
) -> Iterator:
    """Each tap's row and column, with the pixels that it meets."""
    for i, j in np.ndindex(taps, taps):
        yield i, j, padded[..., i * dilation :: stride, j * dilation :: stride][..., : maps[0], : maps[1]]


def padded_float64(x: np.ndarray, padding: int, value: float = 0) -> np.ndarray:
    return np.pad(x.astype(float), [(0, 0)] * (x.ndim - 2) + [(padding, padding)] * 2, constant_values=value)


def layer_errors(layer: Layer, dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> list[Callable]:
    """Checks of the three gradients against float64, on a sample of the last group."""
    pad, taps = (
        layer.padding,
        partial(tap_views, taps=layer.kernel, stride=layer.stride, dilation=layer.dilation),
    )
    group = layer.filters // layer.groups
    filters, channels = np.s_[-min(SAMPLE, group) :], np.s_[-min(SAMPLE, weight.shape[1]) :]
    near = dy[-1, -group:, : SAMPLE + pad].astype(float)  # all that reaches the first rows
    dx = np.zeros_like(padded_float64(x[-1, channels], pad))
    for i, j, view in taps(dx, maps=near.shape[1:]):
        view += np.tensordot(weight[-group:, channels, i, j], near, (0, 0))
    dx = dx[:, pad : pad + x.shape[2], pad : pad + x.shape[3]][:, :SAMPLE]
    some, dw = dy[:, filters].astype(float), np.zeros(weight[filters, channels].shape)
    for i, j, view in taps(padded_float64(x[:, channels], pad), maps=layer.maps):
        dw[..., i, j] = np.einsum("nkyx,ncyx->kc", some, view)
    return [
        error_against(dx, (-1, channels, slice(SAMPLE))),
        error_against(dw, (filters, channels)),
        error_against(dy[:, -SAMPLE:].sum((0, 2, 3), float), np.s_[-SAMPLE:]),
    ]


def tensors(last: bool, *arrays: np.ndarray) -> list[Any]:
    import torch

    layout = torch.channels_last if last else torch.contiguous_format
    return [torch.from_numpy(array).contiguous(memory_format=layout) for array in arrays]


def torch_backward(layer: Layer, arrays: tuple[np.ndarray, ...], last: bool) -> Call:
    import torch

    geometry = [[value] * 2 for value in (layer.stride, layer.padding, layer.dilation)]
    arguments = (*tensors(last, *arrays), [layer.filters], *geometry, False, [0, 0], layer.groups, [True] * 3)
    return lambda: tuple(result.numpy() for result in torch.ops.aten.convolution_backward(*arguments))


def in_both_layouts(setup: Callable[[bool], Call]) -> list[tuple[str, partial[Call]]]:
    if not installed("torch"):
        return []
    import torch  # noqa: F401  it is then held to the thread count

    return [("torch", partial(setup, last)) for last in (True, False)]


def gradient_data(layer: Layer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, weight, _ = layer.data()
    return (
        np.random.default_rng(1).random((len(x), layer.filters, *layer.maps), x.dtype.type) - 0.45,
        x,
        weight,
    )


def layer_trial(layer: Layer, threads: int) -> Trial:
    dy, x, weight = gradient_data(layer)

    def last() -> Call:
        arrays = channels_last(dy), channels_last(x), weight

        def backward() -> tuple[np.ndarray, ...]:
            dx, *others = fc.conv2d_backward(*arrays, layout="NHWC", **layer.geometry)
            return dx.transpose(0, 3, 1, 2), *others

        return backward

    ways = {"NCHW": Way(ready(fc.conv2d_backward, dy, x, weight, **layer.geometry)), "NHWC": Way(last)}
    checks = cache(partial(layer_errors, layer, dy, x, weight))
    return Trial(
        ways,
        in_both_layouts(partial(torch_backward, layer, (dy, x, weight))),
        lambda results: max(check(result) for check, result in zip(checks(), results, strict=True)),
        1e-3 if layer.dtype == "float32" else 1e-11,
    )


def well_known(seed: int) -> Iterator[Case]:
    for name, (layer, _) in WELL_KNOWN.items():
        if name != "Headline, unpooled":
            bare = Layer(layer.batch, layer.filters, layer.kernel, dtype=layer.dtype, **layer.geometry)
            target = 2 if layer.batch[1] <= FEW_CHANNELS else 1
            yield Case(name, partial(layer_trial, bare), str(bare), target, flops=2 * bare.flops)


def depthwise_and_strided(seed: int) -> Iterator[Case]:
    for layer in MOBILE + depthwise_and_strided_layers(seed):
        yield Case(str(layer), partial(layer_trial, layer), target=1, flops=2 * layer.flops)


def transposed_trial(layer: Layer, threads: int) -> Trial:
    """Called as a function, so that nobody prepares the filters."""
    dy, x, weight = gradient_data(layer)
    extra = (x.shape[2] + 2 * layer.padding - layer.kernel) % layer.stride
    options = None, layer.stride, layer.padding, extra, layer.groups

    def peer(last: bool) -> Call:
        import torch

        arrays = tensors(last, dy, weight)
        return lambda: torch.conv_transpose2d(*arrays, *options).numpy()

    def last() -> Call:
        images = channels_last(dy)
        return lambda: fc.conv_transpose2d(images, weight, *options, layout="NHWC").transpose(0, 3, 1, 2)

    ways = {"NCHW": Way(ready(fc.conv_transpose2d, dy, weight, *options)), "NHWC": Way(last)}
    return Trial(ways, in_both_layouts(peer), layer_errors(layer, dy, x, weight)[0])


def transposed(seed: int) -> Iterator[Case]:
    for layer in DECODERS + [layer for layer in depthwise_and_strided_layers(seed) if layer.groups == 1]:
        yield Case(f"Transpose of {layer}", partial(transposed_trial, layer), target=1, flops=layer.flops)


def pool_gradient(kind: str, dy: np.ndarray, x: np.ndarray, size: int, stride: int, pad: int) -> np.ndarray:
    padded = padded_float64(x, pad, -np.inf)
    dx, taps = np.zeros_like(padded), partial(tap_views, taps=size, maps=dy.shape[-2:], stride=stride)
    winner = np.argmax([view for *_, view in taps(padded)], axis=0)
    for i, j, view in taps(dx):
        view += dy * (winner == i * size + j if kind == "max" else np.float64(size**-2))
    return dx[..., pad : pad + x.shape[-2], pad : pad + x.shape[-1]]


def torch_pool_backward(
    kind: str, dy: np.ndarray, x: np.ndarray, window: tuple[int, ...], last: bool
) -> Call:
    """torch is always given the positions of the maxima, which its forward pass keeps."""
    import torch

    dy, x = tensors(last, dy, x)
    aten, geometry = torch.ops.aten, [[value] * 2 for value in window]
    if kind == "avg":
        return lambda: aten.avg_pool2d_backward.default(dy, x, *geometry, False, True, None).numpy()
    arguments = (dy, x, *geometry, [1, 1], False, aten.max_pool2d_with_indices(x, *geometry)[1])
    return lambda: aten.max_pool2d_with_indices_backward.default(*arguments).numpy()


def torch_pool_step(dy: np.ndarray, x: np.ndarray, window: tuple[int, ...], last: bool) -> Call:
    import torch

    dy, x = tensors(last, dy, x)
    aten, geometry = torch.ops.aten, [[value] * 2 for value in window]

    def step() -> np.ndarray:
        places = aten.max_pool2d_with_indices.default(x, *geometry)[1]
        return aten.max_pool2d_with_indices_backward.default(dy, x, *geometry, [1, 1], False, places).numpy()

    return step


def max_pool_step(dy: np.ndarray, x: np.ndarray, *window: int) -> np.ndarray:
    fc.max_pool2d(x, *window)
    return fc.max_pool2d_backward(dy, x, *window)


def pool_trial(
    kind: str, shape: tuple[int, ...], window: tuple[int, int, int], form: str, threads: int
) -> Trial:
    """The form "step" is the forward pass and then the backward one, and "indices" hands those over."""
    rng, (size, stride, pad) = np.random.default_rng(0), window
    x = rng.random(shape, np.float32)
    dy = rng.random((*shape[:2], *((side + 2 * pad - size) // stride + 1 for side in shape[2:])), np.float32)
    backward = max_pool_step if form == "step" else getattr(fc, f"{kind}_pool2d_backward")

    def ours(stored: Callable[[np.ndarray], np.ndarray]) -> Call:
        images = stored(x)
        kept = (
            {"indices": fc.max_pool2d(images, *window, return_indices=True)[1]} if form == "indices" else {}
        )
        return partial(backward, stored(dy), images, *window, **kept)

    ways = {"NCHW": Way(partial(ours, np.asarray)), "NHWC": Way(partial(ours, channels_last_view))}
    part = np.s_[-1, -SAMPLE:]
    error = error_against(pool_gradient(kind, dy[part], x[part], *window), part)
    peer = torch_pool_step if form == "step" else partial(torch_pool_backward, kind)
    return Trial(ways, in_both_layouts(partial(peer, dy, x, window)), error)


def pool_cases(seed: int, form: str = "") -> Iterator[Case]:
    for (shape, *window), kind in product(POOLS + pools(seed), ("max",) if form else ("max", "avg")):
        name = "{}, {} {}, stride {}, padding {}".format("x".join(map(str, shape)), kind, *window)
        yield Case(name, partial(pool_trial, kind, shape, tuple(window), form), target=1)


SUITES = [
    Suite("gradients", "Gradients of well-known layers", well_known),
    Suite(
        "gradients-mobile", "Gradients of depthwise and strided layers", depthwise_and_strided, mean_target=2
    ),
    Suite("transposed", "Transposed convolutions, called as functions", transposed, effort=0.5),
    Suite("unpooling", "Gradients of pooling", pool_cases, mean_target=2, effort=0.5),
    Suite(
        "unpooling-indices",
        "Gradients of max pooling, given its indices",
        partial(pool_cases, form="indices"),
        effort=0.5,
    ),
    Suite("pooling-steps", "Max pooling and then its gradient", partial(pool_cases, form="step"), effort=0.5),
]
