"""A drop-in replacement for `scipy.signal`.

The functions listed here run on fastconv's kernels; every other name is SciPy's own, imported when it is
first asked for. They take SciPy's arguments and return its types. Each also takes `workers`, the number of
threads for the call: None is the library's setting, and -1 is every usable core.
"""

from fastconv._dropin.originals import borrow_names as _borrow_names
from fastconv.signal._convolve import (
    choose_conv_method,
    convolve,
    convolve2d,
    correlate,
    correlate2d,
    fftconvolve,
    oaconvolve,
)
from fastconv.signal._fir import filtfilt, lfilter
from fastconv.signal._medians import medfilt, medfilt2d
from fastconv.signal._resample import decimate, resample_poly, upfirdn
from fastconv.signal._savgol import savgol_filter

__all__ = [
    "choose_conv_method",
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "decimate",
    "fftconvolve",
    "filtfilt",
    "lfilter",
    "medfilt",
    "medfilt2d",
    "oaconvolve",
    "resample_poly",
    "savgol_filter",
    "upfirdn",
]

_COMPILED: tuple[str, ...]
__getattr__, __dir__ = _borrow_names(globals())
