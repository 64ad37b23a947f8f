"""Progress bars for long work, on a terminal only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastconv._io.extras import needs_extra

_DELAY_SECONDS = 1.0  # work that is over sooner shows nothing


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def progress_bar(description: str, total: int, unit: str = "image") -> Iterator[Callable[[int], object]]:
    """Yield a function to call with the number of units just finished."""
    if not on_terminal():
        yield lambda count: None
        return
    with needs_extra("learn", "A progress bar"):
        from tqdm import tqdm
    with tqdm(desc=description, total=total, unit=unit, delay=_DELAY_SECONDS, leave=False) as bar:
        yield bar.update
