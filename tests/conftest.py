import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import fastconv
from fastconv._core import machine

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def build_under_test():
    """Child processes import the build that the tests import, whatever their working directory holds."""
    folders = (str(Path(folder).resolve().parent) for folder in fastconv.__path__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(folders))
        patch.setenv("PYTHONSAFEPATH", "1")
        yield


@pytest.fixture(params=[supported.isa.name for supported in machine.SUPPORTED])
def isa(request):
    """Run the test once on each instruction set that this processor has."""
    previous = machine.active.isa.name
    machine.cap_instruction_set(request.param)
    yield request.param
    machine.cap_instruction_set(previous)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("FASTCONV_DATA"):
        pytest.skip("FASTCONV_DATA does not name the folder of real data")
    return Path(os.environ["FASTCONV_DATA"])
