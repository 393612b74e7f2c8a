"""Finds the plugins and skills in dsh's profiles. Loading decides what a package is, never its source."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from dshgate.gateway.errors import GatewayError
from dshgate.gateway.packages import framework
from dshgate.gateway.packages.package import Package
from dshgate.gateway.packages.profiles import Profile, dsh_home, profile_names
from dshgate.gateway.packages.sources import acquire
from dshgate.gateway.packages.store import Store
from dshgate.gateway.packages.volumes import Disk
from dshgate.gateway.text import clipped
from dshgate.gateway.trust.lock import Manifest, PinnedPackage
from dshgate.policy.models import RemoteSettings

# Loads a stored package in a sandbox with no grants. None means that it is no plugin at all.
Load = Callable[[PinnedPackage], Awaitable[Manifest | None]]


@dataclass(frozen=True)
class Finding:
    name: str
    source: str
    kind: Literal["plugin", "skill", "broken"] = "broken"
    tools: list[str] = field(default_factory=list)
    reason: str = ""
    version: str = ""
    skills: list[str] = field(default_factory=list)
    hooks: list[str] = field(default_factory=list)
    compatibility: str = ""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Candidate:
    """`finding` is what is known before loading; if it has a reason, there is nothing to load."""

    finding: Finding
    meant_for_dsh: bool = True
    has_skill_file: bool = False


def _is_for_dsh(package: Package) -> bool:
    manifest = package.manifest
    uses = (*manifest.table("peerDependencies"), *manifest.table("dependencies"))
    return bool(manifest.get("dsh")) or any(name.startswith(framework.SCOPE) for name in uses)


def _candidate(name: str, source: str, package: Package, loaded: bool) -> Candidate:
    manifest = package.manifest
    stated = manifest.get("dsh", "compatibility") or ""
    compatibility = clipped(
        stated if isinstance(stated, str) else json.dumps(stated, ensure_ascii=False), 500
    )
    notes = ["its client half, for dsh's browser UI, is ignored"] if manifest.get("dsh", "client") else []
    finding = Finding(name, source, version=manifest.version, compatibility=compatibility, notes=notes)
    return Candidate(finding, loaded or _is_for_dsh(package), package.has("SKILL.md"))


def _in_profile(profile: Profile) -> Iterator[Candidate]:
    chosen = profile.dependencies | profile.loaded
    found, needed = [], set()
    for name in sorted(chosen | profile.installed):
        if name.startswith(framework.SCOPE) and (
            name not in profile.dependencies or framework.replaces(name)
        ):
            continue  # dsh's own
        source = f"profile:{profile.name}/{name}"
        try:
            package = profile.package(name)
            found.append(_candidate(name, source, package, name in profile.loaded))
            needed |= {need.name for need in package.manifest.needs()}
        except (GatewayError, OSError) as error:
            if not found or found[-1].finding.name != name:
                found.append(Candidate(Finding(name, source, reason=str(error))))
    # What is there only because another package needs it, and shows no tie to dsh, is a library.
    libraries = needed - chosen
    return (each for each in found if each.meant_for_dsh or each.finding.name not in libraries)


def candidates(disk: Disk, only: str | None) -> list[Candidate]:
    """Of one profile, or of all and of dsh's own skills folder."""
    if only is not None:
        return list(_in_profile(Profile(only, disk)))
    found: list[Candidate] = []
    for name in profile_names():
        try:
            found += _in_profile(Profile(name, disk))
        except (GatewayError, OSError) as error:
            found.append(Candidate(Finding(name, f"profile:{name}", reason=str(error))))
    for file in sorted(dsh_home().glob("skills/*/SKILL.md")):
        found.append(Candidate(Finding(file.parent.name, str(file.parent)), has_skill_file=True))
    return found


def _classify(candidate: Candidate, manifest: Manifest | None) -> Finding | None:
    if manifest is None:
        reason = "it exports no plugin: neither a function nor an object with `apply`"
        return replace(candidate.finding, reason=reason) if candidate.meant_for_dsh else None
    acts = any((manifest.tools, manifest.hooks, manifest.listeners, manifest.prompt, manifest.commands))
    # Cordis takes any function for a plugin, and many a library exports one.
    if not (acts or manifest.skills or candidate.meant_for_dsh):
        return None
    own = [] if any("client" in note for note in manifest.notes) else candidate.finding.notes
    return replace(
        candidate.finding,
        kind="skill" if candidate.has_skill_file and manifest.skills and not acts else "plugin",
        tools=[tool.name for tool in manifest.tools],
        skills=[skill.name for skill in manifest.skills],
        hooks=list(manifest.hooks),
        notes=[*own, *manifest.notes],
    )


async def examine(candidate: Candidate, store: Store, load: Load) -> Finding | None:
    """None for a plain library. Whatever goes wrong is this package's row, and nothing stays stored."""
    if candidate.finding.reason:
        return candidate.finding
    source = candidate.finding.source
    try:
        with store.transaction(keep=False):
            package = await asyncio.to_thread(acquire, source, store, base=Path("/"), remote=RemoteSettings())
            return _classify(candidate, await load(package))
    except (GatewayError, OSError, ValueError) as error:
        return replace(candidate.finding, reason=str(error))
