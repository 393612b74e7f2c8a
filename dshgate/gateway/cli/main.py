"""Finds the command and runs it. Each command's module is imported only when it is the one asked for."""

import argparse
import importlib
import os
import sys
from typing import NoReturn

from dshgate import __version__
from dshgate.gateway import startup
from dshgate.gateway.cli import console
from dshgate.gateway.errors import BadUsage, GatewayError

# A command's module has a docstring (its help, with examples), `configure(parser)` and `run(args) -> int`.
# One that takes --json also has JSON_ON_FAILURE: its output's keys, with their empty values.
COMMANDS = {
    "init": "start a policy, with a workspace and an example plugin",
    "scan": "list the plugins and skills in dsh's profiles",
    "add": "add a plugin to the policy and pin it",
    "remove": "take a plugin out of the policy",
    "pin": "pin the plugins that are not pinned",
    "update": "show what changed in a plugin, then pin it",
    "check": "verify the deployment and print what each plugin can touch",
    "list": "list the plugins and their permitted tools",
    "show": "print one plugin's rows, schemas and home",
    "logs": "print a plugin's output",
    "call": "call a tool in its sandbox",
    "command": "list or run the plugins' slash commands",
    "hooks": "show what the hook plugins decide about a host's call",
    "serve": "serve the tools over MCP on stdio",
    "bundle": "build the HologramAgent plugin",
    "learn": "turn a plugin's recorded denials into the least grants",
    "audit": "read or verify the audit log",
    "keygen": "make a signing key pair",
    "sign": "sign the policy and the lock",
    "approve": "let a waiting call or dynamic plugin run",
    "reject": "refuse a waiting call or dynamic plugin",
    "doctor": "build a real jail and name the cure for what is missing",
    "gc": "drop the store entries that nothing uses",
    "schema": "print the policy's JSON Schema, for editors",
}
_EXAMPLES = """examples:
  dshgate init
  dshgate add ./plugins/dsh-notes
  dshgate call notes_add '{"text": "hello"}'
  dshgate learn dsh-notes

Run `dshgate COMMAND --help` for a command's options."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadUsage(f"{message}\nSee `{self.prog} --help`.")


def _parser(prog: str, description: str | None, epilog: str | None = None) -> _Parser:
    parser = _Parser(prog, None, description, epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--policy", metavar="FILE", help="default: $DSHGATE_POLICY, then ./dshgate.yaml")
    return parser


def _choose_command(argv: list[str]) -> argparse.Namespace:
    listing = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
    parser = _parser("dshgate", f"Run dsh plugins pinned and sandboxed.\n\ncommands:\n{listing}", _EXAMPLES)
    parser.add_argument("--version", action="version", version=f"dshgate {__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=COMMANDS, help="one of the above")
    parser.add_argument("rest", metavar="...", nargs=argparse.REMAINDER, help="its arguments")
    return parser.parse_args(argv or ["--help"])


def run(argv: list[str]) -> int:
    module = None
    try:
        chosen = _choose_command(argv)
        with startup.loading():
            module = importlib.import_module(f"dshgate.gateway.cli.commands.{chosen.command}")
        parser = _parser(f"dshgate {chosen.command}", module.__doc__)
        if hasattr(module, "JSON_ON_FAILURE"):
            parser.add_argument("--json", action="store_true", help="print JSON, on failure too")
        module.configure(parser)
        args = parser.parse_intermixed_args(chosen.rest, argparse.Namespace(policy=chosen.policy))
        status: int = module.run(args)
        return status
    except BrokenPipeError:
        raise
    except (GatewayError, OSError) as error:
        console.warn(f"dshgate: {error}")
        if "--json" in argv and (empty := getattr(module, "JSON_ON_FAILURE", None)):
            message = {key: str(error) for key in ("text", "reason") if key in empty}
            console.print_json(empty | message | {"error": str(error)})
        return error.status if isinstance(error, GatewayError) else BadUsage.status


def main() -> NoReturn:
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os._exit(141)  # the reader left; a normal exit would try to flush again
    startup.leave(status)
