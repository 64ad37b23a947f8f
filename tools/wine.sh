# shellcheck shell=bash disable=SC2154 # common.sh comes first
# A Windows Python under Wine.

need_wine() {
  need_debian wine wine64
  need_windows_python
  # Wine's own C runtime lacks functions that NumPy calls. Mono and Gecko would be downloaded, and the
  # debugger would wait for ever on a child that a test crashes.
  export WINEPREFIX=$kept/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe='
  export WINEPATH=Z:$windows_python/Library/bin
  mkdir -p "$WINEPREFIX"
  trap 'wineserver --kill || true; rm -rf "$work"' EXIT
  # Started now, Wine's own services cannot inherit a program's output and hold it open.
  { wineserver --persistent || true; wine wineboot && wine winecfg -v win10; } </dev/null >"$work/log" 2>&1 ||
    { cat "$work/log" && exit 1; }
}

# Runs a program of that Python's. It cannot start unless its standard streams are pipes or a terminal.
under_wine() {
  true | env -u PYTHONPATH wine "$windows_python/$1" "${@:2}" 2>&1 | cat
}

# The wheel goes in through Windows' pip, as a user's would. This machine's pip fetches the rest.
install_under_wine() {
  local packages=$windows_python/Lib/site-packages wanted
  mapfile -t wanted < <(python tools/requirements.py test)
  wanted+=(pip colorama tzdata) # pip would leave out what only Windows needs
  if [[ $(cat "$packages/wanted" 2>/dev/null) != "${wanted[*]}" ]]; then
    rm -rf "$packages"
    pip install -q --no-warn-conflicts --target "$packages" --only-binary :all: --python-version 3.11 \
      --platform win_amd64 "${wanted[@]}"
    echo "${wanted[*]}" >"$packages/wanted"
  fi
  under_wine python.exe -m pip install -q --no-index --no-deps --force-reinstall --no-warn-script-location "$1"
}
