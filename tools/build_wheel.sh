#!/usr/bin/env bash
# Builds an sdist and, from it, a manylinux abi3 wheel, both into dist/. Needs the "release" extra.
source "$(dirname "$0")/common.sh"

python -m build --outdir "$work" >"$work/log" 2>&1 || { cat "$work/log" && exit 1; }
rm -f dist/fastconv-*
auditwheel repair --strip --wheel-dir dist "$work"/*.whl
abi3audit --strict --summary dist/*.whl
mv "$work"/*.tar.gz dist
ls -l dist
