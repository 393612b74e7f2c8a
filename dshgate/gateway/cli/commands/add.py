"""Add a plugin to the policy and pin it. Its tools are allowed by name; nothing else is granted.

SOURCE is a folder, a .tgz or .zip, profile:PROFILE/NAME or builtin:NAME. With `remote.enabled` it can
also be npm:, github: or https:, or whatever follows `dsh plugin add` in a plugin's README.

examples:
  dshgate add ./plugins/dsh-notes
  dshgate add profile:web/dsh-notes --name notes
  dshgate add ./dsh-memory.tgz --config '{"limit": 5}'
  dshgate add ./dsh-git --grant 'exec: git'     # for a plugin that needs it just to load
  dshgate add npm:dsh-notes@1.2.0       # prints the hash, and the command to repeat
"""

import argparse
import re
from pathlib import Path

from dshgate.gateway.cli import changes, console
from dshgate.gateway.cli.commands.call import read_arguments
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.manage.adding import Newcomer, add_plugin
from dshgate.gateway.manage.change import Change
from dshgate.gateway.manage.naming import permitted_tools
from dshgate.gateway.packages.sources import normalise
from dshgate.policy import values
from dshgate.policy.models import Package


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="+")
    parser.add_argument("--name", help="its name in the policy; default: the package's")
    parser.add_argument("--sha256", metavar="HASH", help="needed for a remote source")
    parser.add_argument("--config", metavar="JSON", help="the plugin's own config; - reads stdin")
    parser.add_argument(
        "--grant", metavar="YAML", action="append", default=[], help="a grant, written as in the policy"
    )
    parser.add_argument("--prefix", help="put before its tools' names")
    parser.add_argument(
        "--with",
        dest="beside",
        metavar="SOURCE[=HASH]",
        action="append",
        default=[],
        help="a package to load beside it",
    )
    # What comes along in a line copied from a README.
    parser.add_argument("--profile", help=argparse.SUPPRESS)
    parser.add_argument("-w", "--workspace-root", action="store_true", help=argparse.SUPPRESS)


def _newcomer(args: argparse.Namespace, base: Path) -> Newcomer:
    def package(words: list[str], sha256: str | None = None) -> Package:
        return changes.package(normalise(words, Path.cwd(), base), sha256)

    try:
        config = None if args.config is None else read_arguments(args.config)
    except BadUsage as error:
        raise BadUsage(f"--config: {error}") from None
    try:
        name = None if args.name is None else values.plugin_name(args.name)
        prefix = None if args.prefix is None else values.prefix(args.prefix)
    except ValueError as error:
        raise BadUsage(str(error)) from None
    parts = (re.split(r"=(?=[0-9a-fA-F]{64}$)", word) for word in args.beside)
    beside = [package([source], *sha256) for source, *sha256 in parts]
    return Newcomer(package(args.source, args.sha256), name, prefix, config, beside, args.grant)


def _report(change: Change, name: str, newcomer: Newcomer) -> None:
    rules = change.deployment.policy.plugins[name]
    console.say(f"Added {name} ({changes.summary(change, name)})")
    if tools := permitted_tools(rules, change.pins[name]):
        console.say(f"  tools: {', '.join(tools)}")
    if rules.with_:
        console.say(f"  with: {', '.join(package.source for package in rules.with_)}")
    if rules.rows or rules.config != newcomer.config:
        console.warn("Its config was copied from the profile: look it over for secrets before you commit it.")
    changes.print_findings(change, name)
    grants = "no other grants" if newcomer.grants else "no grants"
    console.warn(f"It has {grants}. Call its tools, then run `dshgate learn {name}` to see what it needs.")


def run(args: argparse.Namespace) -> int:
    path = policy_path(args)
    newcomer = _newcomer(args, path.parent)
    given = [(f"--{option}", getattr(args, option)) for option in ("sha256", "name", "config", "prefix")]
    given += [("--with", "=".join(filter(None, [each.source, each.sha256]))) for each in newcomer.beside]
    given += [("--grant", text) for text in args.grant]
    options = [word for pair in given if pair[1] for word in pair]
    with (
        changes.change_of(path) as change,
        changes.hash_advice(args, ["add", newcomer.package.source, *options]),
    ):
        _report(change, changes.work(change, add_plugin(change, newcomer)), newcomer)
    return 0
