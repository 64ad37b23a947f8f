#!/usr/bin/env bash
# Builds the kernels with GCC's sanitizers, and runs the tests on them. Needs the "test" extra.
#
#     tools/check_sanitizers.sh [address] [thread]      (both by default)
source "$(dirname "$0")/common.sh"

# Python itself is not instrumented, so the sanitizer's library has to be loaded ahead of it.
sanitized() {
  local libraries
  libraries="$(g++ -print-file-name="lib$2.so") $(g++ -print-file-name=libstdc++.so)"
  PYTHONPATH=$PWD/build/$1/lib LD_PRELOAD=$libraries "$(python -c 'import sys; print(sys.executable)')" "${@:3}"
}

check_address() {
  FASTCONV_CXXFLAGS="-O1 -g1 -fno-wrapv -fsanitize=address,undefined -fno-sanitize-recover=all" build_variant address
  export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
  sanitized address asan tests/random_calls.py 100000
  # Real data would add time and no new path through the kernels.
  FASTCONV_DATA='' sanitized address asan -P -m pytest -q --capture=sys
}

check_thread() {
  FASTCONV_CXXFLAGS="-O1 -g1 -fsanitize=thread" build_variant thread
  # Other libraries' threads are not instrumented, and would be reported falsely.
  export TSAN_OPTIONS=halt_on_error=1:die_after_fork=0 OPENBLAS_NUM_THREADS=1
  sanitized thread tsan -P -m pytest -q --capture=sys tests/test_random_calls.py tests/test_process.py \
    -k "random or sixteen or ctrl_c"
}

(($#)) || set -- address thread
for check in "$@"; do
  step "Sanitizer: $check"
  ("check_$check")
done
