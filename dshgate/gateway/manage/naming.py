"""Keeps one plugin's tool from taking the name of another's."""

import re

from dshgate.gateway.errors import Refused
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.trust.lock import Pin
from dshgate.policy.cures import policy_lines
from dshgate.policy.decisions import rule_for
from dshgate.policy.models import PluginRules


class NameClash(Refused):
    def __init__(self, plugin: str, tool: str, owner: str) -> None:
        self.prefix = suggested_prefix(plugin)
        self.cause = f"its tool {tool} has the name of a tool of {owner}"
        cure = policy_lines(plugin, {"prefix": self.prefix}).rstrip()
        super().__init__(f"{self.cause}; deny one of the two, or set a prefix:\n{cure}")


def suggested_prefix(plugin: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", plugin.removeprefix("dsh-")).strip("_")[:16]
    return f"{stem}_" if stem and not stem.lower().startswith(("dshgate", "cordis")) else "my_"


def ruled_names(pin: Pin) -> list[str]:
    """Its tools and its slash commands, as `tools:` names them."""
    return [tool.name for tool in pin.tools] + [f"/{command.name}" for command in pin.commands]


def permitted_tools(rules: PluginRules, pin: Pin) -> list[str]:
    """Under the names that a host sees."""
    return [rules.prefix + tool.name for tool in pin.tools if rule_for(rules, tool.name).action != "deny"]


class ToolNames:
    """Who has each name. It starts from what the lock holds, so a newcomer is the one to give way."""

    def __init__(self, deployment: Deployment) -> None:
        self._plugins = deployment.policy.plugins
        self._owners: dict[str, str] = {}
        for name, rules in self._plugins.items():
            if pin := deployment.lock.plugins.get(name):
                for tool in permitted_tools(rules, pin):
                    self._owners.setdefault(tool, name)

    def claim(self, plugin: str, pin: Pin) -> None:
        tools = permitted_tools(self._plugins[plugin], pin)
        for tool in tools:
            if (owner := self._owners.get(tool, plugin)) != plugin:
                raise NameClash(plugin, tool, owner)
        self._owners |= dict.fromkeys(tools, plugin)
