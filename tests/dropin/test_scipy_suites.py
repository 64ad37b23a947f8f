"""SciPy's own tests, which ship in its wheel, under `fastconv run`."""

import re
import subprocess
import sys

import pytest

import fastconv

pytest.importorskip(
    "scipy", minversion="1.17", reason="older tests pin behaviour that SciPy has since dropped"
)

SUITES = {
    "signal": (
        ["test_signaltools", "test_upfirdn", "test_savitzky_golay"],
        "(convolve or correlate or conv_method or upfirdn or savitzky or LinearFilter or filtfilt or decimate"
        " or resample_methods or polyphase or medfilt) and not deconvolve and not test_lfilter_zi",
    ),
    "ndimage": (["test_filters", "test_morphology"], "not vectorized and not generic and not distance"),
}


@pytest.mark.parametrize("name", SUITES)
def test_scipys_own_tests_pass_on_our_kernels(name, tmp_path):
    files, selection = SUITES[name]
    command = [sys.executable, "-m", "fastconv", "run", "--profile", "-m", "pytest", "-q", "-m", "not slow"]
    run = subprocess.run(
        [*command, "-k", selection, "--pyargs", *(f"scipy.{name}.tests.{file}" for file in files)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) > 1000
    ran_here = set(re.findall(rf"^scipy\.{name}\.(\w+) +fastconv ", run.stderr, re.MULTILINE))
    assert ran_here == set(getattr(fastconv, name)._COMPILED)
    assert not re.search(r"^scipy\.ndimage\.(convolve|correlate)\w* +SciPy ", run.stderr, re.MULTILINE)


def test_the_convolutions_never_import_scipy():
    code = (
        "import sys, fastconv.signal as s, fastconv.ndimage as n;"
        "s.fftconvolve([1.], [2.]); n.convolve([1.], [2.]); assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
