"""One package on a volume: which files are its own, and where Node would find its dependencies."""

import hashlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from dshgate.gateway.errors import LaunchFailed, Refused
from dshgate.gateway.packages import limits
from dshgate.gateway.packages.manifest import Need, PackageJson
from dshgate.gateway.packages.names import MACOS_LITTER, contained, quoted
from dshgate.gateway.packages.volumes import Disk, Kind, Volume, beneath

MODULES = "node_modules"
# What differs between two checkouts of one package, or holds its developer's secrets.
_CLUTTER = re.compile(rf"\.(git|hg|svn|npmrc)|__pycache__|\..*\.swp|{MACOS_LITTER.pattern}")
_ROOT_CLUTTER = re.compile(
    rf"{MODULES}|\.(gitignore|npmignore|venv|yarn|pnpm-store)|npm-debug\.log|.*\.hmap"
    r"|\.(env(\.(?!example$|sample$|template$|defaults$).*)?|envrc|netrc|ssh|aws|gnupg)"
    r"|package-lock\.json|pnpm-lock\.yaml|yarn\.lock|bun\.lockb?|dshgate\.(yaml|lock)(\.sig)?|dshgate\.sig"
)
# An inner `node_modules` is code that a bundler emitted or an author published, unless it lies in a
# working folder and an installer made it.
_INSTALLER_MARKS = (".package-lock.json", ".modules.yaml", ".yarn-integrity", ".bin")
_SUFFIXES = ("", ".js", ".cjs", ".json", ".node", "/index.js")


def _ancestors(folder: str) -> Iterator[str]:
    """The folder and those above it, with "" for the volume's root."""
    folder = folder.rstrip("/")
    yield folder
    while folder:
        folder = folder.rpartition("/")[0]
        yield folder


@dataclass
class Family:
    """A package and its dependencies. Their listings are summed, so too much is refused uncopied."""

    members: dict[tuple[Volume, str], "Package"] = field(default_factory=dict)
    entries: int = 0
    size: int = 0
    manifest_bytes: int = 0

    def count(self, size: int) -> None:
        self.entries += 1
        self.size += size
        if self.entries > limits.MAX_ENTRIES:
            raise Refused(limits.TOO_MANY_ENTRIES)
        if self.size > limits.MAX_BYTES:
            raise Refused(limits.TOO_MANY_BYTES)

    def count_manifest(self, size: int) -> None:
        self.manifest_bytes += size
        if self.manifest_bytes > limits.MAX_MANIFESTS_BYTES:
            raise Refused(limits.TOO_MANY_MANIFEST_BYTES)


class Package:
    def __init__(self, volume: Volume, root: str, family: Family | None = None) -> None:
        self.volume = volume
        self.root = root.rstrip("/")
        self._family = family or Family()
        self._family.members[volume, self.root] = self

    def __str__(self) -> str:
        name, version = self.manifest.name or posixpath.basename(self.root), self.manifest.version
        return f"{name}@{version}" if version else name

    def has(self, path: str) -> bool:
        real = self.volume.real(f"{self.root}/{path}")
        return real is not None and self.volume.kind(real) is Kind.FILE

    def read(self, path: str) -> bytes:
        """One of its own small files."""
        real = self._follow(f"{self.root}/{path}")
        if self.volume.kind(real) is not Kind.FILE or self.volume.size(real) > limits.MAX_MANIFEST_BYTES:
            raise Refused(f"{quoted(real)} is not a file of at most {limits.MAX_MANIFEST_BYTES >> 20} MiB")
        return b"".join(chunk for chunks in self.volume.read([real]) for chunk in chunks)

    @cached_property
    def manifest(self) -> PackageJson:
        present = self.volume.kind(f"{self.root}/package.json")
        data = self.read("package.json") if present else b"{}"
        self._family.count_manifest(len(data))
        return PackageJson(data, f"{self.root}/package.json")

    @cached_property
    def files(self) -> dict[str, str]:
        """Each file's path in the package, and its real path on the volume. Links become copies."""
        files = {}
        pending = [("", self.root or "/")]
        while pending:
            prefix, folder = pending.pop()
            for name, kind in self.volume.entries(folder):
                real = f"{folder.rstrip('/')}/{name}"
                if self._is_clutter(real):
                    self._family.count(0)  # links could have one folder of it listed without end
                    continue
                if kind is Kind.LINK:
                    real = self._follow(real)
                    kind = self.volume.kind(real) or Kind.SPECIAL
                if kind is Kind.FOLDER:
                    pending.append((f"{contained(prefix + name)}/", real))
                elif kind is Kind.FILE:
                    files[prefix + name] = real
                else:
                    raise Refused(f"{quoted(real)} is a device, a socket or a pipe, not a file")
                self._family.count(self.volume.size(real) if kind is Kind.FILE else 0)
        return files

    @cached_property
    def digests(self) -> dict[str, str]:
        """The sha256 of each of its own files."""
        digests = {}
        for path, chunks in zip(self.files, self.volume.read(self.files.values()), strict=True):
            digest = hashlib.sha256()
            for chunk in chunks:
                digest.update(chunk)
            digests[path] = digest.hexdigest()
        return digests

    def check_built(self) -> None:
        """Nothing here runs a build script, so say so before Node fails to find the build's output."""
        entries = self.manifest.entry_points()
        if any(self.has(entry + suffix) for entry in entries for suffix in _SUFFIXES):
            return
        scripts = self.manifest.table("scripts").keys() & {"build", "prepare", "prepack", "prepublishOnly"}
        if entries and (scripts or self.has("tsconfig.json")):
            raise Refused(
                f"{self} was never built: its entry {quoted(entries[0])} is missing, and dshgate runs no "
                "build script. Add a published build, or build it where you trust it and add that folder"
            )

    def locate(self, need: Need) -> "Package | None":
        """An installed dependency, searched for as Node does."""
        for holder in _ancestors(self.root):
            place = f"{holder}/{MODULES}/{need.name}"
            real = None if holder.endswith(f"/{MODULES}") else self.volume.real(place)
            if real is None or self.volume.kind(real) is not Kind.FOLDER:
                continue
            if real == place or (self._may_link(holder, real) and self._is_installed(real)):
                known = self._family.members.get((self.volume, real))
                return known or Package(self.volume, real, self._family)
            if need.peer:
                return None
            raise Refused(
                f"{quoted(place)} is a link to {quoted(real)}, which is no package of the project; "
                "install a copy in its place, with `npm install --install-links`"
            )
        return None

    def missing(self, need: Need) -> LaunchFailed:
        return LaunchFailed(
            f"{self} depends on {need.name} ({need.spec}), which is not installed. Run `npm install "
            "--omit=dev --ignore-scripts` in the package's folder and use that folder; with "
            "`remote: {enabled: true}`, an archive's dependencies are fetched for it"
        )

    def _may_link(self, holder: str, real: str) -> bool:
        """Installers link within the project, into an outer `node_modules`, or across a pnpm workspace."""
        return beneath(real, holder) or any(
            beneath(real, f"{outer}/{MODULES}")
            or (beneath(real, outer) and self.volume.kind(f"{outer}/pnpm-workspace.yaml") is Kind.FILE)
            for outer in _ancestors(holder)
        )

    def _is_installed(self, real: str) -> bool:
        """A stranger's link could name the checkout's `.git`, or the deployer's workspace."""
        apart = (folder for folder in _ancestors(real) if not beneath(self.root, folder))
        return self.volume.private.isdisjoint(apart) and bool(self.volume.kind(f"{real}/package.json"))

    def _follow(self, path: str) -> str:
        real = self.volume.real(path)
        if real is None or not beneath(real, self.root):
            raise Refused(f"the link {quoted(path)} leads to nothing inside the package")
        if beneath(path, real) and path != real:
            raise Refused(f"the link {quoted(path)} leads to a folder that contains it")
        if any(self._is_clutter(part) for part in _ancestors(real) if len(part) > len(self.root)):
            raise Refused(
                f"the link {quoted(path)} leads to {quoted(real)}, which is left out of the package"
            )
        return real

    def _is_private_key(self, path: str) -> bool:
        """`dshgate keygen` and `ssh-keygen` both leave FILE beside FILE.pub."""
        return all(self.volume.kind(file) is Kind.FILE for file in (path, f"{path}.pub"))

    def _is_clutter(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if path in self.volume.private:
            return True
        if folder == self.root and (_ROOT_CLUTTER.fullmatch(name) or self._is_private_key(path)):
            return True
        if name == MODULES and isinstance(self.volume, Disk) and f"/{MODULES}/" not in self.root:
            return any(self.volume.kind(f"{path}/{mark}") for mark in _INSTALLER_MARKS)
        return _CLUTTER.fullmatch(name) is not None
