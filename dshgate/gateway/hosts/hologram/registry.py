"""What the kernel has been told. It can be told of a new tool or stage, but never made to forget one."""

import asyncio
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dshgate.gateway.hosts.hologram.link import KernelError, Link, log
from dshgate.gateway.runtime.messages import Tool
from dshgate.gateway.text import clipped, visible

PREFIX = "dsh_"  # the kernel keeps memory_*, doc_* and others for itself
MAX_SECONDS = 600  # the longest that the kernel waits for a tool
GRACE_SECONDS = 5  # lets the gateway's own deadline, with its better message, come first
QUIET_SECONDS = 0.25  # without a request, before a reload is asked for
_AT_ONCE = 50  # registrations; the heap never gives back what a larger burst takes
_VALID_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")  # any other makes the provider reject every request


@dataclass(frozen=True, slots=True)
class Offer:
    """A tool as the kernel knows it. `seconds` is when the kernel gives up on a call."""

    tool: Tool
    seconds: int

    @classmethod
    def of(cls, tool: Tool) -> "Offer":
        return cls(tool, math.ceil(min(tool.timeout + GRACE_SECONDS, MAX_SECONDS)))

    def serves(self, wanted: "Offer") -> bool:
        """A shorter timeout is no reason for a reload: the gateway enforces it anyway."""
        old, new = self.tool, wanted.tool
        same = (old.description, old.parameters) == (new.description, new.parameters)
        return same and self.seconds >= wanted.seconds


class Registry:
    def __init__(self, link: Link, plugin: str, can_reload: Callable[[], bool]) -> None:
        self.tools: dict[str, Offer] = {}  # by HA's name; a withdrawn tool stays, for the gateway to refuse
        self.notes: dict[str, str] = {}  # what `dshgate_status` should add, by subject
        self._link, self._plugin, self._can_reload = link, plugin, can_reload
        self._scopes: dict[str, str] = {}
        self._outdated: list[str] = []
        self._reload: asyncio.Task[None] | None = None

    async def offer(self, tools: Iterable[Tool], stages: Mapping[str, str]) -> None:
        """Stages come first, so that no tool is ever offered ahead of its checks."""
        await asyncio.gather(*(self._subscribe(stage, scope) for stage, scope in stages.items()))
        wanted = {PREFIX + tool.name if tool.plugin else tool.name: Offer.of(tool) for tool in tools}
        known = self.tools
        self._outdated = [name for name in wanted if name in known and not known[name].serves(wanted[name])]
        new = [name for name in wanted if name not in known]
        for start in range(0, len(new), _AT_ONCE):
            await asyncio.gather(
                *(self._register(name, wanted[name]) for name in new[start : start + _AT_ONCE])
            )
        if self._outdated and (self._reload is None or self._reload.done()):
            self._reload = asyncio.create_task(self._reload_when_quiet())

    async def _subscribe(self, stage: str, scope: str) -> None:
        if self._scopes.get(stage) in (scope, "global"):
            return
        if await self._tell(f"the stage {stage}", "stage.register", {"stage": stage, "scope": scope}):
            self._scopes[stage] = scope

    async def _register(self, name: str, offer: Offer) -> None:
        subject, tool = f"the tool {clipped(visible(name), 100)}", offer.tool
        if not _VALID_NAME.fullmatch(name) or tool.parameters.get("type") != "object":
            self.notes[subject] = f"HologramAgent is not offered {subject}: its name or schema is not valid."
            return
        definition = {
            "name": name,
            "description": tool.description,
            "parameters": {"properties": {}} | tool.parameters,  # some providers insist on the key
            "timeout": f"{offer.seconds}s",
        }
        self.tools[name] = offer  # the first call can overtake the kernel's answer
        if not await self._tell(
            subject, "tool.register", {"name": name, "def": definition, "has_cleaner": False}
        ):
            del self.tools[name]

    async def _reload_when_quiet(self) -> None:
        """Only a reload replaces a definition. It ends every call in flight, so it waits for them."""
        loop = asyncio.get_running_loop()
        while (
            self._link.busy or loop.time() - self._link.last_answer < QUIET_SECONDS or not self._can_reload()
        ):
            await asyncio.sleep(QUIET_SECONDS / 5)
        if self._outdated:
            subject = (
                f"the reload that {clipped(', '.join(self._outdated), 200)} needs for its new definition"
            )
            log(f"asking for {subject}")
            await self._tell(subject, "plugin.reloadOne", {"name": self._plugin})

    async def _tell(self, subject: str, method: str, params: dict[str, Any]) -> bool:
        try:
            await self._link.request(method, params)
        except KernelError as error:
            self.notes[subject] = f"HologramAgent did not accept {subject}: {error}"
            log(self.notes[subject])
            return False
        self.notes.pop(subject, None)
        return True
