"""The policy lines that would allow what was denied."""

import re
from typing import Any

from dshgate.policy.document import block
from dshgate.policy.hosts import Endpoint, HostGrant

_MAX_TARGET = 4096


def grant_keys(kind: str, target: str) -> dict[str, Any]:
    """The keys of a plugin's entry that would allow it; empty if none can."""
    if kind in ("prompt", "skills", "events", "vault"):
        return {"host": [kind]}
    if not target or len(target) > _MAX_TARGET or not target.isprintable():
        return {}
    match kind:
        case "read" | "write" if target.startswith("/"):
            return {"files": {kind: [target]}}
        case "host" | "listen":
            return _address_keys(kind, target)
        case "exec" if "/" in target or re.fullmatch(r"[^\s*?,]+", target):
            return {"exec": [target]}
        case "env" if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", target):
            return {"env": {target: "VALUE"}}
        case "tool":
            return {"tools": {target: "allow"}}
        case "hook":
            return {"hooks": {"tools": [target], "may": ["deny"]}}
    return {}


def _address_keys(kind: str, target: str) -> dict[str, Any]:
    try:
        if kind == "listen":
            return {"listen": [str(Endpoint.parse(target))]}
        grant = HostGrant.parse(target)
    except ValueError:
        return {}
    # The plugin chose this text: it must name one host, and never read as a wildcard or as `public`.
    return {} if grant.exact is None else {"network": [str(grant)]}


def policy_lines(plugin: str, keys: dict[str, Any]) -> str:
    """These keys as they stand in a policy, under the plugin's name. A dynamic plugin's starts with @."""
    entry = {"dynamic": keys} if plugin.startswith("@") else {"plugins": {plugin: keys}}
    return block(entry) + "\n" if keys else ""


def grant_for(plugin: str, kind: str, target: str) -> str:
    return policy_lines(plugin, grant_keys(kind, target))
