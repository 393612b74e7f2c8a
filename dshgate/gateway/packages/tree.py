"""The one writer of package files, and the hash of what it wrote.

A tree is regular files and nothing else: no link, owner, time or empty folder. Whether a file is
executable follows from its first bytes, so the hash depends on names and contents alone.
"""

import hashlib
import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from dshgate.gateway.errors import Refused
from dshgate.gateway.packages import limits
from dshgate.gateway.packages.names import Contained, quoted

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_PROGRAM_MAGIC = (b"#!", b"\x7fELF")


def tree_hash(digests: Mapping[str, str]) -> str:
    """The sha256 of what `sha256sum` prints for the files, sorted by name."""
    listing = "".join(f"{digests[path]}  {path}\n" for path in sorted(digests))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def walk(root: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Everything beneath `root`, by relative path. Links are not followed."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                yield prefix + entry.name, entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")


def file_digests(root: Path) -> dict[str, str]:
    """The sha256 of each file of a stored tree, read afresh."""
    digests = {}
    for path, entry in walk(root):
        if entry.is_file(follow_symlinks=False):
            with open(entry.path, "rb", buffering=0) as file:
                digest = hashlib.sha256()
                while chunk := file.read(limits.CHUNK_BYTES // 16):
                    digest.update(chunk)
            digests[path] = digest.hexdigest()
        elif not entry.is_dir(follow_symlinks=False):
            digests[path] = "not a file"
    return digests


def _folded(path: str) -> str:
    """The name as the least discerning file system would see it."""
    if path.isascii():
        return path.lower()
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", path).casefold())


class Tree:
    """Writes beneath the descriptor of a fresh, private folder, in which no link can ever exist."""

    def __init__(self, root: int) -> None:
        self.digests: dict[str, str] = {}
        self.folders: set[str] = set()
        self._root = root
        self._spellings: dict[str, str] = {}
        self._bytes = 0

    def write(self, path: Contained, chunks: Iterator[bytes]) -> None:
        self._make_folder(path.rpartition("/")[0])
        self._claim(path)
        chunk = next(chunks, b"")
        # World-readable, because a root gateway's sandboxes run under another uid.
        mode = 0o555 if chunk.startswith(_PROGRAM_MAGIC) else 0o444
        digest = hashlib.sha256()
        fd = os.open(path, _CREATE, mode, dir_fd=self._root)
        try:
            os.fchmod(fd, mode)
            while chunk:
                self._bytes += len(chunk)
                if self._bytes > limits.MAX_BYTES:
                    raise Refused(limits.TOO_MANY_BYTES)
                digest.update(chunk)
                while chunk:
                    chunk = chunk[os.write(fd, chunk) :]
                chunk = next(chunks, b"")
        finally:
            os.close(fd)
        self.digests[path] = digest.hexdigest()

    def finish(self) -> str:
        """Make the folders read-only, and give the tree's hash."""
        for folder in (*self.folders, "."):
            os.chmod(folder, 0o555, dir_fd=self._root)
        return tree_hash(self.digests)

    def _make_folder(self, folder: str) -> None:
        if folder and folder not in self.folders:
            self._make_folder(folder.rpartition("/")[0])
            self._claim(folder)
            os.mkdir(folder, 0o700, dir_fd=self._root)
            self.folders.add(folder)

    def _claim(self, path: str) -> None:
        key = _folded(path)
        if (other := self._spellings.get(key)) is not None:
            raise Refused(f"{quoted(other)} and {quoted(path)} would be one file on some file systems")
        self._spellings[key] = path
        if len(self._spellings) > limits.MAX_ENTRIES:
            raise Refused(limits.TOO_MANY_ENTRIES)
