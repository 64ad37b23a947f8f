#!/usr/bin/env bash
# Builds with each compiler, runs random calls against the reference on all instruction sets, and times four
# kernels. Needs Debian 12 on x86-64, micromamba for the newest two, and the "test" extra.
#
#     tools/check_compilers.sh [gcc-12] [clang-19] ...      (the oldest, the usual and the newest by default)
source "$(dirname "$0")/common.sh"

(($#)) || set -- gcc-11 gcc-12 "$newest_gcc" clang-14 clang-19 "$newest_clang"
for name in "$@"; do
  step "Compiler: $name"
  need_compiler "$name"
  build_variant "$name" "$compiler"
  PYTHONPATH=build/$name/lib python tests/support/random_calls.py 20000
done

step "Speed on one thread"
for name in "$@"; do PYTHONPATH=build/$name/lib python tools/time_kernels.py "$name"; done
