"""Putting a plugin into the policy, and taking one out."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import BadUsage, LaunchFailed, Refused
from dshgate.gateway.manage import history, pinning
from dshgate.gateway.manage.change import Change, rules_of
from dshgate.gateway.manage.naming import NameClash, ToolNames, ruled_names
from dshgate.gateway.packages.sources import default_name, is_remote
from dshgate.gateway.runtime.probe import NotAPlugin
from dshgate.gateway.runtime.traces import delete_traces
from dshgate.gateway.trust.lock import Pin, PinnedPackage
from dshgate.policy.document import BadYaml, inline, read_document
from dshgate.policy.models import Grants, Package

_CURES = {  # by a word of the failure
    "`with`": "Give such a package with --with, as in --with npm:NAME.",
    "config": """Give its config with --config '{"key": "value"}'.""",
}
_GRANTS_CURE = (
    "If it needs a grant just to load, give that with --grant, as in --grant 'env: {MODE: local}'. If it "
    "needs the network or a secret's value, write its entry by hand and run `dshgate pin --with-grants`."
)


@dataclass(frozen=True)
class Newcomer:
    """What the deployer says about a plugin to add."""

    package: Package
    name: str | None = None
    prefix: str | None = None
    config: dict[str, Any] | None = None
    beside: list[Package] = field(default_factory=list)
    grants: list[str] = field(default_factory=list)  # each a piece of YAML


def _refuse_taken(change: Change, name: str | None) -> None:
    if name in change.deployment.policy.plugins:
        raise BadUsage(
            f"the policy already has a plugin named {name}; "
            f"run `dshgate update {name}` to take new code, or choose another name with --name"
        )


def _entry(newcomer: Newcomer, stored: PinnedPackage) -> dict[str, Any]:
    config = newcomer.config
    if isinstance(inherited := stored.origin.get("config"), dict):
        config = inherited | (config or {})
    entry = {
        "source": newcomer.package.source,
        "sha256": newcomer.package.sha256,
        "with": [each.model_dump() if each.sha256 else each.source for each in newcomer.beside] or None,
        "config": config,
        "rows": stored.origin.get("rows"),
        "prefix": newcomer.prefix,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _grants(text: str) -> dict[str, Any]:
    try:
        keys = read_document(text)[0].value
    except BadYaml as error:
        raise BadUsage(f"--grant: {error}") from None
    if not isinstance(keys, dict) or not keys.keys() <= Grants.model_fields.keys():
        known = ", ".join(Grants.model_fields)
        raise BadUsage(f"--grant takes lines of a policy, like 'exec: git', with the keys {known}")
    return keys


async def _load(change: Change, name: str, stored: list[PinnedPackage]) -> Pin:
    packages = await pinning.fetch_all(change, rules_of(change.deployment, name), stored)
    try:
        return await pinning.describe(change, name, packages, None)
    except NotAPlugin:
        raise
    except pinning.NeedsGrants as error:
        option = f"--grant {shlex.quote(inline(error.keys))}"
        raise LaunchFailed(
            f"{error.cause}\nTo grant what it was denied, repeat this with: {option}"
        ) from None
    except LaunchFailed as error:
        cure = next((cure for word, cure in _CURES.items() if word in str(error).lower()), _GRANTS_CURE)
        raise LaunchFailed(f"{error}\n{cure}") from None


async def add_plugin(change: Change, newcomer: Newcomer) -> str:
    """Pins it and allows its tools by name. Returns the name that it was given."""
    _refuse_taken(change, newcomer.name)
    pinning.vouch(change)
    change.progress(f"storing {newcomer.package.source}")
    stored = await pinning.fetch(change, newcomer.package)
    _refuse_taken(change, name := newcomer.name or default_name(stored))
    beside = [await pinning.fetch(change, each) for each in newcomer.beside if is_remote(each.source)]
    change.pins.pop(name, None)
    with change.editing() as text:
        text.put(("plugins", name), _entry(newcomer, stored))
        for grants in newcomer.grants:
            text.extend(("plugins", name), _grants(grants))
    if rules_of(change.deployment, name).secrets and not is_remote(stored.source):
        stored = await pinning.fetch(change, newcomer.package)  # without the files that they name
    pin = await _load(change, name, [stored, *beside])
    if missing := [need for need in pin.needs if all(need != each.source for each in pin.packages)]:
        with change.editing() as text:
            text.extend(("plugins", name), {"with": missing})
        pin = await _load(change, name, [stored, *beside])
    if allowed := ruled_names(pin):
        with change.editing() as text:
            text.put(("plugins", name, "tools"), dict.fromkeys(allowed, "allow"))
    try:
        ToolNames(change.deployment).claim(name, pin)
    except NameClash as clash:
        raise Refused(f"{name}: {clash.cause}; add it with --prefix {clash.prefix}") from None
    change.pin(name, pin, "add")
    history.forget(change.state, change.path, name)
    change.commit()
    return name


def remove_plugin(change: Change, name: str, purge: bool) -> Path | None:
    """Returns its home, if one is left. A home can still be purged after its plugin is gone."""
    home = change.state.home(change.path, name)
    homes = os.listdir(change.state.of_policy(change.path, "homes"))
    if name in change.deployment.policy.plugins or not (purge and name in homes):
        rules_of(change.deployment, name)
        with change.editing() as text:
            text.drop(("plugins", name))
        change.audit("remove", plugin=name)
        change.commit()
        history.forget(change.state, change.path, name)
    if purge:
        delete_traces(change.state, change.path, name)
    return home if home.exists() else None
