"""How much memory and disk a sandbox is using, as the kernel tells it from outside."""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dshgate.sandbox_node.jail.client import Jail

_FAMILY_SECONDS = 0.01  # one reading of the process table serves every sandbox that is due
_SOCKET_BYTES = 256 << 10  # the most that a socket other than TCP holds, since it cannot resize its buffers
_FREE_SOCKETS = 16  # the gateway's own, and a few pipes
_SOCKETS = re.compile(rb"sockets: used (\d+)")  # closed ones that still hold data included
# Not the states SYN_RECV and TIME_WAIT, which are no sockets and would hide others from the count.
_TCP_QUEUES = re.compile(rb"^ *\d+: \S+ \S+ (?!0[36])\w\w (\w{8}):(\w{8})", re.MULTILINE)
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


class Family:
    """Which pid 1 each process on the machine descends from. An orphan goes to its own namespace's."""

    def __init__(self) -> None:
        self._parents: dict[tuple[int, int], int] = {}  # by pid and inode, since pids are used again
        self._children: dict[int, list[int]] = {}
        self._read_at = 0.0

    def descendants(self, pid: int) -> list[int]:
        if time.monotonic() - self._read_at > _FAMILY_SECONDS:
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


def _socket_bytes(pid: int) -> int:
    """Socket buffers are the kernel's memory, and in no process's figures."""
    net = f"/proc/{pid}/net"
    sockets = _SOCKETS.match(_read(f"{net}/sockstat"))
    if not sockets or int(sockets[1]) <= _FREE_SOCKETS:
        return 0
    queues = _TCP_QUEUES.findall(_read(f"{net}/tcp") + _read(f"{net}/tcp6"))
    others = max(int(sockets[1]) - len(queues) - _FREE_SOCKETS, 0)
    return others * _SOCKET_BYTES + sum(int(sent, 16) + int(received, 16) for sent, received in queues)


def memory_bytes(jail: Jail, processes: list[int], enough: int) -> int:
    views = [_live_view(pid) for pid in processes]
    shared = jail.scratch_bytes() + _socket_bytes(jail.init_pid)
    total = shared + sum(_kibibytes(_RESIDENT, status) for _, status in views)
    if total > enough and len(views) > 1:
        # Between fork and exec a child shows its parent's pages too. The exact figure is slow to get.
        return shared + sum(_exact_memory(view, status) for view, status in views if view)
    return total


def disk_bytes(jail: Jail, processes: list[int], home: Path, enough: int) -> int:
    unlinked: dict[int, int] = {}
    device = home.stat().st_dev
    for pid in processes:
        unlinked |= _unlinked_files(_live_view(pid)[0], device)
    return folder_bytes(home, enough) + jail.scratch_bytes() + sum(unlinked.values())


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
