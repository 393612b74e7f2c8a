"""Shows that a stored tree is untouched without reading it.

A seal is a digest of the inode, size and change time of every file and folder. Only the kernel sets a
change time, and it moves with every write, chmod, link and rename, and with a folder's contents. A seal
that no longer fits proves nothing: the store then hashes the tree again.
"""

import errno
import hashlib
import os
import time
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

_DIGEST_BYTES = 32
_COARSEST_CLOCK_SECONDS = 3
_BATCH = 256  # names looked up between two turns of the other threads
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_CTIME_INO_SIZE = 0x380
_STATX_WORDS = 32  # `struct statx` in 64-bit words, alike on every architecture
_STAMP_WORDS = (4, 5, 12, 13)  # stx_ino, stx_size, and the seconds and nanoseconds of stx_ctime


def _digest(root: Path, sha256: str, listing: bytes) -> bytes:
    """Calls statx(2) into one buffer: os.lstat would spend a quarter more, on objects that nobody reads."""
    import ctypes  # here, since the check runs while Node boots

    statx, number = ctypes.PyDLL(None).statx, ctypes.c_int.from_param
    digest, names = hashlib.sha256(sha256.encode()), listing.split(b"\0")
    buffer = (ctypes.c_uint64 * (_STATX_WORDS * _BATCH))()
    places = [ctypes.byref(buffer, 8 * _STATX_WORDS * index) for index in range(_BATCH)]
    flags, mask = repeat(number(_AT_SYMLINK_NOFOLLOW)), repeat(number(_STATX_CTIME_INO_SIZE))
    fd = os.open(root, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        for start in range(0, len(names), _BATCH):
            if any(map(statx, repeat(number(fd)), names[start : start + _BATCH], flags, mask, places)):
                raise OSError(errno.ENOENT, "a stored file cannot be looked up", str(root))
            for word in _STAMP_WORDS:
                digest.update(memoryview(buffer)[word::_STATX_WORDS].tobytes())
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
    listing = os.fsencode("\0".join((".", *paths)))
    digest = _digest(root, sha256, listing)
    _await_tick(root.parent)
    return digest + listing


def fits(seal: Path, root: Path, sha256: str) -> bool:
    try:
        data = seal.read_bytes()
        return _digest(root, sha256, data[_DIGEST_BYTES:]) == data[:_DIGEST_BYTES]
    except OSError:
        return False
