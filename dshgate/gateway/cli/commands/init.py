"""Start a commented policy, a workspace and an example plugin, pinned and ready to call.

Nothing that exists is overwritten.

examples:
  dshgate init
  dshgate init ~/agent --remote && cd ~/agent
  dshgate call example_read '{"path": "hello.txt"}'
"""

import argparse
import os
import shlex
from pathlib import Path

from dshgate.gateway.cli import console
from dshgate.gateway.cli.changes import pin_and_report
from dshgate.gateway.cli.context import POLICY_NAME
from dshgate.gateway.manage.starting import lay_out

_NEXT = """  dshgate call example_read '{"path": "hello.txt"}'        # granted
  dshgate call example_read '{"path": "../%s"}'  # stopped by the sandbox
  dshgate add SOURCE"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", help="default: the current folder")
    parser.add_argument("--remote", action="store_true", help="let `add` fetch from npm, GitHub and https://")


def run(args: argparse.Namespace) -> int:
    named = None if args.folder else args.policy or os.environ.get("DSHGATE_POLICY")
    path = Path(named or args.folder or ".").expanduser().resolve()
    if not named or path.is_dir():
        path /= POLICY_NAME
    lay_out(path, remote=args.remote)
    console.say(f"Wrote {path}")
    if status := pin_and_report(path):
        console.warn("The files are in place. `dshgate doctor` finds the cause; then run `dshgate pin`.")
        return status
    enter = "" if named or path.parent == Path.cwd() else f"  cd {shlex.quote(str(path.parent))}\n"
    console.warn(f"Try:\n{enter}{_NEXT % path.name}")
    return 0
