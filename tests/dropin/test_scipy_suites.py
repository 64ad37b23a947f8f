"""SciPy's own tests, which ship in its wheel, run with the drop-ins in place of its functions."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastconv

pytest.importorskip(
    "scipy", minversion="1.17", reason="older tests pin behaviour that SciPy has since dropped"
)

SUITES = {
    "signal": (
        "scipy.signal.tests.test_signaltools",
        "(convolve or correlate or conv_method) and not deconvolve and not TestResample",
    ),
    "ndimage": ("scipy.ndimage.tests.test_filters", "correlate or convolve"),
}


@pytest.mark.parametrize("name", SUITES)
def test_scipys_own_tests_pass(name, tmp_path):
    module, selection = SUITES[name]
    paths = [Path(__file__).parents[1] / "support", Path(fastconv.__file__).resolve().parents[1]]
    environment = {
        **os.environ,
        f"FASTCONV_{name.upper()}": f"fastconv.{name}",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    options = ["-q", "-p", "swap_plugin", "-m", "not slow", "-k", selection, "--pyargs", module]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) > 1000
    handed_back = re.findall(r"(\d+) handed back", run.stdout)
    assert handed_back == ["0"] * len(getattr(fastconv, name)._COMPILED)


def test_the_drop_ins_never_import_scipy():
    code = (
        "import sys, fastconv.signal as s, fastconv.ndimage as n;"
        "s.fftconvolve([1.], [2.]); n.convolve([1.], [2.]); assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
