"""Layers and whole networks in ncnn, the one peer with Winograd's algorithm.

ncnn has no batch axis. Its calls return a list of images, rather than pay for copying them into one array.
"""

import operator
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import Call, Setup, installed
from benchmarks.layer import Layer
from benchmarks.timing import side_by_side

# Parameters go by number in ncnn's files.
ACTIVATION, RELU6 = 9, {9: 3, -23310: "2,0.0,6.0"}
FUSED = {"relu": {ACTIVATION: 1}, "sigmoid": {ACTIVATION: 4}}
RESULT_SHAPE = -23330  # a hint, from which ncnn picks its Winograd tile
LOWER_PRECISIONS = "bf16_storage", "bf16_packed", "fp16_storage", "fp16_packed", "fp16_arithmetic"


@dataclass
class Node:
    kind: str
    inputs: Sequence["Node"] = ()
    parameters: dict[int, Any] = field(default_factory=dict)
    weights: Sequence[np.ndarray] = ()


def _convolution(
    source: Node, weight: np.ndarray, bias: np.ndarray, maps: Sequence[int], geometry: dict[str, int]
) -> Node:
    filters, _, height, width = weight.shape
    parameters = {RESULT_SHAPE: f"4,3,{maps[1]},{maps[0]},{filters}", 0: filters, 1: width, 11: height}
    parameters |= {
        2: geometry["dilation"],
        3: geometry["stride"],
        4: geometry["padding"],
        5: 1,
        6: weight.size,
    }
    if geometry["groups"] > 1:
        return Node("ConvolutionDepthWise", [source], parameters | {7: geometry["groups"]}, [weight, bias])
    return Node("Convolution", [source], parameters, [weight, bias])


def _pooling(source: Node, kind: str, size: int | None, stride: int = 1, padding: int = 0) -> Node:
    """A size of None pools the whole map."""
    window = {1: size, 2: stride, 3: padding, 5: 1} if size else {4: 1}
    return Node("Pooling", [source], {0: int(kind != "max")} | window)


def _describe(nodes: Sequence[Node]) -> str:
    """The graph's file. A result that is read twice has to go through a Split."""
    readers, lines = Counter(id(source) for node in nodes for source in node.inputs), []
    unread: dict[int, list[str]] = {}
    for node in nodes:
        name, inputs = f"n{len(unread)}", [unread[id(source)].pop() for source in node.inputs]
        parameters = [f"{key}={value}" for key, value in node.parameters.items()]
        lines.append([node.kind, name, len(inputs), 1, *inputs, name, *parameters])
        unread[id(node)] = [name]
        if (count := readers[id(node)]) > 1:
            unread[id(node)] = [f"{name}_{copy}" for copy in range(count)]
            lines.append(["Split", f"{name}_split", 1, count, name, *unread[id(node)]])
    head = [[7767517], [len(lines), sum(line[3] for line in lines)]]
    return "".join(" ".join(map(str, line)) + "\n" for line in head + lines)


def _call(
    nodes: Sequence[Node], x: np.ndarray, threads: int, apart: bool, without: Sequence[str] = ()
) -> Call:
    """If they work `apart`, each thread takes whole images."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1 if apart else threads
    for option in (*LOWER_PRECISIONS, "vulkan_compute", *without):
        if hasattr(net.opt, f"use_{option}"):
            setattr(net.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "graph").write_text(_describe(nodes))
        with open(Path(folder, "weights"), "wb") as file:
            for weight, bias in (node.weights for node in nodes if node.weights):
                file.writelines([bytes(4), weight.tobytes(), bias.tobytes()])  # the zeros stand for float32
        if net.load_param(f"{folder}/graph") or net.load_model(f"{folder}/weights"):
            raise RuntimeError("ncnn refused the graph")

    def one(image: np.ndarray) -> np.ndarray:
        extractor = net.create_extractor()
        extractor.input("n0", ncnn.Mat(image))
        return np.asarray(extractor.extract(f"n{len(nodes) - 1}")[1])

    parts = np.array_split(x, threads if apart else 1)
    return lambda: list(chain(*side_by_side(lambda part: [one(image) for image in part], parts)))


def ways_to_share(images: int, threads: int) -> list[bool]:
    """Whether the threads work apart, with the likelier way first."""
    return [True, False] if 1 < threads <= images else [False]


def layer_setups(layer: Layer, arrays: Sequence[np.ndarray], threads: int) -> Iterator[Setup]:
    """ncnn's own choice of algorithm, and the others that it can be made to take."""
    plain = layer.activation != "split_relu" and not layer.normalize and layer.pool_grid in (None, 1)
    if not (installed("ncnn") and plain and layer.dtype == "float32" and layer.axes == 2):
        return
    x, weight, bias = arrays
    nodes = [Node("Input")]
    nodes.append(_convolution(nodes[0], weight, bias, layer.maps, layer.geometry))
    nodes[1].parameters |= FUSED.get(layer.activation, {})
    if layer.activation == "tanh":
        nodes.append(Node("TanH", nodes[-1:]))
    if layer.pool:
        nodes.append(_pooling(nodes[-1], layer.pool, layer.pool_size, layer.pool_size))

    def setup(apart: bool, *without: str) -> Call:
        call = _call(nodes, x, threads, apart, without)
        return (lambda: [means[:, None, None] for means in call()]) if layer.pool_grid else call

    ways = ways_to_share(len(x), threads)
    yield from (partial(setup, apart) for apart in ways)
    if (layer.kernel, layer.stride, layer.dilation, layer.groups) == (3, 1, 1, 1) and layer.batch[1] > 8:
        tiles = [f"winograd{tile}_convolution" for tile in (23, 43, 63)]
        yield from (partial(setup, ways[0], *tiles[:kept], *tiles[kept + 1 :]) for kept in range(3))
    elif layer.groups == 1:
        yield partial(setup, ways[0], "winograd_convolution", "sgemm_convolution")


def model_call(model: Any, x: Any, threads: int, apart: bool) -> Call:
    """A classifier from peers/models.py, with its batch norms and activations folded in."""
    from torch import fx, nn
    from torch.fx.passes.shape_prop import ShapeProp

    traced = fx.symbolic_trace(model)
    ShapeProp(traced).propagate(x[:1])
    nodes, results = [Node("Input")], {}
    for step in traced.graph.nodes:
        inputs = [results[source] for source in step.all_input_nodes]
        module = traced.get_submodule(step.target) if step.op == "call_module" else None
        result = inputs[0] if inputs else nodes[0]
        if isinstance(module, nn.Conv2d | nn.Linear):
            weight = module.weight.numpy()
            bias = np.zeros(len(weight), "f") if module.bias is None else module.bias.numpy()
            if isinstance(module, nn.Linear):
                result = Node("InnerProduct", inputs, {0: len(weight), 1: 1, 2: weight.size}, [weight, bias])
            else:
                geometry = {name: getattr(module, name)[0] for name in ("stride", "padding", "dilation")}
                maps = step.meta["tensor_meta"].shape[2:]
                result = _convolution(result, weight, bias, maps, geometry | {"groups": module.groups})
        elif isinstance(module, nn.BatchNorm2d):
            (weight, bias), scale = result.weights, (module.weight / (module.running_var + module.eps).sqrt())
            shift = module.bias - module.running_mean * scale
            result.weights = [
                weight * scale.numpy()[:, None, None, None],
                bias * scale.numpy() + shift.numpy(),
            ]
        elif isinstance(module, nn.ReLU6):
            result.parameters |= RELU6
        elif (isinstance(module, nn.ReLU) or step.target == "relu_") and result.weights:
            result.parameters |= FUSED["relu"]
        elif step.target == "relu_":
            result = Node("ReLU", inputs)
        elif isinstance(module, nn.MaxPool2d):
            result = _pooling(result, "max", module.kernel_size, module.stride, module.padding)
        elif isinstance(module, nn.AdaptiveAvgPool2d):
            result = _pooling(result, "mean", None)
        elif step.target is operator.add:
            result = Node("BinaryOp", inputs)
        elif not (
            isinstance(module, nn.Identity | nn.Flatten) or step.target in ("flatten", "output") or not inputs
        ):
            raise NotImplementedError(f"no ncnn layer for {step.target}")
        results[step] = result
        nodes += [result] * all(result is not node for node in nodes)
    return _call(nodes, x.numpy(), threads, apart)
