"""MATLAB files, read by SciPy in a child process: one wrong byte can crash its compiled reader."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from fastconv._io.extras import needs_extra
from fastconv._io.files import FileFormatError, StrPath

_CONVERT_TO_NPZ = """
import sys, numpy, scipy.io
# MATLAB stores logicals and whole doubles as bytes. loadmat's mat_dtype would drop imaginary parts.
types = {k: "bool" if kind == "logical" else kind for k, _, kind in scipy.io.whosmat(sys.stdin.buffer)}
found = ((k, v) for k, v in scipy.io.loadmat(sys.stdin.buffer).items() if k in types and k[:2] != "__")
numeric = {k: v for k, v in found if isinstance(v, numpy.ndarray) and v.dtype.kind in "buif"}
numpy.savez(sys.stdout.buffer, list(numeric), *(v.astype(types[k], copy=False) for k, v in numeric.items()))
"""


def read_mat(path: StrPath) -> dict[str, np.ndarray]:
    """The numeric variables of a .mat file of version 4 to 7."""
    with needs_extra("learn", "Reading a MATLAB file"):
        import scipy  # noqa: F401
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    with open(path, "rb") as source, tempfile.TemporaryFile() as converted:
        command = [sys.executable, "-P", "-W", "ignore", "-c", _CONVERT_TO_NPZ]
        child = subprocess.run(
            command, stdin=source, stdout=converted, stderr=subprocess.PIPE, env=environment
        )
        if child.returncode:
            message = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = (
                message if child.returncode == 1 else f"SciPy's reader died with status {child.returncode}"
            )
            raise FileFormatError(path, f"not a readable MATLAB file ({cause})")
        converted.seek(0)
        with np.load(converted) as arrays:
            return {str(name): arrays[f"arr_{index}"] for index, name in enumerate(arrays["arr_0"], 1)}
