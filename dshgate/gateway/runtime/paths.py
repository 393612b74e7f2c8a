"""Host paths, as text: these run for every grant of every launch."""

import errno
import os
from collections.abc import Container, Iterator
from dataclasses import dataclass

_MOST_LINKS = 40  # as in the kernel


def within(path: str, folder: str) -> bool:
    """Whether the path is the folder or lies beneath it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def lineage(path: str) -> Iterator[str]:
    """The path and its parents, nearest first, without the root."""
    while path not in ("", "/"):
        yield path
        path = path.rpartition("/")[0]


def enclosing(path: str, folders: Container[str]) -> str | None:
    """The nearest of the folders that the path is within."""
    return next((parent for parent in lineage(path) if parent in folders), None)


@dataclass(frozen=True, slots=True)
class Resolved:
    real: str
    links: dict[str, str]  # each link followed on the way: where it really is, and its target


def resolve(path: str) -> Resolved:
    """Like realpath, and says which links it took. The path need not exist."""
    real, links, hops = "", {}, 0
    pending = path.split("/")[::-1]
    while pending:
        if (name := pending.pop()) == "..":
            real = real.rpartition("/")[0]
        elif name not in ("", "."):
            try:
                target = os.readlink(f"{real}/{name}")
            except OSError:
                real += f"/{name}"
                continue
            if (hops := hops + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            links[f"{real}/{name}"] = target
            pending += target.split("/")[::-1]
            real = "" if target.startswith("/") else real
    return Resolved(real or "/", links)
