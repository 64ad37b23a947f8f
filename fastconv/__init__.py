"""Fast fused convolution and pooling for NumPy arrays."""

import pkgutil

# Python started in a checkout finds this folder first, which holds no binary after `pip install .`.
__path__ = pkgutil.extend_path(__path__, __name__)

from fastconv import ndimage, signal
from fastconv._patch import patch_scipy, unpatch_scipy
from fastconv.conv import FilterBank, conv1d, conv2d, conv3d, fold_whitening
from fastconv.gradients import conv2d_backward
from fastconv.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool2d_backward,
    avg_pool3d,
    block_reduce,
    max_pool1d,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
    stochastic_pool2d,
)
from fastconv.runtime import get_num_threads, set_num_threads, show_config
from fastconv.transposed import TransposedBank, conv_transpose1d, conv_transpose2d, conv_transpose3d

__version__ = "0.1.0"

__all__ = [
    "FilterBank",
    "TransposedBank",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool2d_backward",
    "avg_pool3d",
    "block_reduce",
    "conv1d",
    "conv2d",
    "conv2d_backward",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fold_whitening",
    "get_num_threads",
    "max_pool1d",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "ndimage",
    "patch_scipy",
    "set_num_threads",
    "show_config",
    "signal",
    "stochastic_pool2d",
    "unpatch_scipy",
]
