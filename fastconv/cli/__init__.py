"""The `fastconv` command. Each subcommand is a module here, imported only when it runs."""

import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import fastconv as fc
from fastconv._core.system import STOP_SIGNAL
from fastconv._io.extras import needs_extra
from fastconv._io.files import UnreadableFilesError
from fastconv.cli._arguments import build_parser
from fastconv.cli._text import complain


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What a user can put right is reported in one line."""
    args = build_parser().parse_args(argv)
    if args.command == "run":
        return importlib.import_module("fastconv.cli.run").run(args)
    try:
        with _terminate_like_interrupt(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # about metadata; unreadable pixels raise
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            if getattr(args, "threads", None):
                fc.set_num_threads(args.threads)
            if args.command == "info":
                fc.show_config()
            else:
                with needs_extra("learn", f"The {args.command} command"):
                    command = importlib.import_module(f"fastconv.cli.{args.command}")
                command.run(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError as error:
        return _fail(f"out of memory: {error}")
    except UnreadableFilesError as error:
        *earlier, last = error.errors
        for each in earlier:
            complain(str(each))
        return _fail(
            f"{last}; --skip-unreadable goes on without "
            + (f"these {len(error.errors):,} files" if earlier else "it")
        )
    except (ValueError, ModuleNotFoundError) as error:
        return _fail(str(error))
    return 0


def _fail(message: str, status: int = 1) -> int:
    complain(message)
    return status


def _show_warning(message: Warning | str, *details: object) -> None:
    complain(f"warning: {message}")


@contextmanager
def _terminate_like_interrupt() -> Iterator[None]:
    """A scheduler's SIGTERM, or Ctrl-Break on Windows, should tidy temporary files away as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(STOP_SIGNAL, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(STOP_SIGNAL, previous)
