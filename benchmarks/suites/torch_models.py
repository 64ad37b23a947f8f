"""Whole PyTorch models under fastconv.torch, beside torch, ONNX Runtime, OpenVINO and ncnn."""

import copy
import io
import warnings
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.case import Call, Case, Setup, Suite, Trial, Way, error_against, installed
from benchmarks.peers.graphs import Engine, engines
from benchmarks.peers.ncnn_nets import model_call, ways_to_share

# The input, the batches' sizes, and the targets over torch and over the engines.
CASES = {
    "ResNet-18": ((3, 224, 224), (1, 4), 2, 1.5),
    "VGG-11": ((3, 224, 224), (1, 4), 2, 1.5),
    "ResNet-50": ((3, 224, 224), (1, 4), 1.3, 1),
    "MobileNetV2": ((3, 224, 224), (1, 4), 1, 1),
    "2-D U-Net": ((1, 176, 208), (1, 2), 2, None),
    "3-D U-Net": ((1, 40, 40, 48), (1, 2), 3, None),
}


@cache
def model_and_input(name: str, batch: int) -> tuple[Any, Any]:
    import torch

    from benchmarks.peers.models import MODELS, initialised

    model_and_input.cache_clear()  # one is enough to hold
    torch.manual_seed(0)
    return initialised(MODELS[name]()).requires_grad_(False), torch.randn(batch, *CASES[name][0])


def accelerated(model: Any, x: Any) -> Call:
    from fastconv.torch import accelerate

    return partial(accelerate(model), x)


def in_layout(model: Any, x: Any, channels_last: bool) -> Call:
    """A copy, as the accelerated model is, so that their memory compares."""
    import torch

    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    layout = last if channels_last else torch.contiguous_format
    return partial(copy.deepcopy(model).to(memory_format=layout), x.to(memory_format=layout))


def exported(engine: Engine, model: Any, x: Any, threads: int) -> Call:
    import torch

    with warnings.catch_warnings(action="ignore"):  # the newer exporter needs another package
        torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return partial(engine(file.getvalue(), threads, True), x.numpy())


def trial(name: str, batch: int, against_engines: bool, threads: int) -> Trial:
    model, x = model_and_input(name, batch)
    peers: list[tuple[str, Setup]] = [("torch", partial(in_layout, model, x, last)) for last in (True, False)]
    if against_engines:
        peers = [(peer, partial(exported, run, model, x, threads)) for peer, run in engines(np.dtype("f4"))]
        peers += [
            ("ncnn", partial(model_call, model, x, threads, apart))
            for apart in ways_to_share(batch, threads)
            if installed("ncnn")
        ]
    return Trial(
        {"accelerate": Way(partial(accelerated, model, x))}, peers, error_against(model(x[:1]), slice(1))
    )


def cases(against_engines: bool, seed: int) -> Iterator[Case]:
    for name, (shape, batches, *targets) in CASES.items() if installed("torch") else ():
        for images in batches if (target := targets[against_engines]) else ():
            build, label = partial(trial, name, images, against_engines), "x".join(map(str, (images, *shape)))
            yield Case(f"{name}, batch of {images}", build, label, target)


SUITES = [
    Suite("models", "PyTorch models against torch's better layout", partial(cases, False)),
    Suite("engines", "PyTorch models against ONNX Runtime, OpenVINO and ncnn", partial(cases, True)),
]
