"""Loads the compiled kernels, or says why it cannot. There is no slow fallback."""

import os

from fastconv._core.checksum import source_checksum

try:
    import fastconv._fastconv as kernels
except ModuleNotFoundError as error:
    raise ImportError(
        "fastconv's compiled kernels are not built: run `pip install .` in its checkout"
    ) from error

__all__ = ["kernels"]


def _refuse_a_stale_binary() -> None:
    """Kernels trust the plans that Python makes, so in a checkout both must be of the same version."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    sources = os.path.join(os.path.dirname(package), "src")
    if not os.path.exists(os.path.join(sources, "_fastconv.pyx")):
        return
    if getattr(kernels, "SOURCE_CHECKSUM", None) != source_checksum(sources):
        in_place = os.path.samefile(os.path.dirname(kernels.__file__), package)
        raise ImportError(
            f"{kernels.__file__} was built from other sources than those in {sources}: "
            f"run `pip install {'-e ' if in_place else ''}.` in the checkout to build it again"
        )


_refuse_a_stale_binary()
