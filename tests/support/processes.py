"""Runs a snippet in a new interpreter, for tests that change or could break the whole process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import fastconv


def run_python(code, first="", cwd=None, **environment):
    """Return what `code` prints. It has `np` and `fc`, which are imported after the statement `first`."""
    path = os.pathsep.join(str(Path(folder).resolve().parent) for folder in fastconv.__path__)
    script = f"{first}\nimport numpy as np\nimport fastconv as fc\n{textwrap.dedent(code)}"
    child = subprocess.run(
        # Without -P, a build in the working directory would stand in for the one under test.
        [sys.executable, "-P", "-X", "faulthandler", "-c", script],
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=300,  # only a hang comes near it
        env=os.environ | {"PYTHONPATH": path} | environment,
    )
    assert child.returncode == 0, f"exit status {child.returncode}\n{child.stdout}{child.stderr}"
    return child.stdout
