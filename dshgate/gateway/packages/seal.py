"""Shows that a stored tree is untouched without reading it.

A seal is a digest of the inode, size and change time of every file and folder. Only the kernel sets a
change time, and it moves with every write, chmod, link and rename, and with a folder's contents. A seal
that no longer fits proves nothing: the store then hashes the tree again.
"""

import hashlib
import marshal
import os
import time
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

_STAMP = attrgetter("st_ino", "st_size", "st_ctime_ns")
_DIGEST_BYTES = 32
_GROUP_END = b"\0\0"  # a group is a folder and the names in it, with a NUL between each two
_COARSEST_CLOCK_SECONDS = 3


def _digest(root: Path, sha256: str, listing: bytes) -> bytes:
    """Names are looked up from their own folder's descriptor, which saves a third of the time."""
    digest, prefix = hashlib.sha256(sha256.encode()), bytes(root)
    for group in listing.split(_GROUP_END):
        folder, *names = group.split(b"\0")
        fd = os.open(b"%s/%s" % (prefix, folder), os.O_PATH | os.O_DIRECTORY)
        try:
            # Version 2 has no back-references, so equal values give equal bytes.
            digest.update(marshal.dumps([_STAMP(os.lstat(name, dir_fd=fd)) for name in names], 2))
        finally:
            os.close(fd)
    return digest.digest()


def _await_tick(folder: Path) -> None:
    """Change times are coarse: a write in the same tick as the last one would leave no trace."""

    def now() -> int:
        os.utime(folder)
        return folder.stat().st_ctime_ns

    start, deadline = now(), time.monotonic() + _COARSEST_CLOCK_SECONDS
    while now() == start and time.monotonic() < deadline:
        time.sleep(0.001)


def make(root: Path, sha256: str, paths: Iterable[str]) -> bytes:
    """Any change to the tree after this returns breaks the seal."""
    groups = {"..": [root.name]}
    for path in paths:
        folder, _, name = path.rpartition("/")
        groups.setdefault(folder, []).append(name)
    listing = _GROUP_END.join(os.fsencode("\0".join((folder, *names))) for folder, names in groups.items())
    digest = _digest(root, sha256, listing)
    _await_tick(root.parent)
    return digest + listing


def fits(seal: Path, root: Path, sha256: str) -> bool:
    try:
        data = seal.read_bytes()
        return _digest(root, sha256, data[_DIGEST_BYTES:]) == data[:_DIGEST_BYTES]
    except OSError:
        return False
