"""Every public name of SciPy's two modules is in the drop-in modules."""

import importlib
import subprocess
import sys

import pytest

from fastconv._dropin.originals import hand_back

pytest.importorskip("scipy")


@pytest.mark.parametrize("name", ["ndimage", "signal"])
def test_every_name_resolves(name):
    ours, theirs = (importlib.import_module(f"{package}.{name}") for package in ("fastconv", "scipy"))
    starred = {}
    exec(f"from fastconv.{name} import *", starred)
    assert set(starred) - {"__builtins__"} == set(theirs.__all__) <= set(dir(ours))
    for public in theirs.__all__:
        assert (starred[public] is getattr(theirs, public)) == (public not in ours._COMPILED)
    assert not hasattr(ours, "no_such_filter")


def test_windows_is_a_submodule():
    import scipy.signal

    from fastconv.signal.windows import hann

    assert hann is scipy.signal.windows.hann


def test_a_call_is_handed_back():
    assert hand_back("signal.lfilter", [1], [1, -1], x=[1.0, 2.0]).tolist() == [1, 3]


def test_a_missing_scipy_is_named():
    code = (
        "import sys; sys.modules['scipy'] = None; from fastconv.ndimage import *; convolve([1], [1]);"
        "print('ours work'); from fastconv.ndimage import zoom"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "ours work\n"
    assert "fastconv.ndimage.zoom needs SciPy" in run.stderr
