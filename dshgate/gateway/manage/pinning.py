"""From a plugin's rules to its pin: store its code, load it in a throwaway sandbox, keep what it said."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import ValidationError

from dshgate.gateway.errors import BadUsage, GatewayError, LaunchFailed, Refused
from dshgate.gateway.manage.change import Change, rules_of
from dshgate.gateway.manage.naming import ToolNames
from dshgate.gateway.manage.privacy import private_paths
from dshgate.gateway.packages import sources
from dshgate.gateway.runtime import probe
from dshgate.gateway.runtime.deployment import Deployment, open_deployment
from dshgate.gateway.trust.lock import Manifest, Pin, PinnedPackage, setup_digest, stale_reason
from dshgate.gateway.trust.records import record_policy
from dshgate.policy.cures import policy_lines
from dshgate.policy.models import Package, PluginRules

AT_ONCE = 4  # plugins being pinned
PROFILE_PATCH = ("config", "rows")  # in a package's origin, for `add` to copy
MOST_DENIALS = 100  # kept from one load
_CURABLE_IN_A_REHEARSAL = ("read", "write", "exec")


class NeedsGrants(LaunchFailed):
    """It failed to load after denials. `keys` are what `learn` would propose for them."""

    def __init__(self, plugin: str, cause: str, keys: dict[str, Any]) -> None:
        self.cause, self.keys = cause, keys
        super().__init__(
            f"{cause}\nIt was denied what this would grant:\n{policy_lines(plugin, keys).rstrip()}"
        )


@dataclass(frozen=True)
class Outcome:
    """What `pin` did about one plugin."""

    name: str
    done: str = ""
    error: GatewayError | None = None


def vouch(change: Change, *, with_grants: bool = False) -> None:
    """Comes before any plugin code runs. Grants are given only as far as a launch would give them."""
    record_policy(change.state, change.path, change.deployment.policy)
    if with_grants:
        open_deployment(change.path, change.state)


async def fetch(change: Change, package: Package, pinned: PinnedPackage | None = None) -> PinnedPackage:
    """Put the package in the store; with `pinned`, only those very bytes."""
    policy = change.deployment.policy
    stored = await asyncio.to_thread(
        sources.acquire,
        package.source,
        change.store,
        base=change.path.parent,
        remote=policy.remote,
        egress=policy.egress,
        private=private_paths(change.deployment),
        sha256=package.sha256,
        pinned=pinned,
        progress=change.progress,
    )
    return (pinned or stored).model_copy(update={"source_sha256": package.sha256 or ""})


async def fetch_all(change: Change, rules: PluginRules, kept: Sequence[PinnedPackage]) -> list[PinnedPackage]:
    """The source and `with`, each from `kept` if it is there, else as it now stands."""
    return [
        await fetch(change, package, next((each for each in kept if each.is_from(package)), None))
        for package in rules.packages
    ]


async def describe(
    change: Change, name: str, packages: Sequence[PinnedPackage], old: Pin | None, with_grants: bool = False
) -> Pin:
    """The pin of these packages. It loads them only if `old` does not already describe them."""
    rules = rules_of(change.deployment, name)
    packages = tuple(map(_without_profile_patch, packages))
    if old and not with_grants and code_of(old.packages) == code_of(packages):
        moved = old.model_copy(update={"packages": packages})
        if not stale_reason(moved, rules):
            return moved
    change.progress(f"loading {name} in a sandbox")
    reply = await _load(change.deployment, name, packages, with_grants)
    try:
        manifest = Manifest.model_validate(reply)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise LaunchFailed(f"what {name} registers cannot be pinned: {cause}") from None
    manifest = _portable(manifest, change.deployment)
    if old and old.with_grants and not with_grants:
        note = "It was last pinned with its grants; if tools are missing, run `dshgate pin --with-grants`."
        manifest = manifest.model_copy(update={"notes": (*manifest.notes, note)})
    return Pin.of(manifest, packages, setup=setup_digest(rules), with_grants=with_grants)


async def _load(
    deployment: Deployment, name: str, packages: Sequence[PinnedPackage], with_grants: bool
) -> dict[str, Any]:
    rules, denials = rules_of(deployment, name), dict[tuple[str, str], None]()

    def denied(kind: str, target: str) -> None:
        if len(denials) < MOST_DENIALS and (with_grants or kind in _CURABLE_IN_A_REHEARSAL):
            denials[kind, target] = None

    try:
        return await probe.describe(deployment, name, rules, packages, with_grants=with_grants, denied=denied)
    except probe.NotAPlugin:
        raise
    except LaunchFailed as error:
        from dshgate.gateway.manage.lessons import Learner

        if keys := Learner(deployment, name).learn(denials).keys:
            raise NeedsGrants(name, str(error), keys) from None
        raise


def code_of(packages: Iterable[PinnedPackage]) -> list[tuple[str, ...]]:
    return [(package.sha256,) if package.sha256 else (package.name, package.version) for package in packages]


def _without_profile_patch(package: PinnedPackage) -> PinnedPackage:
    origin = {key: value for key, value in package.origin.items() if key not in PROFILE_PATCH}
    return package.model_copy(update={"origin": origin})


def _portable(manifest: Manifest, deployment: Deployment) -> Manifest:
    """Rows, settings and notes are only shown, so this machine's folders can be taken out of them."""
    folders = {deployment.policy.workspace: b"<workspace>", deployment.path.parent: b"<policy folder>"}
    shown: dict[str, Any] = {}
    for key in ("rows", "settings", "notes"):
        text = orjson.dumps(value := getattr(manifest, key))
        for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
            if len(folder.parts) > 1:
                text = text.replace(orjson.dumps(str(folder))[1:-1], folders[folder])
        shown[key] = type(value)(orjson.loads(text))
    return manifest.model_copy(update=shown)


async def _kept_or_first_pin(change: Change, name: str, with_grants: bool) -> Pin:
    rules, old = rules_of(change.deployment, name), change.pins.get(name)
    change.progress(f"storing {name}")
    packages = await fetch_all(change, rules, old.packages if old else ())
    if old and old.packages and code_of(packages[:1]) != code_of(old.packages[:1]):
        raise Refused(
            f"its source now holds other code than is pinned, and `pin` never replaces pinned code; "
            f"review it with `dshgate update {name} --dry-run`, then take it with `dshgate update {name}`"
        )
    return await describe(change, name, packages, old, with_grants)


def _in_store(change: Change, pin: Pin) -> bool:
    return all(change.store.is_intact(package.sha256) for package in pin.packages if package.sha256)


async def pin_plugins(change: Change, names: Sequence[str], with_grants: bool) -> list[Outcome]:
    """Several load at once, but they claim their tools' names in the policy's order."""
    for name in names:
        rules_of(change.deployment, name)
    vouch(change, with_grants=with_grants)
    taken, room = ToolNames(change.deployment), asyncio.Semaphore(AT_ONCE)

    async def pin_one(name: str, ahead: asyncio.Task[Outcome] | None) -> Outcome:
        old = change.pins.get(name)
        try:
            with change.store.transaction():
                async with room:
                    stored = bool(old and _in_store(change, old))
                    pin = await _kept_or_first_pin(change, name, with_grants)
                if ahead:
                    await ahead
                taken.claim(name, pin)
        except (GatewayError, OSError) as error:
            if ahead:
                await ahead
            return Outcome(name, error=error if isinstance(error, GatewayError) else BadUsage(str(error)))
        change.pin(name, pin, "pin")
        return Outcome(
            name, "pinned" if pin != old else "already pinned" if stored else "restored to the store"
        )

    tasks: list[asyncio.Task[Outcome]] = []
    for name in dict.fromkeys(names or change.deployment.policy.plugins):
        tasks.append(asyncio.create_task(pin_one(name, tasks[-1] if tasks else None)))
    outcomes = await asyncio.gather(*tasks)
    change.commit()
    return outcomes
