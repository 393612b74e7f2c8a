"""List the plugins' slash commands, or run one. `tools:` permits a command as "/NAME".

examples:
  dshgate command
  dshgate command worktree list
"""

import argparse
from typing import TYPE_CHECKING

from dshgate.gateway.cli import one_call
from dshgate.gateway.runtime.messages import Caller, CallResult

if TYPE_CHECKING:
    from dshgate.gateway.runtime.gateway import Gateway

JSON_ON_FAILURE = one_call.JSON_ON_FAILURE


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="with or without its slash")
    parser.add_argument("words", metavar="TEXT", nargs="*", help="what follows the command")


def run(args: argparse.Namespace) -> int:
    async def act(gateway: "Gateway", caller: Caller) -> CallResult:
        if args.name:
            return await gateway.run_command(args.name.removeprefix("/"), " ".join(args.words), caller)
        lines = [f"/{each.name} ({each.plugin}): {each.description}" for each in gateway.commands()]
        return CallResult.of_text(
            "\n".join(lines) or 'No command is permitted. `tools:` permits one as "/NAME".'
        )

    return one_call.run(args, act)
