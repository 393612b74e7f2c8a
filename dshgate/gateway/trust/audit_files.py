"""The audit log on disk: `audit.jsonl`, and before it `audit.jsonl.N`, where N is that file's last record.

Every writer appends under one flock, which ends with its process. Each step of an append or a rotation
leaves files from which the next writer can go on.
"""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from dshgate.gateway.files import locked
from dshgate.gateway.state import State
from dshgate.gateway.trust.audit_chain import EMPTY, MAX_LINE, Head, parse_line, seal

LOG_NAME = "audit.jsonl"
LOCK_NAME = "audit.lock"
FILE_BYTES = 16 << 20
ROTATED_FILES = 7


def rotated_files(root: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in root.glob(f"{LOG_NAME}.*") if path.suffix[1:].isdecimal()), key=_last_seq)


def _last_seq(rotated: Path) -> int:
    return int(rotated.suffix[1:])


def _tail(fd: int) -> bytes:
    size = os.fstat(fd).st_size
    # Nearly every record fits the small read, which another gateway's every append makes us repeat.
    tail = os.pread(fd, 4096, max(0, size - 4096))
    return tail if tail.count(b"\n") > 1 else os.pread(fd, MAX_LINE, max(0, size - MAX_LINE))


def _head_of(tail: bytes) -> Head | None:
    """The last sound record. Damage after it stays in the file for `--verify` to name."""
    for line in reversed(tail.split(b"\n")[:-1]):
        with suppress(ValueError):
            record = parse_line(line + b"\n")
            return Head(record["seq"], record["hash"])
    return None


class Appender:
    """One process's end of the log. `encode` makes the log's records about itself."""

    def __init__(self, state: State, encode: Callable[..., bytes]) -> None:
        self._root = state.folder()
        self._path = str(self._root / LOG_NAME)
        self._encode = encode
        self._lock = os.open(self._root / LOCK_NAME, os.O_RDONLY | os.O_CREAT, 0o600)
        self._fd = -1
        self._inode = self._size = -1
        self._head = EMPTY

    def append(self, members: bytes) -> None:
        """Raises OSError if the record could not be written; the log is then as it was."""
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            if not self._is_as_left():
                self._catch_up()
            if self._size >= FILE_BYTES:
                os.rename(self._path, f"{self._path}.{self._head.seq}")
                self._catch_up()
            self._write(members)
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def close(self) -> None:
        self._close_log()
        os.close(self._lock)

    def _close_log(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = self._inode = -1

    def _is_as_left(self) -> bool:
        try:
            now = os.stat(self._path)
        except FileNotFoundError:
            return False
        return now.st_ino == self._inode and now.st_size == self._size

    def _catch_up(self) -> None:
        """Find the chain's end after another writer's append, rotation or death."""
        self._close_log()
        self._fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        now = os.fstat(self._fd)
        tail = _tail(self._fd)
        torn = len(tail.rpartition(b"\n")[2])
        self._size = now.st_size - torn
        if torn:
            os.ftruncate(self._fd, self._size)
        found = _head_of(tail) or self._rotated_head()
        # If records that this process saw are gone, it goes on from them, so that the gap shows.
        if found.seq > self._head.seq:
            self._head = found
        if not self._size:
            self._drop_oldest()
        if torn:
            self._write(self._encode("repair", torn_bytes=torn))
        self._inode = now.st_ino

    def _rotated_head(self) -> Head:
        for path in rotated_files(self._root)[-1:]:
            with path.open("rb") as file:
                return _head_of(_tail(file.fileno())) or Head(_last_seq(path), EMPTY.hash)
        return EMPTY

    def _drop_oldest(self) -> None:
        """Say in the chain what is about to go, so that a file removed by anyone else is missed."""
        if dropped := rotated_files(self._root)[:-ROTATED_FILES]:
            self._write(self._encode("rotation", kept_from=_last_seq(dropped[-1]) + 1))
            for path in dropped:
                path.unlink()

    def _write(self, members: bytes) -> None:
        line, head = seal(self._head, members)
        if os.write(self._fd, line) < len(line):
            os.ftruncate(self._fd, self._size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._head = head
        self._size += len(line)


class Reader:
    """Reads whole lines as (file name, line number, bytes). Each `lines()` goes on where the last ended."""

    def __init__(self, state: State) -> None:
        self._root = state.root
        self._file: BinaryIO | None = None  # held open, so that its inode's number is not reused
        self._offset = self._number = 0
        self.torn_bytes = 0

    def lines(self) -> Iterator[tuple[str, int, bytes]]:
        with ExitStack() as stack:
            files = self._open_unread(stack)
            for file, size in files:
                if not self._is_reading(file):
                    self.close()
                    self._file = open(os.dup(file.fileno()), "rb")  # noqa: SIM115
                    self._offset = self._number = 0
                yield from self._lines_of(file, size, is_last=file is files[-1][0])

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _is_reading(self, file: BinaryIO) -> bool:
        return self._file is not None and os.path.sameopenfile(self._file.fileno(), file.fileno())

    def _open_unread(self, stack: ExitStack) -> list[tuple[BinaryIO, int]]:
        """The files and their sizes at one instant. Writers wait only for that, not for the reading."""
        files: list[tuple[BinaryIO, int]] = []
        with ExitStack() as instant:
            with suppress(FileNotFoundError):  # nothing was written yet, or this is a copy of a log
                instant.enter_context(locked(self._root / LOCK_NAME, shared=True))
            for path in filter(Path.exists, [*rotated_files(self._root), self._root / LOG_NAME]):
                file = stack.enter_context(path.open("rb"))
                if self._is_reading(file):
                    files.clear()
                files.append((file, os.fstat(file.fileno()).st_size))
        return files

    def _lines_of(self, file: BinaryIO, size: int, is_last: bool) -> Iterator[tuple[str, int, bytes]]:
        name = os.path.basename(file.name)
        file.seek(self._offset)
        self.torn_bytes = 0
        while line := file.readline(max(0, min(MAX_LINE, size - self._offset))):
            if is_last and not line.endswith(b"\n") and len(line) < MAX_LINE:
                self.torn_bytes = len(line)
                return
            self._offset += len(line)
            self._number += 1
            yield name, self._number, line
