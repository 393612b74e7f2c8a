"""From a policy's `source` to an entry in the store. Every kind of source ends in `_store`."""

import hashlib
import posixpath
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import BadUsage, LaunchFailed, Refused
from dshgate.gateway.packages import framework, layout
from dshgate.gateway.packages.archive import Archive
from dshgate.gateway.packages.package import Package
from dshgate.gateway.packages.specs import is_remote, local_path, normalise, parse_remote
from dshgate.gateway.packages.store import Store
from dshgate.gateway.packages.volumes import Disk
from dshgate.gateway.trust.lock import PinnedPackage
from dshgate.policy.models import EgressSettings, RemoteSettings

__all__ = ["HashNeeded", "acquire", "default_name", "is_remote", "normalise"]


class HashNeeded(Refused):
    """`source` is the exact version or commit, of the one `given`, that has this hash."""

    def __init__(self, given: str, source: str, sha256: str) -> None:
        super().__init__(f"a remote source needs its sha256, and nothing was run; {source} has {sha256}")
        self.given = given
        self.source = source
        self.sha256 = sha256


def acquire(
    source: str,
    store: Store,
    *,
    base: Path,
    remote: RemoteSettings,
    egress: EgressSettings | None = None,
    private: Iterable[Path] = (),
    sha256: str | None = None,
    pinned: PinnedPackage | None = None,
    progress: Callable[[str], None] | None = None,
) -> PinnedPackage:
    """Store the package with its dependencies; with `pinned`, only the very bytes that it records.

    `private` are the deployer's own files and folders, which are left out of a source that contains them.
    """
    if source.startswith("builtin:"):
        return _builtin(source, sha256)
    if pinned and store.adopt(pinned.sha256):
        return pinned
    if is_remote(source) and not remote.enabled:
        raise Refused(
            f"{source} is a remote source, and those are off. To allow them, add to the policy:\n"
            "remote:\n  enabled: true\n(A folder or an archive is named by its path, such as ./NAME.)"
        )
    with ExitStack() as stack:
        scratch = stack.enter_context(store.scratch())
        origin: dict[str, Any] = {}
        fetcher = None
        if remote.enabled and (is_remote(source) or local_path(source, base).is_file()):
            from dshgate.gateway.packages.remote import Fetcher

            fetcher = Fetcher(scratch, base, remote, egress, pinned.origin if pinned else None, progress)
            stack.callback(fetcher.close)
        if fetcher and is_remote(source):
            fetched = fetcher.source(parse_remote(source))
            package = fetched.package
            _check_source(package, source, sha256, fetched.exact.sha256)
            if not sha256:
                raise HashNeeded(source, fetched.exact.source, fetched.exact.sha256)
        else:
            package, origin = _open_local(source, base, Disk(str(store.state.root), private), scratch, sha256)
        stored = _store(source, package, fetcher.supply if fetcher else None, store, pinned)
        return pinned or PinnedPackage(
            source=source,
            name=package.manifest.name or _name_from_source(source, base),
            version=package.manifest.version,
            sha256=stored,
            origin=origin | (fetcher.origin if fetcher else {}),
        )


def default_name(package: PinnedPackage) -> str:
    """The package's name without its scope, made fit to be a plugin's."""
    name = re.sub(r"[^\w.-]+", "-", package.name.rpartition("/")[2])
    return name[:48].strip("-.") or "plugin"


def _builtin(source: str, sha256: str | None) -> PinnedPackage:
    if sha256:
        raise BadUsage(f"{source} is part of dshgate, so it takes no sha256")
    name, carried = source.removeprefix("builtin:").removeprefix(framework.SCOPE), framework.builtins()
    if name not in carried:
        raise BadUsage(f"there is no {source}; the built-in plugins are {', '.join(sorted(carried))}")
    return PinnedPackage(source=source, name=name, version=carried[name], sha256="")


def _open_local(
    source: str, base: Path, disk: Disk, scratch: Path, sha256: str | None
) -> tuple[Package, dict[str, Any]]:
    origin: dict[str, Any] = {}
    path = local_path(source, base)
    if source.startswith("profile:"):
        from dshgate.gateway.packages.profiles import open_installed

        package, origin = open_installed(source, disk)
    elif path.is_dir():
        package = Package(disk, str(path.resolve()))
    elif path.is_file():
        return _open_archive(source, path, scratch, sha256), origin
    else:
        raise BadUsage(f"the source {source} is not a folder or an archive: there is none at {path}")
    _check_source(package, source, sha256, layout.hash_as_found(package) if sha256 else "")
    return package, origin


def _open_archive(source: str, path: Path, scratch: Path, sha256: str | None) -> Package:
    if sha256:
        path = Path(shutil.copyfile(path, scratch / "archive"))  # so that what is hashed is what is read
        with path.open("rb") as file:
            _check_hash(source, sha256, hashlib.file_digest(file, "sha256").hexdigest())
    try:
        archive = Archive(path, scratch / "spool")
    except Refused as error:
        raise Refused(f"{source} is refused: {error}") from None
    package = Package(archive, archive.top)
    _check_source(package, source, None, "")
    return package


def _check_hash(source: str, expected: str | None, found: str) -> None:
    if expected and expected.lower() != found:
        raise Refused(
            f"{source} has sha256 {found}, but {expected} was given. Its contents differ, or an archive "
            "was compressed again; review it before you take the new hash"
        )


def _check_source(package: Package, source: str, expected: str | None, found: str) -> None:
    _check_hash(source, expected, found)
    if not any(map(package.has, ("package.json", "SKILL.md"))):
        package.files  # noqa: B018 - a refused link or name is the more telling cause
        raise LaunchFailed(f"{source} is not a package: it has no package.json and no SKILL.md at its root")
    package.check_built()


def _store(
    source: str, package: Package, supply: layout.Supplier | None, store: Store, pinned: PinnedPackage | None
) -> str:
    try:
        packages = layout.lay_out(package, supply)
        stored = store.add(lambda tree: layout.write(packages, tree), pinned.sha256 if pinned else None)
    except (Refused, OSError) as error:
        raise Refused(f"{source} cannot be stored: {error}") from None
    if pinned and stored != pinned.sha256:
        raise Refused(
            f"{source} now has sha256 {stored}, but the lock has {pinned.sha256}; restore the source, "
            "or review the change with `dshgate update`"
        )
    return stored


def _name_from_source(source: str, base: Path) -> str:
    place = source.partition("#")[0] if is_remote(source) else str(local_path(source, base))
    return re.sub(r"\.(tgz|tar\.gz|zip)$", "", posixpath.basename(place))
