"""dsh's profiles: what is installed in them, and what the user's patch layers say about it.

Files are only read as data. A `!!js` expression is carried as `{"__jsExpr": text}`, for a sandbox.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import BadUsage, GatewayError
from dshgate.gateway.packages.names import contained, package_name, quoted
from dshgate.gateway.packages.package import MODULES, Package
from dshgate.gateway.packages.volumes import Disk
from dshgate.policy.document import as_json, read_document

_PATCH = "cordis.patch.yml"


def dsh_home() -> Path:
    return Path(os.environ.get("DSH_HOME") or "~/.dsh").expanduser().resolve()


def profile_names() -> list[str]:
    return sorted(file.parent.name for file in dsh_home().glob("profiles/*/package.json"))


def _items(patch: bytes, where: object) -> list[dict[str, Any]]:
    try:
        items = as_json(read_document(patch.decode("utf-8-sig"))[0].value) or []
    except ValueError as error:
        raise BadUsage(f"{where}:{getattr(error, 'line', 1)}: {error}") from None
    if not isinstance(items, list):
        raise BadUsage(f"{where} is not a list of patches")
    return _mappings(items)


def _mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _inserted(items: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The rows that a patch adds, those in groups included."""
    pending = [row for item in items for row in _mappings(item.get("insert"))]
    for row in pending:
        yield row
        if row.get("group"):
            pending += _mappings(row.get("config"))


def _package_of(row: dict[str, Any]) -> str:
    parts = str(row.get("name")).split("/")
    return "/".join(parts[: 2 if parts[0].startswith("@") else 1])


def _own_rows(package: Package) -> list[dict[str, Any]]:
    patch = package.manifest.text("dsh", "bundle", "patch")
    try:
        return list(_inserted(_items(package.read(contained(patch)), patch))) if patch else []
    except GatewayError:
        return []  # loading it will say what is wrong


@dataclass(frozen=True)
class Profile:
    name: str
    disk: Disk

    @cached_property
    def folder(self) -> Path:
        folder = dsh_home() / "profiles" / contained(self.name)
        if not (folder / "package.json").is_file():
            known = ", ".join(profile_names()) or "none"
            raise BadUsage(f"there is no profile {quoted(self.name)} in {dsh_home()}; its profiles: {known}")
        return folder.resolve()

    @cached_property
    def dependencies(self) -> set[str]:
        return set(self._project.manifest.table("dependencies"))

    @cached_property
    def loaded(self) -> set[str]:
        """The packages that dsh is told to load: the bundles, and those in rows that the user added."""
        bundles = self._project.manifest.strings("dsh", "profile", "bundles")
        named = {_package_of(row) for row in _inserted(self._patch) if not row.get("group")}
        return {*bundles, *(named & self.installed)}

    @cached_property
    def installed(self) -> set[str]:
        modules = self.folder / MODULES
        places = (*modules.glob("[!.@]*"), *modules.glob("@*/[!.]*"))
        return {str(place.relative_to(modules)) for place in places if place.is_dir() or place.is_symlink()}

    def package(self, name: str) -> Package:
        """The deployer made the links here, so they are followed wherever they lead."""
        places = [folder / MODULES / package_name(name) for folder in (self.folder, self.folder.parent)]
        for place in places:
            if place.is_dir():
                return Package(self.disk, str(place.resolve()))
            if place.is_symlink():
                raise BadUsage(f"{name} is linked to {place.readlink()}, which is gone")
        raise BadUsage(f"{name} is not installed in the profile {self.name}; `dshgate scan` lists what is")

    def settings_of(self, name: str, package: Package) -> dict[str, Any]:
        """What the user's layers change for the package, as the policy's `rows` and `config`."""
        own = {str(row.get("id")): row for row in _own_rows(package)}
        added = next((dict(row) for row in _inserted(self._patch) if _package_of(row) == name), {})
        rows: dict[str, dict[str, Any]] = {}
        for item in self._patch:
            row = str(item.get("id"))
            changes = {key: item[key] for key in ("config", "disabled") if item.get(key) is not None}
            if "id" not in item or not changes:
                continue
            # dsh passes over a patch that names another module than the row's.
            if row in own and item.get("name") in (None, own[row].get("name")):
                rows[row] = rows.get(row, {}) | changes
            elif added and item["id"] == added.get("id"):
                added |= changes
        return {key: value for key, value in (("rows", rows), ("config", added.get("config"))) if value}

    @cached_property
    def _project(self) -> Package:
        return Package(self.disk, str(self.folder))

    @cached_property
    def _patch(self) -> list[dict[str, Any]]:
        layers = filter(Path.is_file, (self.folder / _PATCH, dsh_home() / _PATCH))
        return [item for layer in layers for item in _items(layer.read_bytes(), layer)]


def open_installed(source: str, disk: Disk) -> tuple[Package, dict[str, Any]]:
    profile_name, _, name = source.removeprefix("profile:").partition("/")
    if not name:
        raise BadUsage(f"{source} names no package; write profile:PROFILE/NAME, as `dshgate scan` does")
    profile = Profile(profile_name, disk)
    package = profile.package(name)
    return package, profile.settings_of(name, package)
