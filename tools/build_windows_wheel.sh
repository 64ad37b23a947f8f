#!/usr/bin/env bash
# Builds the win_amd64 wheel into dist/, on Debian 12: Clang compiles it, against MinGW's headers and libraries
# and those of conda-forge's Python for Windows. Needs micromamba.
source "$(dirname "$0")/common.sh"

need_build_tools
need_debian g++-mingw-w64-x86-64-posix
need_compiler "$newest_clang"
need_windows_python

# MinGW's runtime is linked in, so its notices go along: setuptools ships any file with such a name.
cp /usr/share/doc/mingw-w64-common/copyright COPYING.mingw-w64
trap 'rm -rf "$work" COPYING.mingw-w64' EXIT

rm -rf build/{lib,temp,bdist}.win-amd64* dist/fastconv-*-win_amd64.whl
_PYTHON_HOST_PLATFORM=win-amd64 CXX="ccache $compiler --target=x86_64-w64-mingw32" \
  CPPFLAGS="-I$windows_python/include" LDFLAGS="-L$windows_python/libs" \
  pip wheel -q --no-deps --no-build-isolation --wheel-dir dist .

wheel=$(realpath dist/fastconv-*-cp311-abi3-win_amd64.whl)
check_wheel_size "$wheel"
python -m zipfile --extract "$wheel" "$work/wheel"
libraries=$(x86_64-w64-mingw32-objdump -p "$work"/wheel/fastconv/_fastconv.pyd | awk '/DLL Name/ { print $3 }')
echo "It loads: ${libraries//$'\n'/ }"
if grep -viE '^(python3|kernel32|msvcrt)\.dll$' <<<"$libraries"; then
  echo "Neither Python nor Windows provides that." && exit 1
fi
