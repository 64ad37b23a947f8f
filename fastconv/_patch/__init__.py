"""Makes SciPy's and scikit-image's own functions run on fastconv."""

from fastconv._patch.switch import patch_scipy, unpatch_scipy

__all__ = ["patch_scipy", "unpatch_scipy"]
