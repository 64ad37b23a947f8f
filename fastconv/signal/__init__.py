"""Drop-in replacements for the convolutions of `scipy.signal`.

They take SciPy's arguments and return its types. Each also takes `workers`, the number of threads for the
call: None is the library's setting, and -1 is every usable core.
"""

from fastconv.signal._convolve import (
    choose_conv_method,
    convolve,
    convolve2d,
    correlate,
    correlate2d,
    fftconvolve,
    oaconvolve,
)

__all__ = [
    "choose_conv_method",
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
]
