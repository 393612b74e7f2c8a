"""Print what a plugin wrote to stdout and stderr, with secrets scrubbed and control characters escaped.

examples:
  dshgate logs notes
  dshgate logs notes -n 20 --follow
"""

import argparse
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.manage.change import rules_of
from dshgate.gateway.runtime.deployment import read_deployment
from dshgate.gateway.state import State
from dshgate.policy.values import plugin_name

POLL_SECONDS = 0.2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a plugin's name, or @ID of a dynamic one")
    parser.add_argument("-n", "--lines", type=int, metavar="N", help="only the last N lines")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing as more arrives")


class _Tail:
    """Whole lines not yet seen. A file is known by its inode, since rotation renames it."""

    def __init__(self, log: Path) -> None:
        self._files = (Path(f"{log}.1"), log)
        self._offsets: dict[int, int] = {}

    def lines(self) -> list[str]:
        data, offsets = b"", {}
        for path in self._files:
            with suppress(FileNotFoundError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                seen = self._offsets.get(status.st_ino, 0)
                start = file.seek(seen if seen <= status.st_size else 0)
                new = file.read()
                data += (new := new[: new.rfind(b"\n") + 1])
                offsets[status.st_ino] = start + len(new)
        self._offsets = offsets
        return data.decode(errors="replace").split("\n")[:-1]


def run(args: argparse.Namespace) -> int:
    path, state = policy_path(args), State.from_environment()
    try:
        plugin_name(args.name.removeprefix("@"))
    except ValueError as error:
        raise BadUsage(str(error)) from None
    tail = _Tail(state.log(path, args.name))
    if not (lines := tail.lines()):
        if not args.name.startswith("@"):
            rules_of(read_deployment(path, state), args.name)
        console.warn(f"{args.name} has written nothing yet")
    lines = lines if args.lines is None else lines[max(len(lines) - args.lines, 0) :]
    while True:
        for line in lines:
            console.say(line)
        if not args.follow:
            return 0
        sys.stdout.flush()
        time.sleep(POLL_SECONDS)
        lines = tail.lines()
