"""Drop-in replacements for the convolutions of `scipy.ndimage`.

They take SciPy's arguments and add the same float64 terms in the same order, so results that are truncated
to integers agree too. Each also takes `workers`, the number of threads for the call: None is the library's
setting, and -1 is every usable core.
"""

from fastconv.ndimage._correlate import convolve, convolve1d, correlate, correlate1d

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d"]
