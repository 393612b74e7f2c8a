"""Says on stderr what a long command is doing. A quick one says nothing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dshgate.gateway.cli import console
from dshgate.gateway.text import visible

QUIET_SECONDS = 2.0  # between lines, where there is no terminal to redraw


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("working") as status:
            yield lambda step: status.update(Text(visible(step)))
        return
    last = time.monotonic()

    def report(step: str) -> None:
        nonlocal last
        if time.monotonic() - last >= QUIET_SECONDS:
            last = time.monotonic()
            console.warn(f"{visible(step)}...")

    yield report
