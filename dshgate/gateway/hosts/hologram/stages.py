"""`stage.invoke`: takes HA's lock on the shared context and runs the stage's steps, once per context."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

from dshgate.gateway.errors import CallFailed
from dshgate.gateway.hosts.hologram.link import KernelError, Link, log
from dshgate.gateway.hosts.hologram.segment import Field, Segment

STAGE_SECONDS = 28.0  # the kernel moves on after 30, and the segment is then another stage's
LOCK_PAUSES = (0.01, 0.1, 1.0)  # seconds before each further request for a lock that was refused

Step: TypeAlias = Callable[[Segment], Awaitable[None]]
Steps: TypeAlias = dict[str, list[Step]]


class Stages:
    def __init__(self, link: Link, segment: Segment) -> None:
        self.steps: Steps = {}
        self.prepare: Callable[[], None] = lambda: None
        self._link, self._segment = link, segment
        self._mutex = asyncio.Lock()  # HA's lock is re-entrant for all of one plugin
        self._left_at = -1
        self._left: tuple[bytes, ...] = ()

    async def invoke(self, _: int, params: dict[str, Any]) -> dict[str, int]:
        stage, segment = params.get("stage", ""), self._segment
        self.prepare()
        if not self.steps.get(stage):  # HA cannot be unsubscribed from
            return {"dirty_fields": 0, "seq": segment.seq}
        try:
            async with asyncio.timeout(STAGE_SECONDS), self._locked():
                arrived_at = segment.seq
                if self._is_anothers(stage, params.get("seq", arrived_at)):
                    log(f"HA joined a {stage} stage to one already running, so its own context was not shown")
                else:
                    await self._run(stage)
                return {"dirty_fields": int(segment.seq != arrived_at), "seq": segment.seq}
        except TimeoutError:
            raise CallFailed(f"{stage} was not finished in {STAGE_SECONDS:g} s") from None
        except KernelError as error:
            raise CallFailed(f"{stage} went unchecked, as HA refused its stage lock: {error}") from None

    def _is_anothers(self, stage: str, seq: int) -> bool:
        """A stage that starts while another is in flight is given that one's context instead of its own."""
        seen_already = seq <= self._left_at and self._fingerprint() == self._left
        return seen_already or self._segment.text(Field.PHASE) not in (stage, "")

    def _fingerprint(self) -> tuple[bytes, ...]:
        """With what the steps write, so that a fresh copy of a call that was just denied is told apart."""
        fields = Field.PHASE, Field.RAW_MESSAGE, Field.TOOL_CALLS, Field.RESPONSE, Field.TOOL_RESULTS
        return tuple(map(self._segment.read, fields))

    async def _run(self, stage: str) -> None:
        """Only a finished stage is remembered: after a cancel, the segment may hold the next one's context."""
        for step in self.steps.get(stage, ()):
            await step(self._segment)
        self._left_at, self._left = self._segment.seq, self._fingerprint()

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Held until the verdict is in: a plugin that saw our provisional denial would not add its own."""
        await self._mutex.acquire()
        granted = self._link.tell("stage.lock")
        try:
            for pause in LOCK_PAUSES:
                with suppress(KernelError):
                    await asyncio.shield(granted)
                    break
                await asyncio.sleep(pause)
                granted = self._link.tell("stage.lock")
            await asyncio.shield(granted)
            yield
        finally:
            # A task of its own, since a cancelled stage may be granted the lock later.
            self._unlocking = asyncio.create_task(self._unlock(granted))
            if granted.done():
                await asyncio.shield(self._unlocking)

    async def _unlock(self, granted: asyncio.Future[Any]) -> None:
        try:
            await asyncio.wait([granted])
            if not granted.cancelled() and not granted.exception():
                await asyncio.wait([self._link.tell("stage.unlock")])
        finally:
            self._mutex.release()
