"""List the plugins with their state, and the tools that the policy permits. No plugin runs.

examples:
  dshgate list
  dshgate list --json | jq -r '.tools[].name'
"""

import argparse
import asyncio
from pathlib import Path

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.errors import Refused
from dshgate.gateway.manage.findings import findings
from dshgate.gateway.packages.store import Store
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.runtime.messages import PluginStatus, Tool
from dshgate.gateway.state import State
from dshgate.gateway.text import clipped, visible

JSON_ON_FAILURE: dict[str, object] = {"plugins": [], "tools": []}


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes only --json."""


def _verified(deployment: Deployment, status: PluginStatus) -> PluginStatus:
    """A gateway looks in the store only at a launch."""
    pin = deployment.lock.plugins.get(status.name)
    try:
        for package in pin.packages if pin and not status.status else ():
            if package.sha256:
                Store(deployment.state).verify(package.sha256)
    except Refused as error:
        return PluginStatus(status.name, "failed", str(error), error.status)
    return status


async def _survey(path: Path) -> tuple[Deployment, list[PluginStatus], list[Tool]]:
    async with Gateway(path, State.from_environment()) as gateway:
        statuses = [_verified(gateway.deployment, status) for status in gateway.statuses()]
        sound = {status.name for status in statuses if not status.status}
        return gateway.deployment, statuses, [tool for tool in gateway.tools() if tool.plugin in sound]


def _print(statuses: list[PluginStatus], tools: list[Tool]) -> None:
    width = max((len(tool.name) for tool in tools), default=0)
    lines = {s.name: [f"{s.name}: {s.state}" + (f" ({s.reason})" if s.reason else "")] for s in statuses}
    for tool in tools:
        about = visible(clipped(tool.description.strip().partition("\n")[0], 80))
        lines[tool.plugin].append(f"  {tool.name:{width}}  {about}".rstrip())
    for of_plugin in lines.values():
        console.say("\n".join(of_plugin))


def run(args: argparse.Namespace) -> int:
    deployment, statuses, tools = asyncio.run(_survey(policy_path(args)))
    if args.json:
        plugins = [{key: getattr(status, key) for key in ("name", "state", "reason")} for status in statuses]
        keys = ("name", "plugin", "description", "parameters")
        console.print_json({"plugins": plugins, "tools": [{k: getattr(t, k) for k in keys} for t in tools]})
    else:
        _print(statuses, tools)
    for name in (status.name for status in statuses if not status.status):
        if pin := deployment.lock.plugins.get(name):
            for finding in findings(name, deployment.policy.plugins[name], pin):
                console.warn(finding.explained(name))
    if not statuses:
        console.warn("The policy has no plugins yet; run `dshgate add SOURCE`.")
    return max((status.status for status in statuses), default=0)
