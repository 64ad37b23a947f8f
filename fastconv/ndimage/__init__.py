"""A drop-in replacement for `scipy.ndimage`.

The functions listed here run on fastconv's kernels; every other name is SciPy's own, imported when it is
first asked for. They take SciPy's arguments and add the same float64 terms in the same order, so results that
are truncated to integers agree too. Each also takes `workers`, the number of threads for the call: None is
the library's setting, and -1 is every usable core. With `exact=False` the linear filters may sum in float32
and use FFT tiles.
"""

from fastconv._dropin.originals import borrow_names as _borrow_names
from fastconv.ndimage._binary import binary_closing, binary_dilation, binary_erosion, binary_opening
from fastconv.ndimage._correlate import convolve, convolve1d, correlate, correlate1d
from fastconv.ndimage._differences import laplace, prewitt, sobel
from fastconv.ndimage._extremes import maximum_filter, maximum_filter1d, minimum_filter, minimum_filter1d
from fastconv.ndimage._gaussian import (
    gaussian_filter,
    gaussian_filter1d,
    gaussian_gradient_magnitude,
    gaussian_laplace,
)
from fastconv.ndimage._grey import grey_closing, grey_dilation, grey_erosion, grey_opening
from fastconv.ndimage._ranks import median_filter, percentile_filter, rank_filter
from fastconv.ndimage._uniform import uniform_filter, uniform_filter1d

__all__ = [
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_opening",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

_COMPILED: tuple[str, ...]
__getattr__, __dir__ = _borrow_names(globals())
