"""fastconv beside its peers. `python -m benchmarks --help` describes the scoreboard.

A suite (suites/) is a list of cases. A case builds a trial: fastconv's ways of doing one job, every
set-up of every peer (peers/), and the right answer. run.py has measure.py time each trial and memory.py weigh
it, into a file (record.py) that report.py prints and publish.py writes into the manual. test_speed.py gives
the same cases to pytest-benchmark.
"""

import os
import sys

# These pin OpenBLAS to a slower kernel than it would choose, and NumPy reads them when it loads.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

# OpenVINO reports its use over the network unless this import fails.
sys.modules.setdefault("openvino_telemetry", None)
