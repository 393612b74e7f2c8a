"""What the commands that change a policy or a lock have in common."""

import argparse
import asyncio
import shlex
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from dshgate.gateway.cli import console
from dshgate.gateway.cli.progress import progress
from dshgate.gateway.errors import BadUsage, Refused
from dshgate.gateway.manage import pinning
from dshgate.gateway.manage.change import Change, changing
from dshgate.gateway.manage.findings import findings
from dshgate.gateway.packages.sources import HashNeeded
from dshgate.gateway.state import State
from dshgate.gateway.text import visible
from dshgate.gateway.trust import signatures
from dshgate.policy import values
from dshgate.policy.models import Package

_T = TypeVar("_T")


@contextmanager
def change_of(path: Path, dry_run: bool = False) -> Iterator[Change]:
    with changing(path, State.from_environment(), dry_run) as change:
        yield change
    if change.written and (signatures.signature_path(path).exists() or signatures.trusted_keys()):
        console.warn("The signature no longer fits; review the change, then run `dshgate sign --key FILE`.")


def work(change: Change, steps: Coroutine[Any, Any, _T]) -> _T:
    with progress() as change.progress:
        return asyncio.run(steps)


def package(source: str, sha256: str | None) -> Package:
    try:
        if not source.isprintable():
            raise ValueError("a source cannot hold control characters or bytes that are not UTF-8")
        return Package(source=source, sha256=sha256 and values.sha256(sha256))
    except ValueError as error:
        raise BadUsage(str(error)) from None


@contextmanager
def hash_advice(args: argparse.Namespace, command: Sequence[str]) -> Iterator[None]:
    """Turns a remote source's missing hash into the command to repeat."""
    try:
        yield
    except HashNeeded as needed:
        words = ["dshgate", *command, *(["--policy", args.policy] if args.policy else [])]
        at = words.index(needed.given)
        if words[at - 1] == "--with":
            words[at] = f"{needed.source}={needed.sha256}"
        else:
            words[at : at + 1] = needed.source, "--sha256", needed.sha256
        raise Refused(f"{needed}\nIf that is the code you mean, run:\n  {shlex.join(words)}") from None


def print_findings(change: Change, name: str) -> None:
    for finding in findings(name, change.deployment.policy.plugins[name], change.pins[name]):
        console.warn(finding.explained(name))


def summary(change: Change, name: str) -> str:
    pin = change.pins[name]
    main = pin.packages[0]
    counts = {"tool": pin.tools, "command": pin.commands, "hook": pin.hooks, "skill": pin.skills}
    parts = [
        f"{len(items)} {kind}" + "s" * (len(items) != 1)
        for kind, items in counts.items()
        if items or kind == "tool"
    ]
    return ", ".join(filter(None, [visible(f"{main.name} {main.version}".strip()), main.sha256[:12], *parts]))


def pin_and_report(path: Path, names: Sequence[str] = (), with_grants: bool = False) -> int:
    with change_of(path) as change:
        outcomes = work(change, pinning.pin_plugins(change, names, with_grants))
        for outcome in outcomes:
            if outcome.error:
                console.warn(f"dshgate: cannot pin {outcome.name}: {outcome.error}")
                continue
            console.say(f"{outcome.name}: {outcome.done} ({summary(change, outcome.name)})")
            if outcome.done == "pinned":
                print_findings(change, outcome.name)
    if not outcomes:
        console.warn("The policy has no plugins yet; run `dshgate add SOURCE`.")
    return max((outcome.error.status for outcome in outcomes if outcome.error), default=0)
