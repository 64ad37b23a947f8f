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

# Compilers and Pythons that Debian lacks are kept here between runs, and so is the compiler cache.
kept=${FASTCONV_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/fastconv-tools}

# need_conda NAME SPEC... installs packages from conda-forge into $kept/NAME, unless they are there.
need_conda() {
  local prefix=$kept/$1
  shift
  [[ $(cat "$prefix/specs" 2>/dev/null) != "$*" ]] || return 0
  command -v micromamba >/dev/null || { echo "This check needs micromamba on the PATH." >&2 && exit 1; }
  rm -rf "$prefix"
  micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >/dev/null
  echo "$*" >"$prefix/specs"
}

# Installs a compiler, such as gcc-11 or clang-19, and puts its path in $compiler.
newest_gcc=gcc-16 newest_clang=clang-23
# shellcheck disable=SC2034
need_compiler() {
  local version=${1#*-}
  case $1 in
  "$newest_gcc") need_conda "$1" "gxx=$version" && compiler=$kept/$1/bin/g++ ;;
  "$newest_clang") need_conda "$1" "clangxx=$version" && compiler=$kept/$1/bin/clang++ ;;
  gcc-*) need_debian "g++-$version" && compiler=g++-$version ;;
  clang-*) need_debian "$1" && compiler=clang++-$version ;;
  *) echo "There is no compiler named $1." >&2 && exit 1 ;;
  esac
}

need_build_tools() {
  python -c 'import Cython, setuptools.command.bdist_wheel' 2>/dev/null || pip install -q "setuptools>=77" "Cython>=3.1"
  need_debian ccache
  export CCACHE_DIR=${CCACHE_DIR:-$kept/ccache} CCACHE_NOHASHDIR=1
}

# build_variant NAME COMPILER builds the package into build/NAME/lib.
build_variant() {
  need_build_tools
  rm -rf "build/$1"
  CXX="ccache $2" python setup.py -q build --build-lib "build/$1/lib" --build-temp "build/$1/objects" \
    >"$work/log" 2>&1 || { cat "$work/log" && exit 1; }
}

windows_python=$kept/windows-python
need_windows_python() { need_conda "${windows_python##*/}" --platform win-64 python=3.11; }

check_wheel_size() {
  local bytes
  bytes=$(stat -c %s "$1")
  echo "${1##*/}: $bytes bytes"
  ((bytes < 12000000)) || { echo "The wheel is over 12 MB." && exit 1; }
}
