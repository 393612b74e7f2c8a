"""Show what the hook plugins decide about a host's call. The call is not run, and nobody is asked.

TOOL is HologramAgent's name or dsh's, with the arguments that go with that name.
The exit status is 0 for any verdict.

examples:
  dshgate hooks cmd_run '{"command": "rm -rf build"}'
  dshgate hooks bash '{"command": "cat app.conf"}' --result 'key sk-1234'
"""

import argparse
from typing import Any

import uvloop

from dshgate.gateway.cli import console
from dshgate.gateway.cli.commands.call import read_arguments
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.runtime.messages import Caller
from dshgate.gateway.runtime.translation import Folders
from dshgate.gateway.state import State
from dshgate.policy.cures import grant_for

JSON_ON_FAILURE = {"decision": "deny", "reason": "", "result": None}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tool", metavar="TOOL")
    parser.add_argument("arguments", metavar="JSON", nargs="?", default="{}", help="an object; - reads stdin")
    parser.add_argument("--result", metavar="TEXT", help="pass this through the hooks as the call's result")
    parser.add_argument("--failed", action="store_true", help="the result is an error")
    parser.add_argument(
        "--files-dir",
        metavar="DIR",
        default="/",
        help="where HologramAgent's relative paths start (default: /)",
    )


def run(args: argparse.Namespace) -> int:
    uvloop.run(_show(args, read_arguments(args.arguments)))
    return 0


async def _show(args: argparse.Namespace, arguments: dict[str, Any]) -> None:
    async with Gateway(policy_path(args), State.from_environment()) as gateway:
        gateway.hooks.folders = Folders(files=args.files_dir)
        sandboxed = {f"dsh_{tool.name}": (tool.name, tool.plugin) for tool in gateway.tools() if tool.plugin}
        name, owner = sandboxed.get(args.tool, (args.tool, ""))
        review = await gateway.hooks.before(name, arguments, Caller("hooks"), owner, settle=False)
        result, contexts = None, []
        if args.result is not None and review.decision != "deny":
            outcome = await review.after(args.result, args.failed)
            result, contexts = outcome.text, outcome.contexts
        review.abandon()
        if args.json:
            console.print_json({"decision": review.decision, "reason": review.reason, "result": result})
        else:
            verdict = ": ".join(filter(None, [review.decision, review.reason]))
            console.say("\n".join([verdict, *([] if result is None else [result]), *contexts]))
        if not gateway.hooks.covers(name, owner):
            _explain_silence(gateway, args.tool)


def _explain_silence(gateway: Gateway, tool: str) -> None:
    console.warn(f"No plugin hooks {tool}.")
    for name, plugin in gateway.plugins.items():
        if plugin.pin and plugin.pin.hooks and not plugin.rules.hooks.tools:
            console.warn(f"{name} has hooks, but no grant for them. One would be:")
            console.warn(grant_for(name, "hook", tool).rstrip())
