name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        command:
          - bash .ci/run
          - pip install ".[test]" && tools/check_sanitizers.sh
          - pip install ".[test]" && tools/check_compilers.sh
          - tools/check_versions.sh
          - tools/check_windows.sh
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*' && ${{ matrix.command }}
