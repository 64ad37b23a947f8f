"""Stand-alone pooling.

Two compiled kernels do the work. One reduces windows in any number of dimensions (`_reduce`, `_method`) and
serves maxima, means and `block_reduce`. The other singles out a place in each window (`_select`) and serves
indices, stochastic pooling and gradients.
"""

from fastconv.pooling.blocks import block_reduce
from fastconv.pooling.forward import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from fastconv.pooling.gradients import avg_pool2d_backward, max_pool2d_backward
from fastconv.pooling.stochastic import stochastic_pool2d

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool2d_backward",
    "avg_pool3d",
    "block_reduce",
    "max_pool1d",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "stochastic_pool2d",
]
