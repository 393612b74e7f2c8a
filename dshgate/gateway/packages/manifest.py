"""What a package's `package.json` says about its name, its needs and its entry points."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dshgate.gateway.errors import LaunchFailed
from dshgate.gateway.packages import framework
from dshgate.gateway.packages.names import Contained, package_name

_CODE = (".js", ".mjs", ".cjs", ".ts")


@dataclass(frozen=True)
class Need:
    name: Contained
    spec: str
    optional: bool = False
    peer: bool = False


class PackageJson:
    """A field of the wrong type counts as absent, as it does for npm."""

    def __init__(self, data: bytes, where: str) -> None:
        try:
            self._fields = json.loads(data.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise LaunchFailed(f"{where} is not valid JSON: {error}") from None
        if not isinstance(self._fields, dict):
            raise LaunchFailed(f"{where} is not a JSON object")
        self.name = self.text("name")
        self.version = self.text("version")

    def get(self, *keys: str) -> Any:
        value = self._fields
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def text(self, *keys: str) -> str:
        value = self.get(*keys)
        return value.encode(errors="replace").decode() if isinstance(value, str) else ""

    def table(self, *keys: str) -> dict[str, Any]:
        value = self.get(*keys)
        return value if isinstance(value, dict) else {}

    def strings(self, *keys: str) -> list[str]:
        value = self.get(*keys)
        return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []

    def needs(self) -> list[Need]:
        """What must lie in `node_modules` for it to run in the sidecar, sorted by name."""
        needs = {}
        for name, spec in self.table("peerDependencies").items():
            if not self.get("peerDependenciesMeta", name, "optional") and not framework.meets_peer(name):
                needs[name] = Need(package_name(name), str(spec), optional=True, peer=True)
        bundled = dict.fromkeys(self.strings("bundleDependencies") + self.strings("bundledDependencies"), "*")
        optional = self.table("optionalDependencies")
        for name, spec in (bundled | self.table("dependencies") | optional).items():
            if not framework.replaces(name):
                needs[name] = Need(package_name(name), str(spec), optional=name in optional)
        return [needs[name] for name in sorted(needs)]

    def entry_points(self) -> list[str]:
        """The code that it offers to Node, less its browser half."""
        exports = self.get("exports")
        if isinstance(exports, dict) and any(key.startswith(".") for key in exports):
            exports = [target for key, target in exports.items() if key != "./client" and "*" not in key]
        code = [target for target in _targets(exports) if target.endswith(_CODE)]
        return code or list(filter(None, [self.text("main")]))


def _targets(exports: Any) -> Iterator[str]:
    pending = [exports]
    while pending:
        match pending.pop():
            case str(target):
                yield target
            case list(choices):
                pending += choices[::-1]
            case dict(conditions):
                pending += [conditions.get(key) for key in ("default", "require", "import", "node")]
