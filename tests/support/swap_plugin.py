r"""pytest plugin: point a peer's own tests at a drop-in replacement.

    FASTCONV_SIGNAL=fastconv.signal pytest -p swap_plugin \
        --pyargs scipy.signal.tests.test_signaltools -m "not slow" \
        -k "(convolve or correlate or conv_method) and not deconvolve and not TestResample"

Each variable in TARGETS names a module. Every listed function that module has
replaces the peer's before any test module is imported. "module:f,g" replaces
exactly those, and a missing one is an error.

The run fails if a replaced function was never called, so that a swap which
silently did nothing cannot look green (FASTCONV_SWAP_ALLOW_UNUSED=1 relaxes
this to "at least one call", for partial runs). Calls that a replacement hands
back to the peer's public name go to the original and are counted apart.
Counts are per process: do not use with xdist.
"""

import functools
import importlib
import os
import threading
from collections import Counter

import pytest

TARGETS = {
    "FASTCONV_SIGNAL": (
        "scipy.signal",
        (
            "convolve",
            "correlate",
            "convolve2d",
            "correlate2d",
            "fftconvolve",
            "oaconvolve",
            "choose_conv_method",
        ),
    ),
    "FASTCONV_NDIMAGE": (
        "scipy.ndimage",
        ("convolve", "correlate", "convolve1d", "correlate1d"),
    ),
    "FASTCONV_MEASURE": ("skimage.measure", ("block_reduce",)),
}

_calls = Counter()
_handed_back = Counter()
_swapped = {}  # peer's dotted name -> replacement module's name
_lock = threading.Lock()
_inside = threading.local()


def _counting(label, original, replacement):
    @functools.wraps(replacement)
    def counted(*args, **kwargs):
        nested = getattr(_inside, "active", False)
        with _lock:
            (_handed_back if nested else _calls)[label] += 1
        if nested:
            return original(*args, **kwargs)
        _inside.active = True
        try:
            return replacement(*args, **kwargs)
        finally:
            _inside.active = False

    counted.__name__ = original.__name__  # test ids, and so -k, depend on it
    return counted


def _share_capabilities(original, counted):
    # scipy's test decorators look functions up by identity in a private table;
    # an unknown function is a KeyError during collection.
    try:
        from scipy._lib._array_api import xp_capabilities_table as table
    except ImportError:
        return
    if original in table:
        table[counted] = table[original]


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for variable, (peer_name, names) in TARGETS.items():
        module_name, _, chosen = os.environ.get(variable, "").partition(":")
        if not module_name:
            continue
        try:
            module = importlib.import_module(module_name)
        except ImportError as error:
            raise pytest.UsageError(f"{variable}: {error}") from error
        peer = importlib.import_module(peer_name)
        wanted = chosen.split(",") if chosen else [n for n in names if hasattr(module, n)]
        if not wanted or not all(n in names and hasattr(module, n) for n in wanted):
            raise pytest.UsageError(f"{variable}: {module_name} must define {wanted or names}")
        for name in wanted:
            label = f"{peer_name}.{name}"
            original, replacement = getattr(peer, name), getattr(module, name)
            if replacement is original:
                raise pytest.UsageError(f"{module_name}.{name} is {label} itself")
            counted = _counting(label, original, replacement)
            _share_capabilities(original, counted)
            patch.setattr(peer, name, counted)
            _swapped[label] = module_name
    if not _swapped:
        raise pytest.UsageError(f"swap_plugin: set one of {', '.join(TARGETS)}")


def _unused():
    if os.environ.get("FASTCONV_SWAP_ALLOW_UNUSED") == "1" and _calls:
        return []
    return [label for label in _swapped if not _calls[label]]


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == pytest.ExitCode.OK and not session.config.option.collectonly and _unused():
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if config.option.collectonly:
        return
    write = terminalreporter.write_line
    terminalreporter.section("swap_plugin")
    for label, module_name in _swapped.items():
        write(
            f"{label} -> {module_name}: {_calls[label]} calls, {_handed_back[label]} handed back to the peer"
        )
    write(f"total calls to the replacement: {sum(_calls.values())}")
    if _unused():
        write(f"FAILED, never called: {', '.join(_unused())}", red=True)
