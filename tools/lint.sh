#!/usr/bin/env bash
# Style and types. Needs the "lint" extra.
source "$(dirname "$0")/common.sh"

ruff check .
ruff format --check .
mypy
git ls-files -z '*.cpp' '*.hpp' | xargs -0 clang-format --dry-run --Werror
shellcheck --external-sources --source-path=SCRIPTDIR --source-path=tools .ci/run tools/*.sh
