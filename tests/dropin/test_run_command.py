"""`fastconv run` starts a program as `python` would."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

pytest.importorskip("scipy")

DESCRIBE = """
    import os, pickle, sys
    class Own: pass
    pickle.dumps(Own())
    print(__name__, __file__, sys.argv, os.path.abspath(sys.path[0]))
    print(0 if __spec__ else __builtins__.len([]))
    sys.exit(3)
"""


@pytest.fixture
def python(tmp_path):
    def run(source, *words):
        (tmp_path / "tools").mkdir(exist_ok=True)
        (tmp_path / "tools" / "job.py").write_text(textwrap.dedent(source))
        environment = os.environ | {"PYTHONSAFEPATH": ""}  # the first entry of `sys.path` is under test
        child = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return child.returncode, child.stdout, child.stderr

    return run


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (DESCRIBE, ["tools/job.py", "--profile", "--", "-m", "-h"]),
        (DESCRIBE, ["-m", "tools.job", "--in", "x"]),
        ("import warnings; warnings.warn('odd'); raise ValueError('bad')", ["tools/job.py"]),
    ],
    ids=["script", "module", "error"],
)
def test_a_program_behaves_as_under_python(python, source, words):
    assert python(source, "-m", "fastconv", "run", *words) == python(source, *words)


def test_the_profile_goes_to_standard_error(python):
    source = """
        from scipy import ndimage
        print(ndimage.correlate([1e20], [1e-20]), ndimage.label([1, 0, 1])[1])
    """
    status, printed, profile = python(source, "-m", "fastconv", "run", "--profile", "tools/job.py")
    assert (status, printed) == (0, "[1.] 2\n")
    assert re.search(r"scipy.ndimage.correlate +fastconv +1 ", profile)
    assert re.search(r"scipy.ndimage.label +SciPy +1 ", profile)


@pytest.mark.parametrize(
    ("words", "cause"), [([], "needs a script"), (["gone.py"], "gone.py: "), (["-m", "gone"], "gone")]
)
def test_a_missing_program_is_one_line(python, words, cause):
    status, _, complaint = python("", "-m", "fastconv", "run", *words)
    assert status and cause in complaint and complaint.count("\n") == 1
