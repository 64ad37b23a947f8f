import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")


def run(script, *arguments):
    result = subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_exercise_gives_its_published_accuracy_on_the_fft_path(data_dir):
    output = run("stl10.py", data_dir / "stl10-64", data_dir / "ufldl/STL10Features.mat")
    assert "Algorithm: fft" in output
    assert float(re.search(r"Accuracy: ([\d.]+) %", output)[1]) == pytest.approx(80.4, abs=0.5)


def test_shortened_results_on_stl10_and_mnist(data_dir):
    output = run("reproduce.py", "--quick", "--stl10", data_dir / "stl10-64", "--mnist", data_dir / "mnist")
    assert output.count(" s |") == 6


@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_shortened_result_on_fashion_mnist():
    assert "| fast |" in run("reproduce.py", "--quick", "--fashion", FASHION)
