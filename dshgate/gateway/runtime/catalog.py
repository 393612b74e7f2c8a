"""Every tool name, and what stands behind it. Built from the policy and the lock alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from dshgate.gateway.errors import Refused
from dshgate.gateway.runtime.messages import Tool
from dshgate.gateway.runtime.supervisor import Plugin
from dshgate.policy.decisions import ArgumentCheck, RateLimiter, name_problem, rule_for
from dshgate.policy.models import ToolRule


@dataclass(eq=False)
class Entry:
    tool: Tool
    own_name: str  # without the prefix
    plugin: Plugin
    rule: ToolRule
    limiter: RateLimiter | None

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
    """The first plugin in the policy that is permitted a name keeps it, even while it cannot run."""

    def __init__(self, plugins: Iterable[Plugin], previous: "Catalog | None" = None) -> None:
        self.entries: dict[str, Entry] = {}
        self.left_out: dict[str, list[str]] = {}  # for each plugin, in words
        for plugin in plugins:
            for pinned in plugin.pin.tools if plugin.pin else ():
                name, rule = plugin.rules.prefix + pinned.name, rule_for(plugin.rules, pinned.name)
                if problem := name_problem(name) or self._taken(name):
                    if rule.action != "deny":
                        self.left_out.setdefault(plugin.name, []).append(f"{name!a} is left out: {problem}")
                    continue
                timeout = rule.timeout or plugin.rules.limits.timeout
                tool = Tool(name, plugin.name, pinned.description, pinned.parameters, timeout)
                self.entries[name] = Entry(tool, pinned.name, plugin, rule, _limiter(name, rule, previous))

    def _taken(self, name: str) -> str | None:
        holder = self.entries.get(name)
        if holder and holder.rule.action != "deny":
            return f"the plugin {holder.plugin.name} has that name; give one of them a `prefix`"
        return None


def _limiter(name: str, rule: ToolRule, previous: Catalog | None) -> RateLimiter | None:
    """An edit elsewhere in the policy does not reset a count."""
    before = previous.entries.get(name) if previous else None
    if before and before.limiter and before.limiter.rate == rule.rate:
        return before.limiter
    return RateLimiter(rule.rate) if rule.rate else None
