"""What must hold in an environment that has fastconv and none of its extras."""

import importlib
import importlib.resources
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np

import fastconv as fc
from fastconv import ndimage, nn, signal

assert not importlib.util.find_spec("scipy"), "this environment has more than the core"
for name in ("py.typed", "_fastconv.pyi"):
    assert importlib.resources.files(fc).joinpath(name).is_file(), f"{name} is not shipped"

image = np.ones((1, 8, 8))
assert fc.conv2d(image, np.ones((1, 1, 3, 3)), pool="sum", pool_grid=1).item() == 36 * 9
assert fc.max_pool2d(image, 2).sum() == 16 and fc.block_reduce(image[0], 8).item() == 64
assert signal.convolve2d(image[0], image[0]).max() == ndimage.convolve(image[0], image[0]).min() == 64
assert sum(row.parameters for row in nn.lenet5(random_state=0).summary()) >= 60_000

for module in ("fastconv.learn", "fastconv.plot"):
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        assert "fastconv[learn]" in str(error), error
    else:
        raise AssertionError(f"{module} was imported without its extra")

command = Path(sys.executable).with_name("fastconv")
subprocess.run([command, "info"], check=True)
demo = subprocess.run([command, "demo"], capture_output=True, text=True)
assert demo.returncode and "fastconv[learn]" in demo.stderr and "Traceback" not in demo.stderr, demo.stderr
