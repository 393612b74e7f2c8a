"""Replacing a plugin's pinned code, and going back."""

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.manage import history, pinning
from dshgate.gateway.manage.change import Change, rules_of
from dshgate.gateway.manage.naming import ToolNames
from dshgate.gateway.trust.lock import Pin
from dshgate.gateway.trust.records import require_recorded
from dshgate.policy.models import Package


def current_pin(change: Change, name: str) -> Pin:
    rules_of(change.deployment, name)
    require_recorded(change.state, change.path)  # only `init`, `add` and `pin` vouch for a policy
    if not ((pin := change.pins.get(name)) and pin.packages):
        raise BadUsage(f"{name} is not pinned, so there is nothing to update; run `dshgate pin {name}`")
    return pin


def _point_at(change: Change, name: str, package: Package) -> None:
    rules = rules_of(change.deployment, name)
    with change.editing() as text:
        for key in ("source", "sha256"):
            if (value := getattr(package, key)) != getattr(rules, key):
                text.put(("plugins", name, key), value) if value else text.drop(("plugins", name, key))


def _claimed(change: Change, name: str, pin: Pin) -> Pin:
    ToolNames(change.deployment).claim(name, pin)
    return pin


async def next_pin(change: Change, name: str, package: Package | None, with_grants: bool) -> Pin:
    """Of the plugin's source as it now stands, or of `package`."""
    old = current_pin(change, name)
    pinning.vouch(change, with_grants=with_grants)
    if package:
        _point_at(change, name, package)
    change.progress(f"storing {name}")
    packages = await pinning.fetch_all(change, rules_of(change.deployment, name), ())
    return _claimed(change, name, await pinning.describe(change, name, packages, old, with_grants))


async def pin_before(change: Change, name: str) -> Pin:
    """The pin that the last update replaced, fitted to the plugin's config as it now is."""
    current_pin(change, name)
    if not (previous := history.previous_pin(change.state, change.path, name)):
        raise BadUsage(f"{name} has not been updated on this machine, so there is nothing to roll back to")
    pinning.vouch(change)
    main = previous.packages[0]
    _point_at(change, name, Package(source=main.source, sha256=main.source_sha256))
    packages = await pinning.fetch_all(change, rules_of(change.deployment, name), previous.packages)
    return _claimed(change, name, await pinning.describe(change, name, packages, previous))


def replace_pin(change: Change, name: str, pin: Pin, cause: str) -> None:
    old = current_pin(change, name)
    same_code = pinning.code_of(old.packages) == pinning.code_of(pin.packages)
    change.pin(name, pin, cause)
    change.commit([] if same_code else [history.as_previous(change.state, change.path, name, old)])
