"""`fastconv run`: start a Python program as `python` would, with SciPy patched."""

import argparse
import atexit
import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType, TracebackType

import fastconv as fc
from fastconv._patch.profile import Profile
from fastconv._patch.switch import Settings, switch_on
from fastconv.cli._text import complain


def run(args: argparse.Namespace) -> int:
    """Return the exit status. Signals, warnings and errors are the program's own to handle."""
    words = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        complain("run needs a script, or -m and a module")
        return 2
    name, sys.argv = words[0], words
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if args.module else os.path.dirname(os.path.realpath(name))
    profile = Profile() if args.profile else None
    try:
        switch_on(Settings(not args.inexact, profile))
        if not args.module:
            os.stat(name)
        elif importlib.util.find_spec(name.partition(".")[0] or name) is None:
            raise ImportError(f"no module named {name}")
    except (ImportError, OSError) as error:
        complain(f"{name}: {error.strerror}" if isinstance(error, OSError) else str(error))
        return 1
    if args.threads:
        fc.set_num_threads(args.threads)
    if profile:  # after the program's own threads and exit handlers
        atexit.register(lambda: print(profile.report(), file=sys.__stderr__))
    try:
        _start(name, args.module)
    except Exception as error:
        sys.excepthook(type(error), error, error.with_traceback(_programs_frames(error)).__traceback__)
        return 1
    return 0


def _start(name: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    elif pkgutil.get_importer(name) or name.endswith(".pyc"):  # a folder or a zip file with a __main__.py
        runpy.run_path(name, run_name="__main__")
    else:  # runpy would leave __file__ relative, and take the module away before the program's threads end
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = os.path.abspath(name)
        vars(main)["__builtins__"] = builtins
        exec(compile(Path(name).read_bytes(), main.__file__, "exec"), vars(main))


def _programs_frames(error: Exception) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames
