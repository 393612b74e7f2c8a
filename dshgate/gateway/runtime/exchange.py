"""One request to a sidecar, from when it is made until it is answered or out of time."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from dshgate.gateway.runtime.messages import Denial

MAX_DENIALS = 20


@dataclass(slots=True, eq=False)
class Exchange:
    """What the maker of a request hears of while it runs. `approve` answers the plugin's asks."""

    tool: str = ""
    approve: Callable[[str], Awaitable[bool]] | None = None
    withdrawn: bool = False
    denials: list[Denial] = field(default_factory=list)

    def note(self, denial: Denial) -> None:
        if len(self.denials) < MAX_DENIALS and denial not in self.denials:
            self.denials.append(denial)


@dataclass(slots=True, eq=False)
class Pending:
    reply: asyncio.Future[Any]
    exchange: Exchange | None
    timer: asyncio.TimerHandle
    deadline: float
    overdue: str
    asks: int = 0
    asking: asyncio.Task[None] | None = None

    def end(self) -> None:
        self.timer.cancel()
        if self.asking:
            self.asking.cancel()
