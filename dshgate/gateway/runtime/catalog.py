"""Every tool name, and what stands behind it. Built from the policy and the lock alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dshgate.gateway.errors import Refused
from dshgate.gateway.runtime.messages import Tool
from dshgate.gateway.runtime.supervisor import Plugin
from dshgate.policy.decisions import ArgumentCheck, RateLimiter, name_problem, rule_for
from dshgate.policy.models import ToolRule

_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}}


@dataclass(eq=False)
class Entry:
    tool: Tool
    own_name: str  # without the prefix
    plugin: Plugin
    rule: ToolRule
    limiter: RateLimiter | None

    @property
    def is_command(self) -> bool:
        return self.own_name.startswith("/")

    @property
    def is_offered(self) -> bool:
        return self.rule.action != "deny" and not self.plugin.fault

    @cached_property
    def check(self) -> ArgumentCheck:
        try:
            return ArgumentCheck(self.tool.parameters, self.rule.args)
        except ValueError as error:
            raise Refused(f"{self.tool.name} cannot be called: its schema is unusable: {error}") from None


class Catalog:
    """The first plugin in the policy that is permitted a name keeps it, even while it cannot run.

    Slash commands take the path of a tool call, so they are here too, as "/NAME".
    """

    def __init__(self, plugins: Iterable[Plugin], previous: "Catalog | None" = None) -> None:
        self.entries: dict[str, Entry] = {}
        self.left_out: dict[str, list[str]] = {}  # for each plugin, in words
        self._limiters = {name: entry.limiter for name, entry in previous.entries.items()} if previous else {}
        for plugin in plugins:
            prefix = plugin.rules.prefix
            for tool in plugin.pin.tools if plugin.pin else ():
                name = prefix + tool.name
                self._add(plugin, name, tool.name, tool.description, tool.parameters, name_problem(name))
            for command in plugin.pin.commands if plugin.pin else ():
                self._add(plugin, f"/{prefix}{command.name}", f"/{command.name}", command.description, _INPUT)

    def offered(self, commands: bool = False) -> list[Tool]:
        entries = (entry for entry in self.entries.values() if entry.is_command == commands)
        return [entry.tool for entry in entries if entry.is_offered]

    def _add(
        self,
        plugin: Plugin,
        name: str,
        own_name: str,
        description: str,
        schema: Any,
        problem: str | None = None,
    ) -> None:
        rule = rule_for(plugin.rules, own_name)
        if problem := problem or self._taken(name):
            if rule.action != "deny":
                self.left_out.setdefault(plugin.name, []).append(f"{name!a} is left out: {problem}")
            return
        limiter = self._limiters.get(name)  # an edit elsewhere in the policy does not reset a count
        if not limiter or limiter.rate != rule.rate:
            limiter = RateLimiter(rule.rate) if rule.rate else None
        tool = Tool(name, plugin.name, description, schema, rule.timeout or plugin.rules.limits.timeout)
        self.entries[name] = Entry(tool, own_name, plugin, rule, limiter)

    def _taken(self, name: str) -> str | None:
        holder = self.entries.get(name)
        if holder and holder.rule.action != "deny":
            return f"the plugin {holder.plugin.name} has that name; give one of them a `prefix`"
        return None
