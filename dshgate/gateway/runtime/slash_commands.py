"""Plugins' slash commands. They take the path of a tool call, and `tools:` permits them as "/NAME"."""

from collections.abc import Iterable

from dshgate.gateway.runtime.catalog import Entry
from dshgate.gateway.runtime.messages import Tool
from dshgate.gateway.runtime.supervisor import Plugin
from dshgate.policy.decisions import RateLimiter, rule_for

_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}}


def command_entries(plugins: Iterable[Plugin]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for plugin in plugins:
        for command in plugin.pin.commands if plugin.pin else ():
            name, rule = plugin.rules.prefix + command.name, rule_for(plugin.rules, f"/{command.name}")
            if name not in entries or entries[name].rule.action == "deny":
                timeout = rule.timeout or plugin.rules.limits.timeout
                tool = Tool(name, plugin.name, command.description, _PARAMETERS, timeout)
                limiter = RateLimiter(rule.rate) if rule.rate else None
                entries[name] = Entry(tool, f"/{command.name}", plugin, rule, limiter)
    return entries
