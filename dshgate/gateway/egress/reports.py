"""What the gateway is told about one sandbox. No plugin can flood it, or the audit log, from here."""

import asyncio
import time
from collections import Counter

from dshgate.gateway.egress.channel import Channel
from dshgate.gateway.egress.secrets import Secret, Secrets

GATHER = 0.25  # seconds in which connections to one place become one record
DIAL_PATIENCE = 2.0  # seconds after a refused name's lookup in which its port may yet be learnt
BURST, PER_SECOND = 64, 8  # refusals that are named; four times as many records name their target


class Allowance:
    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._rate = burst, per_second
        self._left, self._since = float(burst), time.monotonic()

    def spend(self) -> bool:
        now = time.monotonic()
        self._left, self._since = min(self._burst, self._left + (now - self._since) * self._rate), now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class Reports:
    def __init__(self, channel: Channel, link: int, plugin: str, secrets: list[Secret]) -> None:
        self._channel, self._link, self._plugin = channel, link, plugin
        self._scrub = Secrets({}, tuple(secrets)).scrub
        self._refusals = Allowance(BURST, PER_SECOND)
        self._records = Allowance(4 * BURST, 4 * PER_SECOND)
        self._just_denied: set[str] = set()
        self._connections: Counter[tuple[str, str]] = Counter()
        self._looked_up: dict[str, asyncio.TimerHandle] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()

    def denied(self, kind: str, target: str) -> None:
        """Sent at once, so that it arrives before the failure that it causes."""
        if timer := self._looked_up.pop(target.partition(":")[0], None):
            timer.cancel()
        if target in self._just_denied:
            return
        if self._refusals.spend():
            self._just_denied.add(target)
            self._channel.send(
                {"do": "denied", "link": self._link, "kind": kind, "target": self._scrub(target)}
            )
            self._record_soon()
        else:
            self.connection("", "refused, too often to name each")

    def looked_up(self, name: str) -> None:
        """A name that is not granted. It is reported with its port if it is dialled, and bare if not."""
        if name not in self._looked_up and len(self._looked_up) < BURST:
            self._looked_up[name] = self._loop.call_later(DIAL_PATIENCE, self.denied, "host", name)

    def connection(self, target: str, status: str) -> None:
        named = (target, status) in self._connections or self._records.spend()
        self._connections[target if named else "", status] += 1
        self._record_soon()

    def flush(self) -> None:
        for name in list(self._looked_up):
            self.denied("host", name)
        self._record()

    def _record_soon(self) -> None:
        self._timer = self._timer or self._loop.call_later(GATHER, self._record)

    def _record(self) -> None:
        if self._timer:
            self._timer.cancel()
        for (target, status), count in self._connections.items():
            fields = {"plugin": self._plugin, "target": self._scrub(target), "status": status, "count": count}
            self._channel.send({"do": "record", "fields": fields})
        self._timer = None
        self._connections.clear()
        self._just_denied.clear()
