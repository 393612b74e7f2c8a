"""Samples each sandbox's memory and disk, from threads that a busy event loop cannot hold up.

The nearer a sandbox is to a limit, the sooner it is sampled again, which bounds the overshoot.
"""

import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dshgate.policy.models import Limits
from dshgate.policy.quantities import GIB
from dshgate.sandbox_node.jail.client import Jail

# The fastest growth that is allowed for, in bytes a second, and the shortest and longest wait.
_MEMORY_PACE = (4 * GIB, 0.01, 0.25)
_DISK_PACE = (2 * GIB, 0.05, 1.0)
_LEAST_FILE_BYTES = 4096  # an empty file takes an inode
_RESIDENT = re.compile(rb"^(?:RssAnon|VmSwap|VmPTE):\s+(\d+)", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^(?:Pss_Anon|SwapPss|VmPTE):\s+(\d+)", re.MULTILINE)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _views(pid: int) -> Iterator[str]:
    """A process whose first thread has ended shows nothing under its own number, but lives on."""
    yield f"/proc/{pid}"
    with suppress(OSError):
        yield from (f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task"))


def _live_view(pid: int) -> tuple[str, bytes]:
    statuses = ((view, _read(f"{view}/status")) for view in _views(pid))
    return next(((view, status) for view, status in statuses if b"\nRssAnon:" in status), ("", b""))


def _kibibytes(pattern: re.Pattern[bytes], text: bytes) -> int:
    return 1024 * sum(map(int, pattern.findall(text)))


class _Family:
    """Which pid 1 each process on the machine descends from. An orphan goes to its own namespace's."""

    def __init__(self) -> None:
        self._parents: dict[tuple[int, int], int] = {}  # by pid and inode, since pids are used again
        self._children: dict[int, list[int]] = {}
        self._read_at = 0.0

    def descendants(self, pid: int) -> list[int]:
        if time.monotonic() - self._read_at > _MEMORY_PACE[1]:
            self._read_processes()
        found = [pid]
        for parent in found:
            found += self._children.get(parent, ())
        return found[1:]

    def _read_processes(self) -> None:
        with os.scandir("/proc") as entries:
            alive = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        parents, self._children = {}, {}
        for key in alive.items():
            parent = self._parents.get(key)
            if parent is None or (parent and (parent, alive.get(parent)) not in self._parents):
                parent = int(_read(f"/proc/{key[0]}/stat").rpartition(b")")[2][3:].partition(b" ")[0] or 0)
            parents[key] = parent
            self._children.setdefault(parent, []).append(key[0])
        self._parents, self._read_at = parents, time.monotonic()


def folder_bytes(folder: Path, enough: int) -> int:
    """Stops counting past `enough`. A part that cannot be walked counts as too much."""
    total, pending = 0, [str(folder)]
    while pending and total <= enough:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        total += max(status.st_blocks * 512, _LEAST_FILE_BYTES)
                        pending += [entry.path] * stat.S_ISDIR(status.st_mode)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return enough + 1
    return total


@dataclass(eq=False)
class Watch:
    jail: Jail
    home: Path
    limits: Limits
    may_spawn: bool
    exceeded: Callable[[str, int], None]  # the key and the peak; called on a watchdog thread

    def _processes(self, family: _Family) -> list[int]:
        return family.descendants(self.jail.init_pid) if self.may_spawn else [self.jail.program_pid]

    def memory(self, family: _Family) -> int:
        views = [_live_view(pid) for pid in self._processes(family)]
        scratch = self.jail.scratch_bytes()
        total = scratch + sum(_kibibytes(_RESIDENT, status) for _, status in views)
        if total > self.limits.memory and len(views) > 1:
            # Between fork and exec a child shows its parent's pages too. The exact figure is slow to get.
            return scratch + sum(_exact_memory(view, status) for view, status in views if view)
        return total

    def disk(self, family: _Family) -> int:
        unlinked: dict[int, int] = {}
        device = self.home.stat().st_dev
        for pid in self._processes(family):
            unlinked |= _unlinked_files(_live_view(pid)[0], device)
        return folder_bytes(self.home, self.limits.disk) + self.jail.scratch_bytes() + sum(unlinked.values())


def _exact_memory(view: str, status: bytes) -> int:
    if rollup := _read(f"{view}/smaps_rollup"):
        return _kibibytes(_PROPORTIONAL, rollup + status)
    return _kibibytes(_RESIDENT, _read(f"{view}/status"))


def _unlinked_files(view: str, device: int) -> dict[int, int]:
    """Deleted files that are still open take disk, and no walk finds them."""
    sizes = {}
    with suppress(OSError):
        for fd in os.listdir(f"{view}/fd") if view else ():
            with suppress(OSError):
                status = os.stat(f"{view}/fd/{fd}")
                if not status.st_nlink and status.st_dev == device:
                    sizes[status.st_ino] = status.st_blocks * 512
    return sizes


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
        family = _Family()
        while True:
            for watch in self._next_due():
                self._sample(watch, family)

    def _sample(self, watch: Watch, family: _Family) -> None:
        started = time.thread_time()
        try:
            used = getattr(watch, self._key)(family)
        except OSError:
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
