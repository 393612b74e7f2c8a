"""What state the plugins are in, for `list` and for the model."""

from collections.abc import Callable
from typing import Any

from dshgate.gateway.runtime.catalog import Catalog
from dshgate.gateway.runtime.messages import Caller, CallResult, OwnTool, PluginStatus, Tool
from dshgate.gateway.runtime.supervisor import Plugin
from dshgate.gateway.text import visible
from dshgate.gateway.trust.lock import stale_reason

STATUS_TOOL = Tool(
    "dshgate_status",
    "",
    "Show the sandboxed dsh plugins: their state, their tools, and what was recently denied them, with the"
    " policy lines that the deployer could add. It changes nothing.",
    {"type": "object", "properties": {}},
    10.0,
)


def status_of(plugin: Plugin, catalog: Catalog) -> PluginStatus:
    if fault := plugin.fault:
        state = "unpinned" if stale_reason(plugin.pin, plugin.rules) else "failed"
        return PluginStatus(plugin.name, state, str(fault).partition("cannot run: ")[2], fault.status)
    reason = "; ".join(filter(None, [plugin.trouble, *catalog.left_out.get(plugin.name, ())]))
    return PluginStatus(plugin.name, "running" if plugin.running else "ready", reason)


def report(plugins: list[Plugin], catalog: Catalog, stale_policy: str) -> str:
    lines = [f"The last edit was not taken, and the policy before it is in force: {stale_policy}"] * bool(
        stale_policy
    )
    offered: dict[str, list[str]] = {}
    for entry in catalog.entries.values():
        if entry.is_offered:
            offered.setdefault(entry.plugin.name, []).append(entry.tool.name)
    for plugin in plugins:
        status = status_of(plugin, catalog)
        lines.append(f"{status.name}: {status.state}" + (f" ({status.reason})" if status.reason else ""))
        lines.append(f"  tools: {', '.join(offered.get(plugin.name, ['none']))}")
        lines += [f"  {line}" for line in CallResult([], denials=plugin.denials).advice.splitlines()]
    return visible("\n".join(lines), keep="\n") or "The policy has no plugins."


def status_tool(current_report: Callable[[], str]) -> OwnTool:
    async def run(_arguments: dict[str, Any], _caller: Caller) -> CallResult:
        return CallResult.of_text(current_report())

    return OwnTool(STATUS_TOOL, run)
