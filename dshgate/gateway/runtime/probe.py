"""Throwaway sandboxes, for code that nobody has reviewed yet: to pin it, to scan it, to check its syntax."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.facilities import Facilities
from dshgate.gateway.runtime.logs import Log
from dshgate.gateway.runtime.sandbox import READY_SECONDS, Launch, Sandbox
from dshgate.gateway.runtime.sandbox import NotAPlugin as NotAPlugin
from dshgate.gateway.trust.lock import PinnedPackage
from dshgate.policy.models import PluginRules


@asynccontextmanager
async def throwaway(
    deployment: Deployment,
    name: str,
    rules: PluginRules,
    packages: Sequence[PinnedPackage] = (),
    with_grants: bool = False,
    code: str | None = None,
    denied: Callable[[str, str], None] = Launch.denied,
) -> AsyncIterator[Sandbox]:
    """Its home is new and is deleted afterwards. Without `with_grants` it has no network and no secret."""
    if not with_grants:
        rules = rules.model_copy(update={"network": (), "listen": ()})
    facilities = Facilities(deployment)
    try:
        with facilities.store.scratch() as folder:
            launch = Launch(
                name, rules, packages, Path(folder, "home"), Log(None), code, not with_grants, denied
            )
            sandbox = Sandbox(launch, facilities)
            await sandbox.open()
            try:
                yield sandbox
            finally:
                await sandbox.close()
    finally:
        await facilities.close()


async def describe(
    deployment: Deployment,
    name: str,
    rules: PluginRules,
    packages: Sequence[PinnedPackage],
    *,
    with_grants: bool = False,
    timeout: float = READY_SECONDS,
    denied: Callable[[str, str], None] = Launch.denied,
) -> dict[str, Any]:
    """What the plugin registers, as its sidecar tells it."""
    async with throwaway(deployment, name, rules, packages, with_grants, denied=denied) as sandbox:
        return await sandbox.load(True, timeout)


async def check_syntax(deployment: Deployment, code: str) -> None:
    """Raises CallFailed with the syntax error. Nothing runs."""
    async with throwaway(deployment, "syntax", PluginRules(source="dynamic:")) as sandbox:
        await sandbox.session.request(
            "syntax", {"code": code}, READY_SECONDS, "the syntax check took too long"
        )
