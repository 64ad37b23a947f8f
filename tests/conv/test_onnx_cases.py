"""ONNX's own cases for its pooling and convolution operators, which come with the `onnx` package."""

from importlib import import_module

import numpy as np
import pytest

import fastconv as fc

onnx = pytest.importorskip("onnx")


def cases_of(operator):
    # Importing an operator's module registers its cases. The public function makes every operator's, slowly.
    import_module(f"onnx.backend.test.case.node.{operator.lower()}")
    cases = import_module("onnx.backend.test.case.node")._NodeTestCases
    chosen = [case for case in cases if [node.op_type for node in case.model.graph.node] == [operator]]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


def unpack(case):
    """The attributes with their defaults, the inputs, and the expected outputs."""
    inputs, outputs = case.data_sets[0]
    axes = inputs[0].ndim - 2
    defaults = {"strides": [1] * axes, "dilations": [1] * axes, "pads": [0] * 2 * axes}
    given = {a.name: onnx.helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute}
    return defaults | given, inputs, outputs


def padding_of(attributes, x):
    if attributes.get("auto_pad") == b"SAME_UPPER":
        return "same"
    if attributes.get("auto_pad") != b"SAME_LOWER":
        return np.reshape(attributes["pads"], (2, -1)).T.tolist()
    sizes, strides = np.array(x.shape[2:]), np.array(attributes["strides"])
    spans = (np.array(attributes["kernel_shape"]) - 1) * attributes["dilations"] + 1
    return [(total - total // 2, total // 2) for total in np.maximum(spans - 1 - (sizes - 1) % strides, 0)]


def pool(kind, attributes, x, **options):
    return getattr(fc, f"{kind}_pool{x.ndim - 2}d")(
        x,
        attributes["kernel_shape"],
        attributes["strides"],
        padding_of(attributes, x),
        dilation=attributes["dilations"],
        ceil_mode=attributes.get("ceil_mode", 0),
        **options,
    )


@cases_of("MaxPool")
def test_max_pool(case):
    attributes, (x,), expected = unpack(case)
    np.testing.assert_array_equal(pool("max", attributes, x), expected[0], strict=True)
    if len(expected) > 1:
        _, indices = pool("max", attributes, x, return_indices=True)
        order = "F" if attributes.get("storage_order") else "C"
        places = np.ravel_multi_index(np.unravel_index(indices, x.shape[2:]), x.shape[2:], order=order)
        np.testing.assert_array_equal(places, expected[1])


@cases_of("AveragePool")
def test_average_pool(case):
    attributes, (x,), (expected,) = unpack(case)
    if attributes.get("count_include_pad") and attributes.get("ceil_mode"):
        # ONNX then divides every window by the kernel's size, so what ceil_mode adds is padding too.
        # torch and ONNX Runtime do not count it, and nor does our ceil_mode.
        before, after = np.transpose(padding_of(attributes, x))
        sizes, strides = before + x.shape[2:], np.array(attributes["strides"])
        spare = sizes + after - (np.array(attributes["kernel_shape"]) - 1) * attributes["dilations"] - 1
        overhang = -spare % strides
        attributes |= {"pads": [*before, *(after + overhang * (spare + overhang < sizes))], "ceil_mode": 0}
    y = pool("avg", attributes, x, count_include_pad=attributes.get("count_include_pad", 0))
    np.testing.assert_allclose(y, expected, rtol=case.rtol, atol=case.atol)


@cases_of("Conv")
def test_conv(case):
    attributes, (x, *filters), (expected,) = unpack(case)
    y = getattr(fc, f"conv{x.ndim - 2}d")(
        x,
        *filters,
        stride=attributes["strides"],
        padding=padding_of(attributes, x),
        dilation=attributes["dilations"],
        groups=attributes.get("group", 1),
    )
    np.testing.assert_allclose(y, expected, rtol=case.rtol, atol=case.atol)


@cases_of("ConvTranspose")
def test_conv_transpose(case):
    attributes, (x, *filters), (expected,) = unpack(case)
    sizes, strides = np.array(x.shape[2:]), attributes["strides"]
    padding, extra = np.reshape(attributes["pads"], (2, -1)).T, attributes.get("output_padding", 0)
    if "output_shape" in attributes or "auto_pad" in attributes:
        whole = (sizes - 1) * strides + (np.array(filters[0].shape[2:]) - 1) * attributes["dilations"] + 1
        excess = whole - attributes.get("output_shape", sizes * strides)
        cut, extra = np.maximum(excess, 0), np.maximum(-excess, 0)
        padding = np.transpose([cut // 2, cut - cut // 2])
    y = getattr(fc, f"conv_transpose{x.ndim - 2}d")(
        x,
        *filters,
        stride=strides,
        padding=padding.tolist(),
        output_padding=extra,
        groups=attributes.get("group", 1),
        dilation=attributes["dilations"],
    )
    np.testing.assert_allclose(y, expected, rtol=case.rtol, atol=case.atol)
