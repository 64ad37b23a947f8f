# shellcheck shell=bash
# What the checks share. They run from the checkout, with the project's environment active.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

step() { printf '\n=== %s (at %d s)\n' "$*" "$SECONDS"; }

# Installs the Debian packages that are missing.
need_debian() {
  local missing=() package sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed" ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq || echo "Some package lists were not updated; installing from the others."
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Builds the package, with the compiler and flags in the environment, into build/NAME/lib.
build_variant() {
  rm -rf "build/$1"
  python -c 'import Cython' 2>/dev/null || pip install -q "setuptools>=77" "Cython>=3.1"
  python setup.py -q build --build-lib "build/$1/lib" --build-temp "build/$1/objects"
}
