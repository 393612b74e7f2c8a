"""The plugin's life: the handshake, the start, the gateway behind it, and the stop."""

import asyncio
import mmap
import os
import traceback
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import GatewayError
from dshgate.gateway.hosts.hologram import folders, standby
from dshgate.gateway.hosts.hologram.calls import Calls
from dshgate.gateway.hosts.hologram.link import Handler, Link, log
from dshgate.gateway.hosts.hologram.memory import Arena, read_superblock
from dshgate.gateway.hosts.hologram.narrator import Narrator
from dshgate.gateway.hosts.hologram.record import NAME, Record
from dshgate.gateway.hosts.hologram.registry import Registry
from dshgate.gateway.hosts.hologram.reviewer import Reviewer
from dshgate.gateway.hosts.hologram.segment import FIELD_COUNT, Segment
from dshgate.gateway.hosts.hologram.stages import Stages, Steps
from dshgate.gateway.hosts.hologram.vault import Vault
from dshgate.gateway.runtime.gateway import WATCH_SECONDS, Gateway
from dshgate.gateway.runtime.messages import Caller, CallResult
from dshgate.gateway.runtime.reload import Stamps
from dshgate.gateway.runtime.status import STATUS_TOOL
from dshgate.gateway.state import State

STOP_SECONDS = 4.0  # HA waits 5 s for the answer to a stop, and 5 s more for the exit


class Adapter:
    def __init__(self, record: Record, folder: Path, region: int, link: Link) -> None:
        self.stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._record, self._folder, self._region, self._link = record, folder, region, link
        self._vault = Vault(link)
        self._gateway: Gateway | None = None
        self._problem = "it has not started yet"
        self._changed, self._announced = asyncio.Event(), asyncio.Event()
        self._opening = asyncio.Lock()
        self._cleanup = AsyncExitStack()
        self._tasks: list[asyncio.Task[None]] = []
        self._closing: asyncio.Task[None] | None = None
        self.handlers: dict[str, Handler] = {"handshake": self._handshake, "plugin.stop": self._stop}

    async def _handshake(self, _: int, offer: dict[str, Any]) -> dict[str, Any]:
        """Both generations are major version 1, so only the layout tells them apart."""
        version = offer.get("arena_version", 2)
        if offer.get("field_count") != FIELD_COUNT or version not in (2, 3):
            raise GatewayError(
                f"dshgate speaks HologramAgent's plugin protocols v2 and v3, with {FIELD_COUNT} fields; "
                f"this kernel offers field_count {offer.get('field_count')} and "
                f"arena_version {offer.get('arena_version')}"
            )
        memory = mmap.mmap(self._region, offer["shm_size"])
        memory.madvise(mmap.MADV_DONTFORK)
        os.close(self._region)
        stage, arena = read_superblock(memory)
        name = offer.get("plugin_name") or NAME
        self._registry = Registry(self._link, name, self._can_reload)
        self._stages = Stages(self._link, Segment(memory, stage))
        calls = Calls(self._link, Arena(memory, arena, version), self._registry, self._vault, self._call)
        del self.handlers["handshake"]
        self.handlers |= {"plugin.init": self._init, "plugin.start": self._start}
        self.handlers |= {"tool.invoke": calls.invoke, "stage.invoke": self._stages.invoke}
        # Any other major version than the kernel's own would disable the plugin for good.
        answer = {"sdk_version": offer.get("core_version"), "plugin_name": name, "pid": os.getpid()}
        return answer | ({"arena_version": 3} if version == 3 else {})

    async def _init(self, _: int, params: dict[str, Any]) -> None:
        """The policy is the only configuration."""

    async def _start(self, _: int, params: dict[str, Any]) -> None:
        del self.handlers["plugin.start"]
        self._own_data = await folders.own_data(self._link)
        await self._vault.open()
        files = Stamps(Path(self._record.policy))
        await self._open_gateway()
        await self._announce()
        self._tasks += map(asyncio.create_task, (self._await_cure(files), self._follow_changes()))

    async def _open_gateway(self) -> None:
        """Never fails the start: HA would only retry and then give up, with nobody told why."""
        async with self._opening:
            if self._gateway:
                return
            try:
                gateway = Gateway(
                    Path(self._record.policy),
                    State(Path(self._record.state)),
                    keys=[bytes.fromhex(key) for key in self._record.keys],
                    serving=True,
                    forbidden=folders.off_limits(self._folder, self._own_data),
                )
                await self._cleanup.enter_async_context(gateway)
            except (GatewayError, OSError) as error:
                if (problem := standby.explain(error, self._record)) != self._problem:
                    log(f"not running: {problem}")
                self._problem = problem
                return
            self._gateway = gateway
            self._reviewer = Reviewer(gateway.hooks, self._vault, self._registry.tools)
            self._narrator = Narrator(gateway.conversation, self._vault)
            self._stages.prepare = gateway.follow_edits
            gateway.on_change(self._note_change)
            self._note_change()

    async def _await_cure(self, files: Stamps) -> None:
        while self._gateway is None:
            await asyncio.sleep(WATCH_SECONDS)
            if files.changed():
                await self._open_gateway()

    def _note_change(self) -> None:
        self._reviewer.forget_verdicts()
        self._announced.clear()
        self._changed.set()

    async def _follow_changes(self) -> None:
        while await self._changed.wait():
            try:
                await self._announce()
            except Exception:  # calls wait for the announcement, and later edits must still be followed
                log(traceback.format_exc())
                self._announced.set()

    def _can_reload(self) -> bool:
        """A reload would lose the last good policy after a broken edit, and the hooks of a call under way."""
        return not (self._gateway and (self._gateway.stale_policy or self._reviewer.awaits_results))

    async def _announce(self) -> None:
        """Tell the kernel of every tool and stage that it does not know yet."""
        self._changed.clear()
        if gateway := self._gateway:
            standby.remember_guards(self._own_data, gateway.deployment.policy)
            if gateway.hooks.active or gateway.conversation.wants_events:
                bases, self._registry.notes["folders"] = await folders.path_bases(self._link)
                gateway.hooks.folders = gateway.conversation.folders = bases
            steps = self._steps(gateway)
        else:
            steps = standby.steps(self._own_data, self._record, lambda: self._problem)
        scopes = dict.fromkeys(steps, "global")
        if self._vault.needs_stage:
            steps.setdefault("before_toolcall", []).append(self._vault.expect)
            scopes.setdefault("before_toolcall", "own_tools")
        self._stages.steps = steps
        await self._registry.offer(gateway.tools() if gateway else [STATUS_TOOL], scopes)
        if not self._changed.is_set():
            self._announced.set()

    def _steps(self, gateway: Gateway) -> Steps:
        """Only what some plugin needs, since each stage costs every call of HA's. Checks come first."""
        reviewer, narrator = self._reviewer, self._narrator
        hooks, events = gateway.hooks.active, gateway.conversation.wants_events
        steps: Steps = {}
        for needed, stage, step in (
            (hooks, "post_action", reviewer.check_batch),
            (hooks, "before_toolcall", reviewer.check_call),
            (hooks, "after_toolcall", reviewer.check_result),
            (events, "pre_action", narrator.begin_turn),
            (gateway.conversation.wants_prompt, "pre_action", narrator.add_prompt),
            (events, "post_action", narrator.tell_reply),
            (events, "before_toolcall", narrator.tell_call),
            (events, "after_toolcall", narrator.tell_result),
            (events, "after_output", narrator.end_turn),
        ):
            if needed:
                steps.setdefault(stage, []).append(step)
        return steps

    async def _call(self, name: str, arguments: dict[str, Any], caller: Caller) -> CallResult:
        if self._gateway is None:
            await self._open_gateway()
        if self._gateway is None:
            return CallResult.of_text(f"dshgate is not running, so it offers no tools: {self._problem}")
        result = await self._gateway.call(name, arguments, caller)
        await self._announced.wait()  # a tool that this call brought must exist by the time that it returns
        if name == STATUS_TOOL.name and (notes := "\n".join(filter(None, self._registry.notes.values()))):
            result.content.append({"type": "text", "text": notes})
        return result

    async def _stop(self, request: int, params: dict[str, Any]) -> None:
        self._link.abort_all(but=request, reason="dshgate is stopping")
        self.handlers.clear()
        await asyncio.wait([self.close()], timeout=STOP_SECONDS)
        self.stopped.set_result(None)

    def close(self) -> asyncio.Task[None]:
        for task in self._tasks:
            task.cancel()
        self._closing = self._closing or asyncio.create_task(self._cleanup.aclose())
        return self._closing


async def serve(record: Record, folder: str, incoming: int, outgoing: int, region: int) -> None:
    """Returns after `plugin.stop`, or once the kernel closes the pipe."""
    link = Link()
    adapter = Adapter(record, Path(folder), region, link)
    await link.open(incoming, outgoing, adapter.handlers)
    await asyncio.wait([adapter.stopped, link.closed], return_when=asyncio.FIRST_COMPLETED)
    await link.drain()
    await asyncio.wait([adapter.close()], timeout=STOP_SECONDS)
