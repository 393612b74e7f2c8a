"""List the plugins and skills in dsh's profiles ($DSH_HOME, or ~/.dsh), and why any does not load.

Each package is loaded in a throwaway sandbox with no grants. Nothing is pinned or changed.

examples:
  dshgate scan
  dshgate scan --profile web --json
  dshgate add profile:web/dsh-notes
"""

import argparse
import asyncio
import os
import textwrap
from dataclasses import asdict
from functools import partial
from pathlib import Path

from dshgate.gateway.cli import console
from dshgate.gateway.errors import LaunchFailed
from dshgate.gateway.packages.discovery import Candidate, Finding, candidates, examine
from dshgate.gateway.packages.profiles import dsh_home
from dshgate.gateway.packages.sources import default_name
from dshgate.gateway.packages.store import Store
from dshgate.gateway.packages.volumes import Disk
from dshgate.gateway.runtime import probe
from dshgate.gateway.runtime.deployment import Deployment, parse
from dshgate.gateway.state import State
from dshgate.gateway.text import visible
from dshgate.gateway.trust.lock import Lock, Manifest, PinnedPackage
from dshgate.policy.models import PluginRules
from dshgate.policy.quantities import parse_time

JSON_ON_FAILURE: dict[str, object] = {"packages": []}
_MOST_AT_ONCE = 8
# A sandbox needs a workspace, though here an empty one stands in for it.
_EMPTY_POLICY = b"version: 1\nworkspace: /workspace\n"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", metavar="NAME", help="only this profile")
    parser.add_argument("--timeout", type=parse_time, default="30s", help="for each package; default: 30s")


async def _load(deployment: Deployment, timeout: float, package: PinnedPackage) -> Manifest | None:
    rules = PluginRules.model_validate({"source": package.source} | package.origin)
    try:
        reply = await probe.describe(deployment, default_name(package), rules, [package], timeout=timeout)
    except probe.NotAPlugin:
        return None
    return Manifest.model_validate(reply)


async def _examine_all(found: list[Candidate], state: State, timeout: float) -> list[Finding]:
    path = Path(state.root, "scan.yaml")
    load = partial(_load, Deployment(path, parse(_EMPTY_POLICY, path), Lock(), state), timeout)
    slots = asyncio.Semaphore(min(_MOST_AT_ONCE, 2 + len(os.sched_getaffinity(0))))
    count = iter(range(1, len(found) + 1))

    async def one(candidate: Candidate) -> Finding | None:
        async with slots:
            finding = await examine(candidate, Store(state), load)
        console.warn(f"[{next(count)}/{len(found)}] {visible(candidate.finding.source)}")
        return finding

    return [finding for finding in await asyncio.gather(*map(one, found)) if finding]


def _show(finding: Finding) -> None:
    console.say(visible(f"{finding.kind:7}{finding.source}  {finding.version}".rstrip()))
    lists = {"tools": finding.tools, "skills": finding.skills, "hooks": finding.hooks}
    lines = [f"{label}: {', '.join(names)}" for label, names in lists.items() if names]
    if finding.compatibility:
        lines.append(f"compatibility: {finding.compatibility}")
    for text in filter(None, (finding.reason, *lines, *finding.notes)):
        console.say(textwrap.indent(text, " " * 9))


def run(args: argparse.Namespace) -> int:
    state = State.from_environment()
    found = candidates(Disk(str(state.root)), args.profile)
    findings = asyncio.run(_examine_all(found, state, args.timeout))
    if args.json:
        console.print_json({"packages": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            _show(finding)
    if not findings:
        console.warn(f"no plugin or skill is installed in {dsh_home()}; set DSH_HOME if dsh lives elsewhere")
    elif not args.json and any(finding.kind != "broken" for finding in findings):
        console.warn("To use one: dshgate add SOURCE")
    return LaunchFailed.status if any(finding.kind == "broken" for finding in findings) else 0
