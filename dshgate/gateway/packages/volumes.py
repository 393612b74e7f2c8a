"""Where a package's files are read from: the disk, or an archive that has been parsed.

Paths are absolute strings in both. An archive's root is "/", so nothing in it can name a host file.
"""

import os
import posixpath
import stat
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from enum import Enum, auto

from dshgate.gateway.errors import Refused
from dshgate.gateway.packages.limits import CHUNK_BYTES, MAX_LINK_STEPS
from dshgate.gateway.packages.names import quoted

Chunks = Generator[bytes, None, None]


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()
    LINK = auto()
    SPECIAL = auto()


def beneath(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


class Volume(ABC):
    private: frozenset[str] = frozenset()  # real paths that are no part of a package around them

    @abstractmethod
    def kind(self, path: str) -> Kind | None:
        """What is at a path whose folders are real; a link is not followed."""

    @abstractmethod
    def entries(self, folder: str) -> Iterable[tuple[str, Kind]]: ...

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read(self, files: Iterable[str]) -> Generator[Chunks, None, None]:
        """The contents of each file in turn, given by real path."""

    @abstractmethod
    def link_target(self, path: str) -> str | None:
        """None if it leads out of the volume."""

    def real(self, path: str) -> str | None:
        """The path without links, or None if it is missing, loops or leaves the volume."""
        pending, done = path.split("/")[::-1], ""
        for _ in range(MAX_LINK_STEPS):
            if not pending:
                return done or "/"
            part = pending.pop()
            if part in ("", "."):
                continue
            kind = None if part == ".." else self.kind(f"{done}/{part}")
            if part == ".." and done:
                done = done.rpartition("/")[0]
            elif kind is Kind.LINK and (target := self.link_target(f"{done}/{part}")):
                pending += target.split("/")[::-1]
                done = "" if target.startswith("/") else done
            elif kind in (None, Kind.LINK):
                return None
            else:
                done = f"{done}/{part}"
        return None


_KINDS = {stat.S_IFREG: Kind.FILE, stat.S_IFDIR: Kind.FOLDER, stat.S_IFLNK: Kind.LINK}


class Disk(Volume):
    """`hidden` is the state folder, which is no part of a package that happens to contain it."""

    def __init__(self, hidden: str, private: Iterable[os.PathLike[str]] = ()) -> None:
        self._hidden = hidden
        self.private = frozenset(map(os.path.realpath, private))

    def kind(self, path: str) -> Kind | None:
        if path == self._hidden:
            return None
        try:
            return _KINDS.get(stat.S_IFMT(os.lstat(path).st_mode), Kind.SPECIAL)
        except (FileNotFoundError, NotADirectoryError, ValueError):  # the last: a name that no file can have
            return None

    def entries(self, folder: str) -> Iterable[tuple[str, Kind]]:
        with os.scandir(folder) as entries:
            for entry in entries:
                kind = Kind.FILE if entry.is_file(follow_symlinks=False) else self.kind(entry.path)
                if kind:
                    yield entry.name, kind

    def size(self, path: str) -> int:
        return os.lstat(path).st_size

    def link_target(self, path: str) -> str:
        return os.readlink(path)

    def read(self, files: Iterable[str]) -> Generator[Chunks, None, None]:
        current, fd = None, os.open("/", os.O_PATH)
        try:
            for path in files:
                folder, name = posixpath.split(path)
                if folder != current:
                    fd, previous, current = _open_folder(folder), fd, folder
                    os.close(previous)
                yield _read_file(name, fd)
        finally:
            os.close(fd)


def _open_folder(folder: str) -> int:
    """A plugin may be able to write to its source, and swap a folder for a link after it was listed."""
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    if os.readlink(f"/proc/self/fd/{fd}") != folder:
        os.close(fd)
        raise Refused(f"{quoted(folder)} changed while it was being read")
    return fd


def _read_file(name: str, folder: int) -> Chunks:
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        # A small buffer: most files are small, and a large one is mapped anew for each read.
        while chunk := os.read(fd, CHUNK_BYTES // 16):
            yield chunk
    finally:
        os.close(fd)
