#!/usr/bin/env bash
# Installs the wheel, and the last commit through git, as a stranger would. Needs the "release" extra.
source "$(dirname "$0")/common.sh"
checkout=$PWD
unset PYTHONPATH

step "Release settings"
check-jsonschema --builtin-schema vendor.github-workflows .github/workflows/*.yml
for platform in linux macos; do cibuildwheel --platform $platform --print-build-identifiers; done

step "The sdist and the wheel"
tools/build_wheel.sh
wheel=$(realpath dist/*linux*.whl)
check_wheel_size "$wheel"

cd "$work"
step "The wheel with no extras, on the oldest NumPy and threadpoolctl"
python -m venv bare
oldest=$(python "$checkout/tools/requirements.py" --oldest)
# shellcheck disable=SC2086 # one word a package
bare/bin/pip install -q "$wheel" $oldest
bare/bin/python "$checkout/tools/bare_install.py"

step "The kernels' tests there"
# shellcheck disable=SC2086
bare/bin/pip install -q $oldest pytest hypothesis scipy
bare/bin/pytest -q -p no:cacheprovider "$checkout"/tests/{core/test_random_calls,stream/test_streaming}.py

step "The wheel's demo"
python -m venv from-wheel
from-wheel/bin/pip install -q "${wheel}[learn]"
from-wheel/bin/fastconv demo

step "The demo, installed through git"
python -m venv --upgrade-deps from-git >/dev/null # an old pip rejects a git address with no host
from-git/bin/pip install -q "fastconv[learn] @ git+file://$checkout"
from-git/bin/fastconv demo
