"""LeNet-5's training and prediction."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import Call, Case, Suite, Trial, Way, installed, ready
from benchmarks.peers.graphs import Engine, Graph, engines
from fastconv import nn

EPOCH_IMAGES, BATCH_SIZE, LEARNING_RATE, MOMENTUM = 60_000, 64, 0.01, 0.9


def digits(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise, since time does not depend on what images show. Everyone gets them padded and scaled."""
    rng = np.random.default_rng(0)
    return rng.random((count, 1, 32, 32), np.float32), rng.integers(0, 10, count)


def torch_lenet(channels_last: bool) -> Any:
    """The modern LeNet-5, with fastconv's first weights. C5 is faster as a dense layer."""
    import torch
    from torch.nn import AvgPool2d, Conv2d, Flatten, Linear, Sequential, Tanh

    maps = [Conv2d(1, 6, 5), Tanh(), AvgPool2d(2), Conv2d(6, 16, 5), Tanh(), AvgPool2d(2)]
    model = Sequential(*maps, Flatten(), Linear(400, 120), Tanh(), Linear(120, 84), Tanh(), Linear(84, 10))
    arrays = [array for layer in nn.lenet5("modern").layers for array in layer.parameters()]
    for tensor, array in zip(model.parameters(), arrays, strict=True):
        tensor.data = torch.from_numpy(array).reshape(tensor.shape)
    return model.to(memory_format=torch.channels_last) if channels_last else model


def torch_epoch(images: np.ndarray, labels: np.ndarray, channels_last: bool) -> Call:
    import torch

    model, x, y = torch_lenet(channels_last), torch.from_numpy(images), torch.from_numpy(labels)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)

    def epoch() -> None:
        for chosen in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x.index_select(0, chosen)), y[chosen]).backward()
            optimizer.step()

    return epoch


def epoch_trial(threads: int) -> Trial:
    data = digits(EPOCH_IMAGES)
    sgd = {"optimizer": nn.SGD(LEARNING_RATE, MOMENTUM), "schedule": "constant", "label_smoothing": 0}
    ways = {
        name: Way(ready(nn.lenet5("modern").fit, *data, 1, BATCH_SIZE, **options))
        for name, options in (("SGD", sgd), ("defaults", {}))
    }
    peers = [("torch", partial(torch_epoch, *data, last)) for last in (True, False) if installed("torch")]
    return Trial(ways, peers)


def graph_prediction(
    engine: Engine, net: nn.Sequential, images: np.ndarray, chunk: int, threads: int
) -> Call:
    graph, y = Graph(), "x"
    for name in ("C1", "C3"):
        y = graph.add("Tanh", graph.add("Conv", y, net[name].weight, net[name].bias))
        y = graph.add("AveragePool", y, kernel_shape=[2, 2], strides=[2, 2])
    y = graph.add("Flatten", y)
    for layer in net.layers[4:]:
        y = graph.add("Gemm", y, layer.weight.reshape(len(layer.bias), -1), layer.bias, transB=1)
        y = graph.add("Tanh", y) if layer.activation else y
    step = engine(graph.model((chunk, *images.shape[1:])), threads, chunk == len(images))
    if chunk == len(images):
        return lambda: step(images).argmax(1)
    return lambda: np.concatenate([step(images[i : i + chunk]) for i in range(0, len(images), chunk)]).argmax(
        1
    )


def prediction_trial(count: int, threads: int) -> Trial:
    net, (images, _) = nn.lenet5("modern"), digits(count)
    peers = [
        (name, partial(graph_prediction, engine, net, images, chunk, used))
        for name, engine in engines(images.dtype)
        for chunk in ([1] if count == 1 else [40, 200, 1000])
        for used in ({1, threads} if count == 1 else [threads])
    ]
    scores = np.concatenate([net.activations(images[i : i + 500])["output"] for i in range(0, count, 500)])

    def error(labels: np.ndarray) -> float:  # how far the chosen class's score is below the best
        return float(np.max(scores.max(axis=1) - scores[np.arange(count), labels]))

    return Trial({"predict": Way(ready(net.predict, images))}, peers, error)


def lenet_cases(seed: int) -> Iterator[Case]:
    yield Case("Training", epoch_trial, f"an epoch of {EPOCH_IMAGES:,} images, {BATCH_SIZE} a step", 2)
    yield Case("Predicting one image", partial(prediction_trial, 1), target=2)
    yield Case("Predicting 10,000 images", partial(prediction_trial, 10_000), target=2)


SUITES = [
    Suite("lenet", "The modern LeNet-5", lenet_cases, threads=(2,)),
]
