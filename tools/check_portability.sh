#!/usr/bin/env bash
# Runs random calls against the reference on other processors. Needs Debian 12 on x86-64,
# and fastconv installed with its "test" extra.
#
#     tools/check_portability.sh [aarch64] [no-avx]      (both by default)
source "$(dirname "$0")/common.sh"

# Debian's Python for Arm is unpacked into a folder, which leaves the system's own packages alone.
unpack_arm_python() {
  local apt=$work/apt package
  mkdir -p "$apt"/{lists,archives}/partial "$1"
  touch "$apt/status"
  local options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
    -o "Dir::State::Lists=$apt/lists" -o "Dir::State::Status=$apt/status" -o "Dir::Cache=$apt")
  apt-get "${options[@]}" update || echo "Some package lists were not updated; installing from the others."
  apt-get "${options[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
  for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$1"; done
}

check_aarch64() {
  need_debian g++-aarch64-linux-gnu qemu-user
  unpack_arm_python "$work/arm"
  pip install -q --target "$work/arm/packages" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy threadpoolctl scipy pytest hypothesis
  # The stable ABI's headers are the same on both processors, so this machine's serve.
  build_variant aarch64 aarch64-linux-gnu-g++
  PYTHONPATH=build/aarch64/lib:$work/arm/packages env -u OPENBLAS_CORETYPE \
    qemu-aarch64 -cpu cortex-a72 -L "$work/arm" "$work/arm/usr/bin/python3.11" tests/support/random_calls.py 1000
}

# The installed build, on a processor from 2008: one leaked AVX instruction would kill it.
check_no-avx() {
  need_debian qemu-user
  env -u OPENBLAS_CORETYPE qemu-x86_64 -cpu Nehalem "$(command -v python)" tests/support/random_calls.py 1500
}

(($#)) || set -- no-avx aarch64
for check in "$@"; do
  step "Portability: $check"
  "check_$check"
done
