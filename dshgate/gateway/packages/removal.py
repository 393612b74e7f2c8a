"""Deletes a folder that a plugin may have filled: of any depth, with any modes, following no link."""

import os
from pathlib import Path

_MOST_OPEN = 32  # folders open at once; what lies deeper is moved to the top and waits its turn


def _open_folder(name: str, parent: int | None) -> int:
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        os.chmod(f"/proc/self/fd/{handle}", 0o700)
        return os.open(".", os.O_RDONLY, dir_fd=handle)
    finally:
        os.close(handle)


def _empty(folder: int, top: int, depth: int) -> int:
    size = 0
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if not entry.is_dir(follow_symlinks=False):
            size += entry.stat(follow_symlinks=False).st_size
            os.unlink(entry.name, dir_fd=folder)
            continue
        child = _open_folder(entry.name, folder)
        try:
            if depth < _MOST_OPEN:
                size += _empty(child, top, depth + 1)
                os.rmdir(entry.name, dir_fd=folder)
            else:
                os.rename(entry.name, os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=top)
        finally:
            os.close(child)
    return size


def delete_folder(folder: Path) -> int:
    """Gives the bytes that its files held."""
    size, top = 0, _open_folder(str(folder), None)
    try:
        while os.listdir(top):
            size += _empty(top, top, 0)
    finally:
        os.close(top)
    folder.rmdir()
    return size
