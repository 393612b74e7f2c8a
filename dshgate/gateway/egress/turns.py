"""Sandboxes take turns at the one process, so that many costly connections of one delay no other's."""

import asyncio
import time
from contextvars import ContextVar

SLICE = 0.001  # seconds of each pass of the loop in which one sandbox may begin more work


class Turns:
    """One sandbox's queue. Its tasks find it in `own_turns`."""

    def __init__(self) -> None:
        self._queue, self._until = asyncio.Lock(), 0.0

    async def wait(self) -> None:
        if not (self._queue.locked() and time.monotonic() < self._until):
            await self._queue.acquire()
            self._until = time.monotonic() + SLICE
            asyncio.get_running_loop().call_soon(self._queue.release)


own_turns: ContextVar[Turns] = ContextVar("own_turns")


async def take_turn() -> None:
    """Before each piece of work whose cost a plugin or a server can choose."""
    await own_turns.get().wait()
