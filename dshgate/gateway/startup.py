"""What keeps a process quick. Light to import, since it is used before anything else is."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def loading() -> Iterator[None]:
    """For imports. What they make lasts, so no collection need visit it."""
    # Else pydantic reads the metadata of every installed package, and runs the plugins that it finds there.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_large_buffers() -> None:
    """For a process that serves. Else glibc returns each large message's pages, and faults them in again.

    Freeing one mapped block raises both thresholds to suit blocks of its size: see mallopt(3). orjson
    reserves many times a message's size.
    """
    bytes(24 << 20)


def leave(status: int) -> NoReturn:
    """Exit without taking the interpreter apart. Whatever must be closed has been, by its own `with`."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
