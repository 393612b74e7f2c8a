"""An npm registry: which release a range means, and that release's tarball."""

import asyncio
import base64
import hashlib
from pathlib import Path
from typing import Any

import nodesemver
from pydantic import BaseModel, Field, ValidationError

from dshgate.gateway.errors import Refused
from dshgate.gateway.packages import limits
from dshgate.gateway.packages.download import Downloader, NotFound
from dshgate.gateway.packages.names import quoted
from dshgate.gateway.packages.specs import Npm

_ABBREVIATED = "application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8"
# Native packages are taken for every machine that dshgate runs on, so that one lock serves them all.
_PLATFORMS = {"os": {"linux"}, "cpu": {"x64", "arm64"}}
_ALGORITHMS = ("sha512", "sha384", "sha256", "sha1")  # strongest first
_MAX_RANGE_LENGTH = 256  # as in npm's semver


class _Dist(BaseModel):
    tarball: str = ""
    integrity: str | None = None
    shasum: str | None = None


class Release(BaseModel):
    version: str = Field(pattern=r"^[0-9][0-9A-Za-z.+-]*$")
    dist: _Dist = _Dist()
    os: list[str] | str | None = None
    cpu: list[str] | str | None = None

    @property
    def runs_here(self) -> bool:
        for key, supported in _PLATFORMS.items():
            stated = getattr(self, key) or []
            listed = {stated} if isinstance(stated, str) else set(stated)
            wanted = {name for name in listed if not name.startswith("!")} - {"any"} or supported
            if not any(f"!{name}" not in listed for name in wanted & supported):
                return False
        return True


class _Record(BaseModel):
    versions: dict[str, dict[str, Any]] = {}
    tags: dict[str, Any] = Field({}, alias="dist-tags")

    def pick(self, wanted: str) -> str | None:
        """As npm does: a tag; else `latest` if it fits; else the highest, avoiding deprecated ones."""
        tagged, latest = self.tags.get(wanted or "latest"), self.tags.get("latest")
        for version in (wanted, tagged, latest if wanted == "*" else None):
            if isinstance(version, str) and version in self.versions:
                return version
        if len(wanted) > _MAX_RANGE_LENGTH or nodesemver.valid_range(wanted, True) is None:
            return None
        fits = nodesemver.make_range(wanted, True).test
        fitting = [version for version in self.versions if nodesemver.valid(version, False) and fits(version)]
        fitting = [version for version in fitting if not self.versions[version].get("deprecated")] or fitting
        best: str | None = latest if latest in fitting else nodesemver.max_satisfying(fitting, wanted, True)
        return best


def _check_integrity(release: Release, file: Path, label: str) -> None:
    stated = [item.partition("?")[0] for item in (release.dist.integrity or "").split()]
    algorithm = next((name for name in _ALGORITHMS if any(s.startswith(f"{name}-") for s in stated)), None)
    if not algorithm and not release.dist.shasum:
        raise Refused(f"the registry gives no checksum for {label}")
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, algorithm or "sha1").digest()
    found = f"{algorithm}-{base64.b64encode(digest).decode()}" if algorithm else digest.hex()
    if found not in (expected := stated if algorithm else [str(release.dist.shasum).lower()]):
        raise Refused(f"the download of {label} has {found}, but the registry says {' '.join(expected)}")


class Registry:
    """`url` is the policy's choice; without one, npm's settings say which registry has which scope."""

    def __init__(self, downloader: Downloader, url: str | None, npm: dict[str, Any]) -> None:
        self._downloader = downloader
        self._url = url
        self._npm = npm
        self._records: dict[str, asyncio.Task[_Record]] = {}

    async def release(self, wanted: Npm) -> Release:
        if wanted.name not in self._records:
            self._records[wanted.name] = asyncio.create_task(self._record(wanted.name))
        record = await self._records[wanted.name]
        if (version := record.pick(wanted.range)) is None:
            some = ", ".join(list(record.versions)[-5:]) or "none"
            raise NotFound(
                f"no version of {wanted.name} matches {quoted(wanted.range)}; its last are: {some}"
            )
        try:
            return Release.model_validate(record.versions[version] | {"version": version})
        except ValidationError:
            raise Refused(f"the registry's record of {wanted.name}@{version} is malformed") from None

    async def download(self, name: str, release: Release, file: Path) -> None:
        """A mirror's records often still name the upstream's tarballs, so the mirror is asked first."""
        home, stated = self._home(name), release.dist.tarball
        usual = f"{home}/{name}/-/{name.rpartition('/')[2]}-{release.version}.tgz"
        with file.open("xb") as target:
            url = stated if stated.startswith(f"{home}/") else usual
            try:
                await self._downloader.get(url, target.write, limits.MAX_DOWNLOAD_BYTES)
            except NotFound:
                if url == stated or not stated.startswith("https://"):
                    raise
                await self._downloader.get(stated, target.write, limits.MAX_DOWNLOAD_BYTES)
        _check_integrity(release, file, f"{name}@{release.version}")

    def _home(self, name: str) -> str:
        scoped = self._npm.get(f"{name.partition('/')[0]}:registry")
        return str(self._url or scoped or self._npm["registry"]).rstrip("/")

    async def _record(self, name: str) -> _Record:
        body = bytearray()
        url = f"{self._home(name)}/{name.replace('/', '%2f')}"
        try:
            await self._downloader.get(url, body.extend, limits.MAX_METADATA_BYTES, _ABBREVIATED)
            return _Record.model_validate_json(body)
        except NotFound as error:
            raise NotFound(f"the registry has no package {name}: {error}") from None
        except ValidationError:
            raise Refused(f"the registry's answer about {name} is not a package's record") from None
