"""`scipy.signal.windows` itself, so that `from fastconv.signal.windows import hann` works."""

import sys

from fastconv._dropin.originals import scipy_module

sys.modules[__name__] = scipy_module("signal.windows", __name__)
