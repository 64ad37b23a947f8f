"""Small convolutional networks that train on fastconv's kernels. It needs NumPy alone.

There is no autograd: each layer has a `forward` and a `backward`, and `Sequential` chains them. For
prediction, neighbouring layers are fused into filter banks.
"""

from fastconv.nn._activations import Activation, ReLU, ScaledTanh, Sigmoid, Tanh
from fastconv.nn._layer import Dropout, Flatten, Layer
from fastconv.nn._lenet import c3_connections, lenet5
from fastconv.nn._linear import Conv2d, Dense, Subsample
from fastconv.nn._loss import softmax, softmax_loss
from fastconv.nn._optimizers import SGD, Adam
from fastconv.nn._pooling import AvgPool2d, MaxPool2d, StochasticPool2d
from fastconv.nn._sequential import Sequential
from fastconv.nn._summary import LayerSummary, Summary

__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "AvgPool2d",
    "Conv2d",
    "Dense",
    "Dropout",
    "Flatten",
    "Layer",
    "LayerSummary",
    "MaxPool2d",
    "ReLU",
    "ScaledTanh",
    "Sequential",
    "Sigmoid",
    "StochasticPool2d",
    "Subsample",
    "Summary",
    "Tanh",
    "c3_connections",
    "lenet5",
    "softmax",
    "softmax_loss",
]
