#!/usr/bin/env bash
# Installs fastconv in environments at the two ends of what it declares, and runs tests there.
#
#     tools/check_versions.sh [oldest] [free-threaded]      (both by default; the second needs micromamba)
source "$(dirname "$0")/common.sh"
unset PYTHONPATH
need_build_tools
export CXX="ccache g++"

# Every test, with the oldest release of each package that pyproject.toml allows. Run it with Python 3.11.
check_oldest() {
  local pins
  mapfile -t pins < <(python tools/requirements.py --oldest test)
  python -m venv "$kept/oldest"
  "$kept/oldest/bin/pip" install -q "${pins[@]}"
  "$kept/oldest/bin/pip" install -q --no-deps --force-reinstall .
  "$kept/oldest/bin/pytest" -q -p no:cacheprovider
}

check_free-threaded() {
  need_conda free-threaded python-freethreading=3.14 pip
  local python=$kept/free-threaded/bin/python
  "$python" -m pip install -q --root-user-action ignore . scipy pytest hypothesis
  "$python" -P -c 'import sys, fastconv; assert not sys._is_gil_enabled()'
  PYTHON_GIL=0 "$python" -P -m pytest -q -p no:cacheprovider tests/core/test_{process,runtime,random_calls}.py
}

(($#)) || set -- oldest free-threaded
for check in "$@"; do
  step "Versions: $check"
  "check_$check"
done
