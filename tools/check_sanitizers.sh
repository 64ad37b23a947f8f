#!/usr/bin/env bash
# Runs the kernels and the thread pool under GCC's sanitizers. Needs the "test" extra.
#
#     tools/check_sanitizers.sh [address] [thread]      (both by default)
source "$(dirname "$0")/common.sh"

check_address() {
  FASTCONV_CXXFLAGS="-O1 -g1 -fno-wrapv -fsanitize=address,undefined -fno-sanitize-recover=all" build_variant address g++
  # Python itself is not instrumented, so the sanitizer's library has to be loaded ahead of it.
  local sanitized=(env "LD_PRELOAD=$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
    "PYTHONPATH=$PWD/build/address/lib" ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
    UBSAN_OPTIONS=print_stacktrace=1 "$(python -c 'import sys; print(sys.executable)')")
  "${sanitized[@]}" tests/support/random_calls.py 100000
  # Real data would add time and no new path through the kernels. The scoreboard's tests load OpenVINO,
  # which AddressSanitizer refuses.
  FASTCONV_DATA='' "${sanitized[@]}" -P -m pytest -q --capture=sys --ignore tests/manual/test_scoreboard.py
}

check_thread() {
  g++ -std=c++17 -O1 -g -fsanitize=thread -pthread -Isrc src/runtime/*.cpp tests/support/thread_pool_stress.cpp -o "$work/stress"
  TSAN_OPTIONS=halt_on_error=1 "$work/stress"
}

(($#)) || set -- address thread
for check in "$@"; do
  step "Sanitizer: $check"
  "check_$check"
done
