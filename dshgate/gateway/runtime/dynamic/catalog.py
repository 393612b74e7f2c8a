"""The dynamic plugins of one policy, on disk, shared by all of its gateways and by `approve`.

Nothing here is trusted to say what may run: `consent.py` decides that, from a package's content.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from dshgate.gateway.errors import CallFailed, Refused
from dshgate.gateway.files import locked, write_atomically
from dshgate.gateway.state import State
from dshgate.gateway.text import clipped, visible
from dshgate.gateway.trust.answers import ID_DIGITS, subject_of
from dshgate.gateway.trust.lock import Manifest

MAX_PLUGINS = 32
MAX_PACKAGES = 64  # of one plugin

_PREFIX = "[a-z]{3,6}"
# Both become file names.
PluginId = Annotated[str, Field(pattern=f"^{_PREFIX}-[0-9]{{1,12}}$")]
PackageId = Annotated[str, Field(pattern=r"^pkg-[0-9a-f]{1,64}$")]
Mode = Literal["run", "update"]


class Package(BaseModel, frozen=True):
    """One version of a plugin. Its id is its hash, so it cannot change."""

    plugin: PluginId
    birth: str
    name: str
    purpose: str
    code: str

    @property
    def subject(self) -> str:
        return subject_of(dict(self))

    @property
    def id(self) -> str:
        return f"pkg-{self.subject[:ID_DIGITS]}"


class Attempt(BaseModel):
    """One `cordis_run`. While it is `starting`, the gateway that claimed it has until `deadline`."""

    id: str
    package: PackageId
    mode: Mode
    status: Literal["awaiting-approval", "starting", "running", "failed", "rejected", "stopped"]
    deadline: float = 0
    error: str = ""


class Active(BaseModel):
    """The run that every gateway offers, with what it registered when it started."""

    id: str
    package: PackageId
    manifest: Manifest
    provides: list[str] = []


class Definition(BaseModel):
    id: PluginId
    birth: str  # random, so that no answer about an earlier plugin with this id fits it
    packages: list[PackageId] = Field(min_length=1)
    current: PackageId | None = None
    next: PackageId | None = None
    latest: Attempt | None = None
    active: Active | None = None

    @property
    def target(self) -> str:
        """The package that the plugin is known by."""
        return self.next or self.current or self.packages[-1]

    def attempt_in(self, *statuses: str) -> Attempt | None:
        return self.latest if self.latest and self.latest.status in statuses else None


class Contents(BaseModel):
    version: Literal[1] = 1
    plugins_made: int = 0
    runs_made: int = 0
    needs_key: bool = False  # for `approve`, which does not know of a key in a gateway's bundle
    plugins: list[Definition] = []

    def get(self, plugin_id: str) -> Definition | None:
        return next((each for each in self.plugins if each.id == plugin_id), None)

    def need(self, plugin_id: str) -> Definition:
        if found := self.get(plugin_id):
            return found
        known = ", ".join(each.id for each in self.plugins) or "none"
        raise CallFailed(f"there is no dynamic plugin {visible(clipped(plugin_id, 80))}; defined: {known}")


class Catalog:
    def __init__(self, state: State, policy: Path) -> None:
        self._folder = state.of_policy(policy, "dynamic")
        self._path = self._folder / "catalog.json"

    def revision(self) -> tuple[int, int] | None:
        """Changes with every edit."""
        try:
            now = self._path.stat()
        except FileNotFoundError:
            return None
        return now.st_ino, now.st_ctime_ns

    def read(self) -> Contents:
        try:
            contents = Contents.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return Contents()
        except ValidationError:
            raise Refused(
                f"{self._path} is damaged; restore it, or delete it to forget its plugins"
            ) from None
        for definition in contents.plugins:
            if (attempt := definition.attempt_in("starting")) and attempt.deadline < time.time():
                attempt.status, attempt.error = "failed", "the gateway ended while the package was starting"
        return contents

    @contextmanager
    def editing(self) -> Iterator[Contents]:
        """Other processes wait, so the body must not await. An exception leaves the catalog as it was."""
        with locked(self._folder):
            contents = self.read()
            yield contents
            write_atomically(self._path, contents.model_dump_json().encode(), 0o600)

    def package(self, definition: Definition, package_id: str) -> Package:
        if package_id not in definition.packages:
            asked, known = visible(clipped(package_id, 80)), ", ".join(definition.packages)
            raise CallFailed(f"{definition.id} has no package {asked}; it has {known}")
        try:
            package = Package.model_validate_json(self._package_path(package_id).read_bytes())
            if (package.id, package.plugin, package.birth) == (package_id, definition.id, definition.birth):
                return package
        except (FileNotFoundError, ValidationError):
            pass
        raise Refused(f"the package {package_id} is missing or no longer matches its hash; define it again")

    def packages(self, definition: Definition) -> list[Package]:
        """Those that are intact."""
        found = []
        for package_id in definition.packages:
            with suppress(Refused):
                found.append(self.package(definition, package_id))
        return found

    def add(self, target: dict[str, str], name: str, purpose: str, code: str) -> Package:
        """`target` is the `plugin` argument of `cordis_define`."""
        with self.editing() as contents:
            if target["kind"] == "new":
                definition = _new_definition(contents, target["idPrefix"])
            else:
                definition = contents.need(target["pluginId"])
            package = Package(
                plugin=definition.id, birth=definition.birth, name=name, purpose=purpose, code=code
            )
            if package.id not in definition.packages:
                definition.packages.append(package.id)
            if len(definition.packages) > MAX_PACKAGES:
                raise Refused(
                    f"{definition.id} has the limit of {MAX_PACKAGES} packages; define a new plugin"
                )
            write_atomically(self._package_path(package.id), package.model_dump_json().encode(), 0o600)
        return package

    def remove(self, plugin_id: str) -> None:
        with self.editing() as contents:
            definition = contents.need(plugin_id)
            contents.plugins.remove(definition)
        for package_id in definition.packages:
            self._package_path(package_id).unlink(missing_ok=True)

    def _package_path(self, package_id: str) -> Path:
        return self._folder / f"{package_id}.json"


def _new_definition(contents: Contents, prefix: str) -> Definition:
    if not re.fullmatch(_PREFIX, prefix):
        raise CallFailed("plugin.idPrefix must be 3 to 6 lower-case letters, a to z")
    if len(contents.plugins) >= MAX_PLUGINS:
        raise Refused(
            f"the limit of {MAX_PLUGINS} dynamic plugins is reached; remove one with cordis_undefine"
        )
    contents.plugins_made += 1
    plugin_id = f"{prefix}-{contents.plugins_made}"
    contents.plugins.append(Definition.model_construct(id=plugin_id, birth=os.urandom(16).hex(), packages=[]))
    return contents.plugins[-1]
