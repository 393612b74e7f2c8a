"""Samples each sandbox's memory and disk, from threads that a busy event loop cannot hold up.

The nearer a sandbox is to a limit, the sooner it is sampled again, which bounds the overshoot.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dshgate.gateway.runtime.usage import Family, disk_bytes, memory_bytes
from dshgate.policy.models import Limits
from dshgate.policy.quantities import GIB
from dshgate.sandbox_node.jail.client import Jail

# The fastest growth that is allowed for, in bytes a second, and the shortest and longest wait.
_MEMORY_PACE = (4 * GIB, 0.01, 0.25)
_DISK_PACE = (2 * GIB, 0.05, 1.0)


@dataclass(eq=False)
class Watch:
    jail: Jail
    home: Path
    limits: Limits
    may_spawn: bool
    exceeded: Callable[[str, int], None]  # the key and the peak; called on a watchdog thread

    def _processes(self, family: Family) -> list[int]:
        return family.descendants(self.jail.init_pid) if self.may_spawn else [self.jail.program_pid]

    def memory(self, family: Family) -> int:
        return memory_bytes(self.jail, self._processes(family), self.limits.memory)

    def disk(self, family: Family) -> int:
        return disk_bytes(self.jail, self._processes(family), self.home, self.limits.disk)


class _Sampler:
    def __init__(self, key: str, pace: tuple[int, float, float]) -> None:
        self._key, self._pace = key, pace
        self._due: dict[Watch, float] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, watch: Watch) -> None:
        with self._changed:
            self._due[watch] = time.monotonic() + self._wait(watch, 0)
            self._changed.notify()
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name=f"{self._key} watchdog", daemon=True)
            self._thread.start()

    def remove(self, watch: Watch) -> None:
        with self._changed:
            self._due.pop(watch, None)

    def _wait(self, watch: Watch, used: int) -> float:
        growth, shortest, longest = self._pace
        headroom: int = getattr(watch.limits, self._key) - used
        return min(max(headroom / growth, shortest), longest)

    def _next_due(self) -> list[Watch]:
        with self._changed:
            while True:
                now = time.monotonic()
                if due := [watch for watch, when in self._due.items() if when <= now]:
                    return due
                soonest = min(self._due.values(), default=None)
                self._changed.wait(None if soonest is None else max(soonest - now, self._pace[1]))

    def _run(self) -> None:
        family = Family()
        while True:
            for watch in self._next_due():
                self._sample(watch, family)

    def _sample(self, watch: Watch, family: Family) -> None:
        started = time.thread_time()
        try:
            used = getattr(watch, self._key)(family)
        except (OSError, ValueError):
            used = 0  # it has just ended
        over = used > getattr(watch.limits, self._key)
        with self._changed:
            if watch not in self._due:
                return
            cost = time.thread_time() - started  # a slow walk must not take all of the gateway's time
            self._due[watch] = time.monotonic() + max(self._wait(watch, used), 4 * cost)
            if over:
                del self._due[watch]
                watch.exceeded(self._key, used)


_SAMPLERS = (_Sampler("memory", _MEMORY_PACE), _Sampler("disk", _DISK_PACE))


def start(watch: Watch) -> None:
    for sampler in _SAMPLERS:
        sampler.add(watch)


def stop(watch: Watch) -> None:
    """Once this returns, `exceeded` is not called again."""
    for sampler in _SAMPLERS:
        sampler.remove(watch)
