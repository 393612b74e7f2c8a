"""Take a plugin out of the policy and the lock. Its home, which holds its data, stays unless purged.

examples:
  dshgate remove notes
  dshgate remove notes --purge
"""

import argparse

from dshgate.gateway.cli import console
from dshgate.gateway.cli.changes import change_of
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.manage.adding import remove_plugin


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--purge", action="store_true", help="delete its home and its log too")


def run(args: argparse.Namespace) -> int:
    with change_of(policy_path(args)) as change:
        home = remove_plugin(change, args.name, args.purge)
        console.say(f"Removed {args.name}" + (", with its home" if args.purge else ""))
    if home:
        console.warn(f"Its home is kept at {home}; `dshgate remove {args.name} --purge` deletes it.")
    return 0
