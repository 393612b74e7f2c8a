"""What a plugin registers that has no effect, with the policy lines that would give it one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dshgate.gateway.manage.naming import ruled_names, suggested_prefix
from dshgate.gateway.text import visible
from dshgate.gateway.trust.lock import Pin
from dshgate.policy.cures import policy_lines
from dshgate.policy.decisions import matches, name_problem, rule_for
from dshgate.policy.models import PluginRules
from dshgate.policy.values import did_you_mean

_POWERS = {
    "deny": {"guard", "tools/pre-execute", "tools/execute"},
    "rewrite": {"tools/execute", "tools/post-execute"},
}
_PRE_STEP = "agent/pre-step"
_EVENTS = {"session/event", "agent/status", _PRE_STEP}


@dataclass(frozen=True)
class Finding:
    text: str
    keys: dict[str, Any] = field(default_factory=dict)

    def explained(self, plugin: str) -> str:
        cure = "".join(f"\n    {line}" for line in policy_lines(plugin, self.keys).splitlines())
        return f"{plugin}: {visible(self.text)}" + (cure and f". To change that:{cure}")


def findings(name: str, rules: PluginRules, pin: Pin) -> list[Finding]:
    found = [*_tools(name, rules, pin), *_hooks(rules, pin), *_host(rules, pin)]
    if missing := [need for need in pin.needs if need not in (each.source for each in rules.packages)]:
        found.append(Finding(f"it is of no use without {', '.join(missing)}", {"with": missing}))
    return found + [Finding(note) for note in pin.notes]


def _tools(name: str, rules: PluginRules, pin: Pin) -> Iterator[Finding]:
    tools = {tool.name: tool for tool in pin.tools}
    names = dict.fromkeys(ruled_names(pin))
    if unruled := [tool for tool in names if tool not in rules.tools and not matches(rules.tools, tool)]:
        text = f"no rule matches {', '.join(unruled)}, so calls are denied"
        yield Finding(text, {"tools": dict.fromkeys(unruled, "allow")})
    for tool in tools:
        if rule_for(rules, tool).action != "deny" and (problem := name_problem(rules.prefix + tool)):
            prefix = suggested_prefix(name)
            cure = {} if name_problem(prefix + tool) else {"prefix": prefix}
            yield Finding(f"{rules.prefix}{tool} is not offered: {problem}", cure)
    for pattern, rule in rules.tools.items():
        ruled = [pattern] if pattern in names else [tool for tool in names if matches([pattern], tool)]
        if not ruled and pattern != "*":
            yield Finding(f"the rule for {pattern} matches none of its tools{did_you_mean(pattern, names)}")
        declared = {
            each for tool in tools.keys() & ruled for each in tools[tool].parameters.get("properties", ())
        }
        for argument in rule.args.keys() - declared if tools.keys() & ruled else ():
            text = f"the rule for {pattern} limits `{argument}`, which is not a declared argument"
            yield Finding(text + did_you_mean(argument, declared))


def _hooks(rules: PluginRules, pin: Pin) -> Iterator[Finding]:
    usable = [power for power, hooks in _POWERS.items() if hooks.intersection(pin.hooks)]
    lacking = [power for power in usable if power not in rules.hooks.may]
    if pin.hooks and not rules.hooks.tools:
        keys = {"tools": ["*"]} | ({"may": usable} if usable else {})
        yield Finding(f"its hooks ({', '.join(pin.hooks)}) see only its own calls", {"hooks": keys})
    elif lacking:
        yield Finding(f"its hooks may not {' or '.join(lacking)} other calls", {"hooks": {"may": usable}})
    elif rules.hooks.tools and not pin.hooks:
        yield Finding("it is granted `hooks`, but registers none")


def _host(rules: PluginRules, pin: Pin) -> Iterator[Finding]:
    wanted = {
        "prompt": (pin.prompt or _PRE_STEP in pin.listeners, "its prompt text does not reach the model"),
        "skills": (pin.skills, "its skills are not handed over"),
        "events": (_EVENTS.intersection(pin.listeners), "its listeners do not see the conversation"),
    }
    if lacking := {grant: text for grant, (used, text) in wanted.items() if used and grant not in rules.host}:
        yield Finding("; ".join(lacking.values()), {"host": [*rules.host, *lacking]})
