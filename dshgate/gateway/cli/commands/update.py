"""Show what changed in a plugin's files, tools, hooks and skills, then pin it. Its grants stay as they are.

A new tool is denied until a rule allows it. The pin that is replaced is kept for --rollback.

examples:
  dshgate update notes --dry-run --full | less
  dshgate update notes
  dshgate update notes npm:dsh-notes@1.3.0
  dshgate update notes --rollback
"""

import argparse
from pathlib import Path

from dshgate.gateway.cli import changes, console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.manage import updating
from dshgate.gateway.manage.change import Change, rules_of
from dshgate.gateway.manage.differences import Differences
from dshgate.gateway.packages.sources import normalise
from dshgate.gateway.trust.lock import Pin
from dshgate.policy.decisions import rule_for


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="default: the policy's, as it now stands")
    parser.add_argument("--sha256", metavar="HASH", help="needed for a remote source")
    parser.add_argument("--dry-run", action="store_true", help="show the changes and keep nothing")
    parser.add_argument("--rollback", action="store_true", help="go back to the pin before the last update")
    parser.add_argument("--full", action="store_true", help="show every changed line, of dependencies too")
    parser.add_argument("--with-grants", action="store_true", help="load the new code under its grants")


def _new_pin(change: Change, args: argparse.Namespace) -> Pin:
    if args.rollback:
        if args.source or args.sha256 or args.with_grants:
            raise BadUsage("--rollback takes no SOURCE, --sha256 or --with-grants")
        return changes.work(change, updating.pin_before(change, args.name))
    package = None
    if args.source:
        package = changes.package(normalise([args.source], Path.cwd(), change.path.parent), args.sha256)
    elif args.sha256:
        package = changes.package(rules_of(change.deployment, args.name).source, args.sha256)
    command = ["update", args.name, package.source if package else "", *["--dry-run"] * args.dry_run]
    with changes.hash_advice(args, command):
        return changes.work(change, updating.next_pin(change, args.name, package, args.with_grants))


def _advise(change: Change, name: str, old: Pin, new: Pin) -> None:
    rules, known = rules_of(change.deployment, name), {tool.name for tool in old.tools}
    added = [tool.name for tool in new.tools if tool.name not in known]
    if allowed := [tool for tool in added if rule_for(rules, tool).action != "deny"]:
        console.warn(f"{name}: the policy already permits the new {', '.join(allowed)}")
    change.pins[name] = new
    changes.print_findings(change, name)
    if old.skills != new.skills and "skills" in rules.host:
        console.warn(
            "Its skills changed: run `dshgate bundle` and install the bundle in HologramAgent again."
        )


def run(args: argparse.Namespace) -> int:
    name = args.name
    with changes.change_of(policy_path(args), args.dry_run) as change:
        old, new = updating.current_pin(change, name), _new_pin(change, args)
        for line in Differences(change.store, args.full).between(old, new):
            console.say(line)
        if not args.dry_run:
            updating.replace_pin(change, name, new, "rollback" if args.rollback else "update")
        if new == old:
            console.say(f"{name} is unchanged")
            return 0
        _advise(change, name, old, new)
        done = "would pin" if args.dry_run else "rolled back to" if args.rollback else "updated to"
        console.say(f"{name}: {done} {changes.summary(change, name)}")
    return 0
