#!/usr/bin/env bash
# Builds the Windows wheel, installs it in a Windows Python under Wine, and runs the demo and the tests there.
# Needs Debian 12 on x86-64, and micromamba.
#
#     tools/check_windows.sh [ARGUMENTS FOR PYTEST]      (every test by default)
source "$(dirname "$0")/common.sh"
source tools/wine.sh

step "Windows: the wheel"
tools/build_windows_wheel.sh

step "Windows: Wine, and the packages that the tests need"
need_wine
install_under_wine dist/fastconv-*-win_amd64.whl

step "Windows: the demo"
under_wine Scripts/fastconv.exe info
under_wine Scripts/fastconv.exe demo
under_wine python.exe tools/time_kernels.py Wine

step "Windows: the tests"
under_wine python.exe -P -m pytest -q -p no:cacheprovider "$@"
