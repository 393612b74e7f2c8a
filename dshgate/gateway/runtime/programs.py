"""What a program needs in order to run: its interpreter, its libraries and its helpers, wherever they are."""

import os
import re
import struct
import subprocess
from collections.abc import Container
from dataclasses import dataclass, field
from functools import lru_cache

from dshgate.gateway.errors import LaunchFailed
from dshgate.gateway.runtime.paths import enclosing, lineage, resolve, within
from dshgate.sandbox_node.sidecar import NODE as NODE

SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_LIBRARY_FOLDER = re.compile(r"lib(32|64)?|.+-linux-(gnu|musl)")
_HELPER_FOLDERS = {"lib": "program", "lib64": "program", "libexec": "program", "share": "library"}
_PT_INTERP = 3
_MOST_INTERPRETERS = 4  # as in the kernel
_LOADER_SECONDS = 10


@dataclass
class Needs:
    """Paths as the program will ask for them, links and all."""

    tainted: Container[str]  # folders that a plugin can write, or once could
    paths: dict[str, str] = field(default_factory=dict)  # to "program" or "library"
    search_path: list[str] = field(default_factory=list)

    def add(self, kind: str, path: str) -> None:
        """Comes before the path is opened: the loader runs outside the sandbox, on what these files say."""
        if folder := _taint(path, self.tainted):
            raise LaunchFailed(
                f"{path} cannot serve `exec`: a plugin can write, or once could write, {folder}."
                " Install the program somewhere else."
            )
        if self.paths.get(path) != "program":
            self.paths[path] = kind


def _taint(path: str, tainted: Container[str]) -> str | None:
    resolved = resolve(path)
    return next(filter(None, (enclosing(place, tainted) for place in (resolved.real, *resolved.links))), None)


def find(name: str, tainted: Container[str] = ()) -> str | None:
    """Like `which`. A version manager's shims are passed over: they are scripts that need all of it."""
    if "/" in name:
        return name if _is_executable(name) else None
    folders = [folder for folder in os.get_exec_path() if folder.startswith("/")]
    candidates = (f"{folder}/{name}" for folder in (*folders, *SYSTEM_PATH) if not folder.endswith("/shims"))
    return next(
        (c for c in candidates if _is_executable(c) and not _taint(os.path.dirname(c), tainted)), None
    )


def is_known(name: str) -> bool:
    return name == "node" or find(name) is not None


def _is_executable(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _loader_of(program: str) -> str | None:
    """A 64-bit ELF file's PT_INTERP; a static one has none."""
    with open(program, "rb") as file:
        header = file.read(64)
        if not header.startswith(b"\x7fELF\x02") or len(header) < 64:
            return None
        table, size, count = struct.unpack_from("<Q14xHH", header, 32)
        for index in range(count):
            kind, offset, length = struct.unpack(
                "<I4xQ16xQ", os.pread(file.fileno(), 40, table + index * size)
            )
            if kind == _PT_INTERP:
                return os.fsdecode(os.pread(file.fileno(), length, offset).rstrip(b"\0"))
    return None


@lru_cache(maxsize=256)
def _libraries_of(program: str, loader: str, _version: int) -> list[str]:
    """The loader lists them without running the program. Whole library folders also cover `dlopen`."""
    listing = subprocess.run(
        [loader, "--list", program], env={}, input=b"", capture_output=True, timeout=_LOADER_SECONDS
    )
    if listing.returncode:
        raise LaunchFailed(f"{program} cannot run: {os.fsdecode(listing.stderr).strip()}")
    libraries = re.findall(r"=> (/.*) \(0x", os.fsdecode(listing.stdout))
    folders = {library: os.path.dirname(library) for library in libraries}
    return sorted(
        {
            folder if _LIBRARY_FOLDER.fullmatch(os.path.basename(folder)) else lib
            for lib, folder in folders.items()
        }
    )


def add_libraries(needs: Needs, program: str) -> None:
    try:
        if loader := _loader_of(program):
            needs.add("program", loader)
            for path in _libraries_of(program, loader, os.stat(program).st_ctime_ns):
                needs.add("library", path)
    except (struct.error, ValueError, OverflowError, subprocess.TimeoutExpired):
        raise LaunchFailed(f"{program} cannot run: it is a damaged executable") from None


def _interpreters_of(program: str) -> list[str]:
    with open(program, "rb") as file:
        line = file.readline(256)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and words[0].endswith("/env"):
        return words[:1] + [word for word in words[1:] if word[0] != "-" and "=" not in word][:1]
    return words[:1]


def _add_helpers(needs: Needs, found: str, real: str) -> None:
    """By the layout that packages share: lib/git-core, lib/python3.11, share/python-wheels and so on."""
    prefix = os.path.dirname(os.path.dirname(real))
    own = re.compile(re.escape(os.path.basename(real).rstrip("0123456789.")) + r"(-core|-wheels|[0-9.]*)")
    personal = prefix.endswith("/.local") or prefix == os.path.realpath(os.path.expanduser("~"))
    for name, kind in _HELPER_FOLDERS.items():
        # In a home, share/ holds the user's own data for the program, its tokens included.
        if os.path.isdir(folder := f"{prefix}/{name}") and not (personal and name == "share"):
            for entry in filter(own.fullmatch, os.listdir(folder)):
                needs.add(kind, f"{folder}/{entry}")
    if os.path.isdir(f"{prefix}/conda-meta"):  # what its modules load is not in the system's folders
        needs.add("library", f"{prefix}/lib")
    environment = os.path.dirname(os.path.dirname(found))
    if os.path.exists(f"{environment}/pyvenv.cfg"):
        needs.add("library", f"{environment}/pyvenv.cfg")
        needs.add("library", f"{environment}/lib")
    if packages := [folder for folder in lineage(real) if os.path.dirname(folder).endswith("/node_modules")]:
        needs.add("library", packages[-1])
    if within(real, "/nix/store"):
        needs.add("library", "/nix/store")


def add_program(needs: Needs, name: str, depth: int = 0) -> None:
    """One that is not installed is left out, so that starting it is an ordinary ENOENT."""
    if name == "node":
        needs.search_path.append("node")
    elif found := find(name, needs.tainted):
        real = os.path.realpath(found)
        needs.add("program", found)
        needs.search_path.append(os.path.dirname(found))
        for folder in SYSTEM_PATH:  # /bin/sh is /usr/bin/sh
            if os.path.realpath(twin := f"{folder}/{os.path.basename(found)}") == real:
                needs.add("program", twin)
        add_libraries(needs, real)
        _add_helpers(needs, found, real)
        for interpreter in _interpreters_of(real) if depth < _MOST_INTERPRETERS else ():
            if not is_known(interpreter):
                raise LaunchFailed(f"{found} cannot run: its interpreter {interpreter} is not installed")
            add_program(needs, interpreter, depth + 1)


@lru_cache(maxsize=256)
def carried_by(tree: str, names: frozenset[str]) -> list[str]:
    """The programs of these names in a pinned tree, which never changes. Relative to it."""
    return [
        os.path.relpath(f"{folder}/{name}", tree)
        for folder, _, files in os.walk(tree)
        for name in names.intersection(files)
        if _is_executable(f"{folder}/{name}")
    ]
