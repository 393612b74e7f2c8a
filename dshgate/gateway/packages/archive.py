"""A .tgz or .zip as a volume. Nothing is extracted: members are data, and links are only looked up."""

import marshal
import os
import subprocess
import sys
from collections.abc import Generator, Iterable
from pathlib import Path

import dshgate
from dshgate.gateway.errors import Refused
from dshgate.gateway.packages import limits
from dshgate.gateway.packages.members import FILE, FOLDER, HARD_LINK, Member
from dshgate.gateway.packages.names import MACOS_LITTER, contained, quoted
from dshgate.gateway.packages.volumes import Chunks, Kind, Volume

_PARSER = "import sys; sys.path.append(sys.argv[1]); from dshgate.gateway.packages.parser import main; main()"


def _parse(archive: Path, spool: Path) -> tuple[list[Member], str]:
    """Hostile bytes are parsed in a process of their own, under a memory and a time limit."""
    command = [
        sys.executable,
        "-I",
        "-S",
        "-W",
        "ignore",
        "-c",
        _PARSER,
        str(Path(dshgate.__file__).parents[1]),
    ]
    with archive.open("rb") as source, spool.open("xb") as target:
        try:
            done = subprocess.run(
                command, stdin=source, stdout=target, stderr=subprocess.PIPE, timeout=limits.UNPACK_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise Refused(f"reading the archive took more than {limits.UNPACK_SECONDS} s") from None
    if done.returncode:
        raise Refused(
            done.stderr.decode(errors="replace").strip()[-500:] or "the archive's parser was killed"
        )
    index: tuple[list[Member], str] = marshal.loads(done.stderr.partition(b"\0")[2])
    return index


class Archive(Volume):
    """`spool` is made to hold the members' contents, end to end, for as long as the volume is used."""

    def __init__(self, archive: Path, spool: Path) -> None:
        self._spool = spool
        self._folders: dict[str, dict[str, Kind]] = {"": {}}
        self._files: dict[str, tuple[int, int]] = {}  # offset and size in the spool
        self._links: dict[str, str] = {}
        members, self.comment = _parse(archive, spool)
        for member in members:
            self._add(member)
        self.name_bytes = sum(len(name) + len(target) for name, _, _, _, target in members)

    @property
    def entry_count(self) -> int:
        return len(self._folders) + len(self._files) + len(self._links)

    @property
    def top(self) -> str:
        """The single top folder, if there is one."""
        entries = {name: kind for name, kind in self.entries("/") if not MACOS_LITTER.fullmatch(name)}
        return f"/{next(iter(entries))}" if list(entries.values()) == [Kind.FOLDER] else "/"

    def kind(self, path: str) -> Kind | None:
        folder, _, name = path.rpartition("/")
        return self._folders.get(folder, {}).get(name) if name else Kind.FOLDER

    def entries(self, folder: str) -> Iterable[tuple[str, Kind]]:
        return self._folders[folder.rstrip("/")].items()

    def size(self, path: str) -> int:
        return self._files[path][1]

    def link_target(self, path: str) -> str | None:
        return None if self._links[path].startswith("/") else self._links[path]

    def read(self, files: Iterable[str]) -> Generator[Chunks, None, None]:
        with self._spool.open("rb", buffering=0) as spool:
            for path in files:
                yield _read_span(spool.fileno(), *self._files[path])

    def _add(self, member: Member) -> None:
        name, kind, offset, size, target = member
        if name.endswith(("/Icon\r", "/._Icon\r")):
            return  # a macOS folder's icon: it would be left out, so its name is no cause to refuse
        path = f"/{contained(name)}"
        if kind == FOLDER:
            self._add_folder(path.rstrip("/"))
        elif kind == FILE:
            self._add_file(path, (offset, size))
        elif kind == HARD_LINK:
            # Unlike a symbolic link's, its target counts from the archive's root.
            span = self._files.get("/" + target.removeprefix("./"))
            if span is None:
                raise Refused(f"the hard link {quoted(name)} names no earlier file: {quoted(target)}")
            self._enter(path, Kind.FILE)
            self._files[path] = span
        else:
            self._enter(path, Kind.LINK)
            self._links[path] = target

    def _add_folder(self, path: str) -> None:
        if path not in self._folders:
            self._enter(path, Kind.FOLDER)
            self._folders[path] = {}

    def _add_file(self, path: str, span: tuple[int, int]) -> None:
        # Some versions of npm pack a file twice. That is harmless only if every reader sees the same bytes.
        if path not in self._files or not self._equal(self._files[path], span):
            self._enter(path, Kind.FILE)
            self._files[path] = span

    def _enter(self, path: str, kind: Kind) -> None:
        folder, _, name = path.rpartition("/")
        self._add_folder(folder)
        if self.kind(path):
            raise Refused(f"the archive has two different entries named {quoted(path[1:])}")
        self._folders[folder][name] = kind
        if self.entry_count > limits.MAX_ENTRIES:
            raise Refused(limits.TOO_MANY_ENTRIES)

    def _equal(self, one: tuple[int, int], other: tuple[int, int]) -> bool:
        if one[1] != other[1]:
            return False
        with self._spool.open("rb", buffering=0) as spool:
            fd = spool.fileno()
            return all(a == b for a, b in zip(_read_span(fd, *one), _read_span(fd, *other), strict=True))


def _read_span(fd: int, offset: int, size: int) -> Chunks:
    for start in range(0, size, limits.CHUNK_BYTES):
        yield os.pread(fd, min(limits.CHUNK_BYTES, size - start), offset + start)
