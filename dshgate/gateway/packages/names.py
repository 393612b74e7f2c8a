"""Names from archives, manifests and registries. None becomes a path except through `contained`."""

import re
from typing import NewType

from dshgate.gateway.errors import Refused
from dshgate.gateway.packages.limits import MAX_DEPTH, MAX_NAME_BYTES, MAX_PATH_BYTES
from dshgate.gateway.text import clipped

# A relative path that stays under whatever root it is joined to. "" is the root itself.
Contained = NewType("Contained", str)

# Surrogates stand for bytes that are not UTF-8, which machines would name differently.
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff]")
MACOS_LITTER = re.compile(r"\.DS_Store|__MACOSX|Icon\r|\._.*")
_DRIVE = re.compile(r"[A-Za-z]:/")
_PACKAGE_NAME = re.compile(r"(@[^/@]+/)?[^/@.][^/@]*")


def quoted(name: str) -> str:
    return repr(clipped(name, 200))


def contained(name: str) -> Contained:
    """The name without its empty and `.` components. Refused if it could leave its root."""
    parts = name.split("/")
    if name.startswith("/") or _DRIVE.match(name):
        raise Refused(f"the name {quoted(name)} is an absolute path")
    if ".." in parts:
        raise Refused(f"the name {quoted(name)} leads out of its folder with '..'")
    if _FORBIDDEN.search(name):
        raise Refused(
            f"the name {quoted(name)} has a backslash, a control character or a byte that is not UTF-8"
        )
    if "" in parts or "." in parts:
        parts = [part for part in parts if part not in ("", ".")]
        name = "/".join(parts)
    if len(parts) > MAX_DEPTH:
        raise Refused(f"the name {quoted(name)} is more than {MAX_DEPTH} folders deep")
    size = len(name.encode())
    if size > MAX_NAME_BYTES and (
        size > MAX_PATH_BYTES or any(len(part.encode()) > MAX_NAME_BYTES for part in parts)
    ):
        raise Refused(f"the name {quoted(name)} is too long for a file")
    return Contained(name)


def package_name(name: str) -> Contained:
    """An npm package's name, `name` or `@scope/name`, which is also its folder in `node_modules`."""
    if contained(name) != name or not _PACKAGE_NAME.fullmatch(name) or name == "node_modules":
        raise Refused(f"{quoted(name)} is not a package name")
    return Contained(name)
