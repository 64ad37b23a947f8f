"""A drop-in replacement for `scipy.ndimage`.

The functions listed here run on fastconv's kernels; every other name is SciPy's own, imported when it is
first asked for. They take SciPy's arguments and add the same float64 terms in the same order, so results that
are truncated to integers agree too. Each also takes `workers`, the number of threads for the call: None is
the library's setting, and -1 is every usable core.
"""

from fastconv._dropin.originals import borrow_names as _borrow_names
from fastconv.ndimage._correlate import convolve, convolve1d, correlate, correlate1d

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d"]

_COMPILED: tuple[str, ...]
__getattr__, __dir__ = _borrow_names(globals())
