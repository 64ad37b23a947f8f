import math
import os
import subprocess
import sys

import pytest
import threadpoolctl

import fastconv as fc
from fastconv import runtime
from fastconv._core import system


def in_a_new_process(expression, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("NUM_THREADS")} | variables
    code = f"import sys, fastconv as fc; print({expression})"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    return done.stdout.strip() or done.stderr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"FASTCONV_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, "5"),
        ({"OMP_NUM_THREADS": "3,1"}, "3"),
        ({}, str(runtime.usable_cores())),
    ],
)
def test_the_default_thread_count(variables, expected):
    assert in_a_new_process("fc.get_num_threads()", **variables) == expected


def test_the_instruction_set_can_be_capped():
    assert "instruction set: baseline" in in_a_new_process("fc.show_config()", FASTCONV_ISA="baseline")
    assert "FASTCONV_ISA must be one of" in in_a_new_process("0", FASTCONV_ISA="sse9")


def test_importing_keeps_subnormal_numbers():
    assert in_a_new_process("sys.float_info.min / 2 > 0") == "True"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}, 3),
        (
            {"cpu,cpuacct/job/step/cpu.cfs_quota_us": "50", "cpu,cpuacct/job/step/cpu.cfs_period_us": "100"},
            0.5,
        ),
        ({"cpu/other/cpu.cfs_quota_us": "100000", "cpu/other/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_a_container_quota_limits_the_cores(tmp_path, files, expected):
    for name, text in (
        files | {"membership": "4:cpu,cpuacct:/job/step\n3:cpuset:/other\n0::/pod/box"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.quota_cores(str(tmp_path), str(tmp_path / "membership")) == expected


def test_threadpoolctl_and_the_setter_share_one_setting():
    before = fc.get_num_threads()
    with threadpoolctl.threadpool_limits(7):
        assert fc.get_num_threads() == 7
        fc.set_num_threads(-1)
        assert fc.get_num_threads() == runtime.usable_cores()
        with pytest.raises(ValueError, match="positive"):
            fc.set_num_threads(0)
    assert fc.get_num_threads() == before
