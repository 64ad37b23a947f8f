"""Runs a snippet in a new interpreter, for tests that change or could break the whole process."""

import os
import subprocess
import sys
import textwrap


def run_python(code, first="", cwd=None, **environment):
    """Return what `code` prints. It has `np` and `fc`, which are imported after the statement `first`."""
    script = f"{first}\nimport numpy as np\nimport fastconv as fc\n{textwrap.dedent(code)}"
    child = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", script],
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=300,  # only a hang comes near it
        env=os.environ | environment,
    )
    assert child.returncode == 0, f"exit status {child.returncode}\n{child.stdout}{child.stderr}"
    return child.stdout
