"""The records of networks and their layers. Shapes are not stored, but worked out again from the layers."""

from typing import Any

import numpy as np

from fastconv._core.checks import integer
from fastconv.modelfile import _limits
from fastconv.modelfile._records import Kind, Record, other_attributes, parameters, set_attributes

_ATTRIBUTE_OF = {"filters": "n_filters", "random_state": "seed"}


def _describe(cls: type, attributes: dict[str, Any]) -> Record:
    names = {name: _ATTRIBUTE_OF.get(name, name) for name in parameters(cls)}
    return {
        "settings": {name: attributes[key] for name, key in names.items() if key in attributes},
        "attributes": other_attributes(attributes, names.values()),
    }


def _describe_layer(cls: type, attributes: dict[str, Any]) -> Record:
    learned = {name: attributes[f"_{name}"] for name in ("weight", "bias") if f"_{name}" in attributes}
    return _describe(cls, attributes) | {"learned": learned}


def _build_layer(cls: type, record: Record) -> Any:
    layer = cls(**record["settings"])
    set_attributes(layer, {key: item for key, item in record["attributes"].items() if key not in vars(layer)})
    if learned := record["learned"]:
        weight, bias = learned["weight"], learned["bias"]
        if (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype):
            raise ValueError(
                f"layer {layer.name} has weights of shape {weight.shape} and biases of {bias.shape}"
            )
        layer._weight, layer._bias = np.ascontiguousarray(weight), bias
    return layer


def _describe_network(cls: type, attributes: dict[str, Any]) -> Record:
    shapes = attributes["_shapes"]
    return _describe(cls, attributes) | {
        "layers": attributes["_layers"],
        "input_shape": shapes[0] if shapes else None,
    }


def _shapes(network: Any, input_shape: Any) -> list[tuple[int, ...]]:
    """Of the input and of each layer's output, each checked before the next layer sees it."""
    from fastconv.nn._layer import blaming

    _limits.check_shape(input_shape, "the network's input")
    shapes = [tuple(integer(length, "input_shape") for length in input_shape)]
    for layer in network.layers:
        if hasattr(type(layer), "weight") and not hasattr(layer, "_weight"):
            raise ValueError(f"layer {layer.name} has no weights")
        if len(shape := shapes[-1]) == 3:
            window = getattr(layer, "kernel_size", getattr(layer, "size", (1, 1)))
            sides = _limits.padded(
                shape[1:], getattr(layer, "padding", 0), window, getattr(layer, "dilation", 1)
            )
            _limits.check_shape((shape[0], *map(max, sides, window)), f"the input of layer {layer.name}")
        with blaming(layer):
            shapes.append(layer.build(shape, np.random.default_rng(0), network.dtype))
        _limits.check_shape(shapes[-1], f"the output of layer {layer.name}")
    return shapes


def _build_network(cls: type, record: Record) -> Any:
    if any(getattr(layer, "name", "") is None for layer in record["layers"]):
        raise ValueError("a layer of its network has no name")
    network = cls(record["layers"], **record["settings"] | {"input_shape": None})
    set_attributes(
        network, {key: item for key, item in record["attributes"].items() if key not in parameters(cls)}
    )
    if record["input_shape"] is not None:
        network._shapes = _shapes(network, record["input_shape"])
        if network.classes_.ndim != 1 or not 0 < len(network.classes_) <= np.prod(network._shapes[-1]):
            raise ValueError(
                f"its network has {network.classes_.shape} classes for {network._shapes[-1]} outputs"
            )
    if hasattr(network, "image_shape_"):
        _limits.check_shape(network.image_shape_, "the network's images")
    return network


LAYER, NETWORK = Kind(_describe_layer, _build_layer), Kind(_describe_network, _build_network)
