"""Fetches npm:, github: and https: sources and their dependencies. No script of theirs is ever run.

The lock's record, `origin`, names versions, commits and hashes and never a registry:

    {"resolved": {"source": "npm:a@1.2.3", "sha256": ...},
     "dependencies": {"b@^2": {"source": "npm:b@2.4.0", "sha256": ...}}}

Given a record, the fetcher resolves nothing and takes exactly what is recorded.
"""

import asyncio
import hashlib
import itertools
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from dshgate.gateway.errors import BadUsage, GatewayError, Refused
from dshgate.gateway.packages import layout, limits
from dshgate.gateway.packages.archive import Archive
from dshgate.gateway.packages.download import Downloader, NotFound
from dshgate.gateway.packages.manifest import Need
from dshgate.gateway.packages.names import quoted
from dshgate.gateway.packages.npm_settings import npm_settings
from dshgate.gateway.packages.package import Family, Package
from dshgate.gateway.packages.registry import Registry, Release
from dshgate.gateway.packages.specs import GitHub, Npm, Remote, is_remote, parse_remote
from dshgate.gateway.packages.volumes import Kind
from dshgate.policy.models import EgressSettings, RemoteSettings

T = TypeVar("T")
_COMMIT = re.compile(r"[0-9a-f]{40}")


class _Exact(BaseModel):
    source: str
    sha256: str


class _Origin(BaseModel):
    resolved: _Exact | None = None
    dependencies: dict[str, _Exact] = {}


@dataclass(frozen=True)
class Fetched:
    package: Package
    exact: _Exact


def _dependency(need: Need) -> Remote:
    if need.spec.startswith(("file:", "link:", "workspace:", "catalog:", ".", "/", "~/")):
        raise NotFound("it is a folder of its author's project; add a published build, or a built folder")
    if is_remote(need.spec) or "/" in need.spec:
        return parse_remote(need.spec)
    return parse_remote(f"npm:{need.name}@{need.spec or '*'}")


class Fetcher:
    def __init__(
        self,
        scratch: Path,
        base: Path,
        remote: RemoteSettings,
        egress: EgressSettings | None,
        recorded: dict[str, Any] | None,
        progress: Callable[[str], None] | None,
    ) -> None:
        try:
            self._recorded = None if recorded is None else _Origin.model_validate(recorded)
        except ValidationError:
            raise Refused("the lock's record of where the package came from is damaged") from None
        npm = npm_settings(base)
        self._downloader = Downloader(egress or EgressSettings(), npm)
        self._registry = Registry(self._downloader, remote.registry, npm)
        self._files = (scratch / str(number) for number in itertools.count())
        self._progress = progress or (lambda _: None)
        self._origin = _Origin()
        self._fetches: dict[Remote, asyncio.Task[Fetched]] = {}
        self._asked: set[tuple[str, str]] = set()
        self._family = Family()
        self._unpacked_bytes = self._entries = self._name_bytes = 0
        self._slots = asyncio.Semaphore(limits.DOWNLOADS_AT_ONCE)
        self._runner = asyncio.Runner()

    @property
    def origin(self) -> dict[str, Any]:
        return self._origin.model_dump(exclude_defaults=True)

    def close(self) -> None:
        with self._runner:
            self._runner.run(self._finish())

    def source(self, wanted: Remote) -> Fetched:
        if self._recorded and self._recorded.resolved:
            wanted = parse_remote(self._recorded.resolved.source)
        fetched = self._runner.run(self._resolve(wanted))
        self._origin.resolved = fetched.exact
        return fetched

    def supply(self, wanted: list[tuple[Package, Need]]) -> list[Package | None]:
        self._asked |= {(need.name, need.spec) for _, need in wanted}
        if len(self._asked) > limits.MAX_PACKAGES:
            raise Refused(limits.TOO_MANY_PACKAGES)
        return self._runner.run(_together([self._supply(dependant, need) for dependant, need in wanted]))

    async def _finish(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._downloader.close()

    async def _supply(self, dependant: Package, need: Need) -> Package | None:
        key = f"{need.name}@{need.spec}"
        try:
            if self._recorded is None:
                fetched = await self._resolve(_dependency(need), need.optional)
            elif key in self._recorded.dependencies:
                fetched = await self._refetch(self._recorded.dependencies[key])
            else:
                return None
        except GatewayError as error:
            # Only a certain absence is passed over: a passing fault must not change what is pinned.
            if need.optional and self._recorded is None and isinstance(error, NotFound | BadUsage):
                return None
            raise Refused(f"{dependant} depends on {quoted(key)}: {error}") from None
        self._origin.dependencies[key] = fetched.exact
        return fetched.package

    async def _refetch(self, exact: _Exact) -> Fetched:
        fetched = await self._resolve(parse_remote(exact.source))
        if fetched.exact.sha256 != exact.sha256:
            raise Refused(
                f"{exact.source} has sha256 {fetched.exact.sha256}, but the lock has {exact.sha256}; "
                "its contents differ, or it was compressed again"
            )
        return fetched

    async def _resolve(self, wanted: Remote, optional: bool = False) -> Fetched:
        release = None
        if isinstance(wanted, Npm):
            release = await self._registry.release(wanted)
            if optional and not release.runs_here:
                raise NotFound(f"{wanted} is for another platform")
            wanted = replace(wanted, range=release.version)
        if wanted not in self._fetches:
            self._fetches[wanted] = asyncio.create_task(self._fetch(wanted, release))
        return await self._fetches[wanted]

    async def _fetch(self, wanted: Remote, release: Release | None) -> Fetched:
        file, spool = next(self._files), next(self._files)
        async with self._slots:
            self._progress(f"downloading {wanted}")
            if isinstance(wanted, Npm):
                assert release
                await self._registry.download(wanted.name, release, file)
            else:
                with file.open("xb") as target:
                    await self._downloader.get(wanted.url, target.write, limits.MAX_DOWNLOAD_BYTES)
            try:
                archive = await asyncio.to_thread(Archive, file, spool)
                self._count(archive, spool)
                fetched = await asyncio.to_thread(_open, wanted, file, archive, self._family)
            except Refused as error:
                raise Refused(f"{wanted} is refused: {error}") from None
            file.unlink()
        return fetched

    def _count(self, archive: Archive, spool: Path) -> None:
        """Every archive's contents stay on disk, and its index in memory, until all are stored."""
        self._unpacked_bytes += spool.stat().st_size
        self._entries += archive.entry_count
        self._name_bytes += archive.name_bytes
        for total, limit, cause in (
            (self._unpacked_bytes, limits.MAX_BYTES, limits.TOO_MANY_BYTES),
            (self._entries, limits.MAX_ENTRIES, limits.TOO_MANY_ENTRIES),
            (self._name_bytes, limits.MAX_INDEX_BYTES, limits.TOO_MANY_INDEX_BYTES),
        ):
            if total > limit:
                raise Refused(f"with the other downloads, {cause}")


async def _together(jobs: list[Coroutine[Any, Any, T]]) -> list[T]:
    return await asyncio.gather(*jobs)


def _open(wanted: Remote, file: Path, archive: Archive, family: Family) -> Fetched:
    if isinstance(wanted, GitHub):
        return _open_repository(wanted, archive, family)
    with file.open("rb") as stream:
        sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    return Fetched(Package(archive, archive.top, family), _Exact(source=str(wanted), sha256=sha256))


def _open_repository(wanted: GitHub, archive: Archive, family: Family) -> Fetched:
    """GitHub makes its archives on request and their bytes change, so the hash is of the tree."""
    commit = archive.comment
    if not _COMMIT.fullmatch(commit) or (_COMMIT.fullmatch(wanted.ref) and commit != wanted.ref):
        raise Refused("the archive does not name the commit that was asked for")
    root = archive.real(f"{archive.top}/{wanted.folder}")
    if root is None or archive.kind(root) is not Kind.FOLDER:
        raise Refused(f"the repository has no folder {quoted(wanted.folder)}")
    package = Package(archive, root, family)
    exact = _Exact(source=str(replace(wanted, ref=commit)), sha256=layout.hash_as_found(package))
    return Fetched(package, exact)
