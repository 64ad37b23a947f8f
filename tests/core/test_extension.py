"""Python started in a checkout, with a binary that is installed elsewhere, stale or missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastconv._core.extension import kernels

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    """The sources in one folder, and the binary in another, as after `pip install .`."""
    for folder in ("fastconv", "src"):
        shutil.copytree(
            ROOT / folder, tmp_path / "checkout" / folder, ignore=shutil.ignore_patterns("*.so", "*.pyd")
        )
    (tmp_path / "installed" / "fastconv").mkdir(parents=True)
    (tmp_path / "installed" / "fastconv" / "__init__.py").touch()
    shutil.copy(kernels.__file__, tmp_path / "installed" / "fastconv")
    return tmp_path / "checkout"


def start_python_in(checkout, first=""):
    code = f"{first}\nimport fastconv; print(fastconv.__file__, fastconv.conv1d([[1, 2]], [[[3, 4]]]))"
    environment = os.environ | {"PYTHONPATH": str(checkout.with_name("installed")), "PYTHONSAFEPATH": ""}
    child = subprocess.run(
        [sys.executable, "-c", code], cwd=checkout, env=environment, capture_output=True, text=True
    )
    return child.stdout + child.stderr


def test_the_checkout_uses_the_installed_binary(checkout):
    assert start_python_in(checkout) == f"{checkout / 'fastconv' / '__init__.py'} [[11.]]\n"


@pytest.mark.parametrize(("in_place", "command"), [(False, "`pip install .`"), (True, "`pip install -e .`")])
def test_a_stale_binary_is_refused(checkout, in_place, command):
    if in_place:
        shutil.copy(kernels.__file__, checkout / "fastconv")
    with open(checkout / "src" / "kernels" / "arena.hpp", "a") as source:
        source.write("// newer\n")
    printed = start_python_in(checkout)
    assert "ImportError" in printed and "other sources" in printed and command in printed


def test_a_missing_binary_is_named(checkout):
    assert "not built" in start_python_in(checkout, "import sys; sys.modules['fastconv._fastconv'] = None")
