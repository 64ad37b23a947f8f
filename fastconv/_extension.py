"""Loads the compiled kernels, or says why it cannot. There is no slow fallback."""

try:
    import fastconv._fastconv as kernels
except ModuleNotFoundError as error:
    raise ImportError(
        "fastconv's compiled kernels are not built: run `pip install .` in its checkout"
    ) from error

__all__ = ["kernels"]
