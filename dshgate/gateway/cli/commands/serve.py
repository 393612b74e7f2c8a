"""Serve the permitted tools to an MCP host, over stdin and stdout.

The host starts this command itself. Edits to the policy and the lock take effect while it runs.

example, in a host's list of MCP servers:
  {"mcpServers": {"dshgate": {"command": "dshgate", "args": ["serve", "--policy", "/srv/dshgate.yaml"]}}}
"""

import argparse
from contextlib import closing
from pathlib import Path

import uvloop

from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.hosts.mcp.server import Server
from dshgate.gateway.hosts.mcp.stdio import Stdio
from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.state import State
from dshgate.sandbox_node.jail import process


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no option of its own."""


def run(args: argparse.Namespace) -> int:
    process.launcher()  # so that the first call does not wait for it
    uvloop.run(_serve(policy_path(args)))
    return 0


async def _serve(policy: Path) -> None:
    with closing(Stdio()) as stdio:
        async with Gateway(policy, State.from_environment(), serving=True) as gateway:
            await Server(gateway, stdio).serve()
