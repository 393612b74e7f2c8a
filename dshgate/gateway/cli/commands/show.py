"""Print what one plugin registered when it was pinned: its rows, settings and schemas, and its home.

A row's id is what `rows:` takes, and a settings namespace is what `settings:` takes.

examples:
  dshgate show notes
"""

import argparse
from typing import Any

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.errors import Refused
from dshgate.gateway.manage.change import rules_of
from dshgate.gateway.manage.findings import findings
from dshgate.gateway.packages.store import Store
from dshgate.gateway.runtime.deployment import read_deployment
from dshgate.gateway.state import State
from dshgate.gateway.trust.lock import Pin, stale_reason
from dshgate.policy.decisions import rule_for
from dshgate.policy.document import block
from dshgate.policy.models import PluginRules

_ROW_KEYS = ("name", "disabled", "config")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")


def _registered(rules: PluginRules, pin: Pin, store: Store) -> dict[str, Any]:
    packages = {
        each.source: {"name": each.name, "version": each.version}
        | ({"sha256": each.sha256, "code": str(store.path(each.sha256))} if each.sha256 else {})
        for each in pin.packages
    }
    tools = {
        rules.prefix + tool.name: {
            "policy": rule_for(rules, tool.name).action,
            "description": tool.description,
            "parameters": tool.parameters,
        }
        for tool in pin.tools
    }
    return {
        "packages": packages,
        "rows": {str(row.get("id")): {key: row.get(key) for key in _ROW_KEYS} for row in pin.rows},
        "settings": pin.settings,
        "tools": tools,
        "commands": {command.name: command.description for command in pin.commands},
        "skills": {skill.name: skill.description for skill in pin.skills},
        "hooks": pin.hooks,
        "listeners": pin.listeners,
        "prompt": pin.prompt,
    }


def run(args: argparse.Namespace) -> int:
    name, state = args.name, State.from_environment()
    deployment = read_deployment(policy_path(args), state)
    rules, pin = rules_of(deployment, name), deployment.lock.plugins.get(name)
    shown = {"home": str(state.home(deployment.path, name)), "log": str(state.log(deployment.path, name))}
    shown |= _registered(rules, pin, Store(state)) if pin else {}
    console.say(block({key: value for key, value in shown.items() if value}))
    if reason := stale_reason(pin, rules):
        raise Refused(f"{name}: {reason}")
    for finding in findings(name, rules, pin) if pin else ():
        console.warn(finding.explained(name))
    return 0
