"""The lock: each plugin's code, by hash, and what it registered when it was pinned."""

import codecs
import hashlib
import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dshgate.gateway.errors import Refused
from dshgate.gateway.jsonio import canonical, parse_strictly
from dshgate.policy.models import Package, PluginRules, Policy

VERSION = 1
NEXT = " (next)"  # after a name: its new pin, while `update` writes the policy

# A hash becomes a path in the store.
_Sha256 = Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class PinnedTool(_Record):
    name: str
    description: str
    parameters: dict[str, Any]


class PinnedSkill(_Record):
    name: str
    description: str
    content: str


class PinnedCommand(_Record):
    name: str
    description: str


class PinnedPackage(_Record):
    source: str
    name: str
    version: str
    sha256: _Sha256  # of the stored tree, dependencies included; empty for builtin:
    origin: dict[str, Any] = Field(default_factory=dict)
    source_sha256: _Sha256 = ""  # the `sha256` that the policy gave

    def is_from(self, package: Package) -> bool:
        """Whether the policy's entry still points where this came from, however it is spelt."""
        same_place = posixpath.normpath(self.source) == posixpath.normpath(package.source)
        return same_place and self.source_sha256 == (package.sha256 or "")


class _Registrations(_Record):
    tools: tuple[PinnedTool, ...] = ()
    tools_sha256: _Sha256 = ""
    hooks: tuple[str, ...] = ()
    listeners: tuple[str, ...] = ()
    prompt: bool = False
    skills: tuple[PinnedSkill, ...] = ()
    commands: tuple[PinnedCommand, ...] = ()
    rows: tuple[dict[str, Any], ...] = ()
    settings: dict[str, Any] = Field(default_factory=dict)
    needs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class Manifest(_Registrations):
    """A sidecar's reply to `load`. Validating one bounds it, and leaves out, with a note, what is unfit."""

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, reply: Any) -> dict[str, Any]:
        from dshgate.gateway.trust.manifest import sift  # only pinning needs it

        kept = sift(reply)
        return kept | {"tools_sha256": _tools_digest(kept["tools"])}


class Pin(_Registrations):
    packages: tuple[PinnedPackage, ...] = ()  # the source, then `with`
    setup: str = ""
    with_grants: bool = False  # whether it was described under its grants

    @classmethod
    def of(cls, manifest: Manifest, packages: Sequence[PinnedPackage] = (), **more: Any) -> Self:
        return cls(**dict(manifest), packages=tuple(packages), **more)


class Lock(_Record):
    version: int = VERSION
    plugins: dict[str, Pin] = Field(default_factory=dict)


def _digest(value: object) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def _tools_digest(tools: Iterable[dict[str, Any]]) -> str:
    return _digest(list(tools))


def setup_digest(rules: PluginRules) -> str:
    """Of the keys that can change what the same code registers."""
    beside = [[posixpath.normpath(package.source), package.sha256] for package in rules.with_]
    return _digest({"config": rules.config or {}, "rows": rules.rows, "with": beside})


def stale_reason(pin: Pin | None, rules: PluginRules) -> str | None:
    """Why this pin cannot serve these rules, with the cure."""
    if pin is None or not pin.packages:
        return "it is not pinned; run `dshgate pin`"
    if not pin.packages[0].is_from(rules.packages[0]):
        return "its `source` or `sha256` changed since it was pinned; run `dshgate update` with its name"
    if pin.setup != setup_digest(rules) or len(pin.packages) != len(rules.packages):
        return "its `config`, `rows` or `with` changed since it was pinned; run `dshgate pin`"
    if pin.tools_sha256 != _tools_digest(vars(tool) for tool in pin.tools):
        return "its tools in the lock do not match their hash; restore the lock, or run `dshgate pin`"
    return None


def settled(lock: Lock, policy: Policy) -> Lock:
    """Of the two pins that an interrupted update leaves, the policy's `source` chooses."""
    chosen = {
        name: pin
        for name, rules in policy.plugins.items()
        if (pin := lock.plugins.get(name + NEXT))
        and stale_reason(lock.plugins.get(name), rules)
        and not stale_reason(pin, rules)
    }
    return Lock(plugins=lock.plugins | chosen) if chosen else lock


def lock_path(policy: Path) -> Path:
    return policy.with_suffix(".lock")


def parse_lock(data: bytes, path: Path) -> Lock:
    try:
        document = parse_strictly(data.removeprefix(codecs.BOM_UTF8))
        version = document.get("version") if isinstance(document, dict) else None
        if version != VERSION:
            raise Refused(
                f"the lock {path} has version {version!r:.40}; this dshgate reads version {VERSION}"
            )
        orjson.dumps(document)  # refuses what could not be hashed or written back
        return Lock.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (ValueError, orjson.JSONEncodeError) as error:
        problem = str(error)
    raise Refused(f"the lock {path} is damaged ({problem}); restore it, or delete it and run `dshgate pin`")


def dump_lock(lock: Lock) -> bytes:
    options = orjson.OPT_SORT_KEYS | orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    return orjson.dumps(lock, default=vars, option=options)
