"""What the policy says about one call."""

import re
from collections import deque
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from dshgate.policy.models import PluginRules, Rate, ToolRule
from dshgate.policy.schemas import first_problem, strict_validator, tool_validator

MAX_TOOL_NAME = 64 - len("dsh_")  # model providers take 64 characters, and HA puts this before each
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_RESERVED = ("dshgate_", "cordis_")
_NO_MATCH = ToolRule.model_construct(action="deny")
_STRICTEST_FIRST = ("deny", "ask", "allow")


def spelling_problem(name: str) -> str | None:
    """Why no host could take this name, whatever is put before it."""
    if not _TOOL_NAME.fullmatch(name):
        return "a tool's name may hold only A-Z, a-z, 0-9, _ and -"
    if len(name) > MAX_TOOL_NAME:
        return f"a tool's name, with its prefix, may be at most {MAX_TOOL_NAME} characters"
    return None


def name_problem(exposed_name: str) -> str | None:
    """Why a plugin's tool cannot be offered under this name, prefix included."""
    if exposed_name.lower().startswith(_RESERVED):
        return "names that start with dshgate_ or cordis_ are the gateway's own"
    return spelling_problem(exposed_name)


def matches(patterns: Iterable[str], name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def rule_for(rules: PluginRules, tool: str) -> ToolRule:
    """An exact name beats a glob. Among globs the strictest of each part wins, so order never matters."""
    if (exact := rules.tools.get(tool)) is not None:
        return exact
    found = [rule for pattern, rule in rules.tools.items() if fnmatchcase(tool, pattern)]
    if len(found) <= 1:
        return found[0] if found else _NO_MATCH
    args: dict[str, Any] = {}
    for rule in found:
        args |= {name: {"allOf": [args[name], s]} if name in args else s for name, s in rule.args.items()}
    rates = [rule.rate for rule in found if rule.rate]
    return ToolRule.model_construct(
        action=min((rule.action for rule in found), key=_STRICTEST_FIRST.index),
        args=args,
        rate=min(rates, key=lambda rate: (rate.count / rate.seconds, rate.count), default=None),
        timeout=min((rule.timeout for rule in found if rule.timeout), default=None),
    )


class RateLimiter:
    """A sliding window: no span of the rate's length ever holds more than its count."""

    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self._expiries: deque[float] = deque()

    def admit(self, now: float) -> float:
        """0 if the call is admitted, and counted; else the seconds until one would be."""
        while self._expiries and self._expiries[0] <= now:
            self._expiries.popleft()
        if len(self._expiries) >= self.rate.count:
            return self._expiries[0] - now
        self._expiries.append(now + self.rate.seconds)
        return 0


class ArgumentCheck:
    """A tool's own schema and the policy's, compiled once. Raises ValueError if one is unusable."""

    def __init__(self, parameters: dict[str, Any], args: dict[str, Any]) -> None:
        self._tool = tool_validator(parameters)
        self._policy = {name: strict_validator(schema) for name, schema in args.items()}

    def against_tool(self, arguments: Any) -> str | None:
        return first_problem(self._tool, arguments)

    def against_policy(self, arguments: Any) -> str | None:
        for name, validator in self._policy.items():
            if name in arguments and (problem := first_problem(validator, arguments[name], name)):
                return problem
        return None
