"""Keeps one sandbox from taking the gateway's time."""

import asyncio
from time import perf_counter
from typing import cast

SHARE = 0.25  # of the gateway's time, for each stream of each sandbox
BURST_SECONDS = 0.05


class PacedProtocol(asyncio.Protocol):
    """Stops reading for a while once `consume` has had more than its share, so the writer blocks."""

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._paid_until = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def consume(self, data: bytes) -> None:
        raise NotImplementedError

    def data_received(self, data: bytes) -> None:
        started = perf_counter()
        self.consume(data)
        now = perf_counter()
        self._paid_until = max(self._paid_until, started) + (now - started) / SHARE
        if (debt := self._paid_until - now - BURST_SECONDS / SHARE) > 0 and not self.transport.is_closing():
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(debt, self._resume)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
