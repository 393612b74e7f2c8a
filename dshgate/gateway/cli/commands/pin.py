"""Pin the plugins that are not pinned, and put back in the store what the lock names.

Pinned code is never replaced: that is `update`. After a change to `config`, `rows` or `with`, the
pinned code is loaded again to see what it now registers. It loads with no network and no secret.

examples:
  dshgate pin
  dshgate pin notes
  dshgate pin bridge --with-grants
"""

import argparse

from dshgate.gateway.cli.changes import pin_and_report
from dshgate.gateway.cli.context import policy_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="default: every plugin")
    parser.add_argument(
        "--with-grants", action="store_true", help="load under its grants, for tools that need a backend"
    )


def run(args: argparse.Namespace) -> int:
    return pin_and_report(policy_path(args), args.names, args.with_grants)
