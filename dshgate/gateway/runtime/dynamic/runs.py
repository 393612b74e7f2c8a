"""Keeps one gateway's dynamic sandboxes in step with the catalog and with the deployer's consent."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from pydantic import Field, TypeAdapter

from dshgate.gateway.errors import GatewayError, LaunchFailed, Refused
from dshgate.gateway.jsonio import canonical
from dshgate.gateway.runtime.dynamic import attempts
from dshgate.gateway.runtime.dynamic.catalog import Active, Catalog, Contents, Package
from dshgate.gateway.runtime.dynamic.consent import Consent
from dshgate.gateway.runtime.dynamic.tools import START_SECONDS
from dshgate.gateway.runtime.supervisor import Facilities, Plugin
from dshgate.gateway.text import clipped, visible
from dshgate.gateway.trust.lock import Manifest, Pin
from dshgate.policy.decisions import name_problem
from dshgate.policy.models import Grants, HookGrant, PluginRules, ToolRule

POLL_SECONDS = 0.25
SETTLE_SECONDS = 5.0
MAX_TOOLS = 64  # of one package
MAX_MANIFEST = 256 << 10  # bytes
MAX_ERROR = 8000  # characters
_SERVICE_NAMES = TypeAdapter[list[str]](
    Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=MAX_TOOLS)]
)

Run = tuple[str, Package]  # its id, and what runs


class Runs:
    def __init__(
        self, facilities: Facilities, catalog: Catalog, consent: Consent, changed: Callable[[], None]
    ) -> None:
        self.plugins: dict[str, Plugin] = {}
        self._facilities, self._catalog, self._consent, self._changed = facilities, catalog, consent, changed
        self._by_run: dict[Run, Plugin] = {}
        self._starts: dict[str, asyncio.Task[None]] = {}
        self._stops: set[asyncio.Task[None]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._closed = False

    def follow(self) -> None:
        """Act on the catalog as it is now. Stops and first starts go on in the background."""
        if self._closed:
            return
        contents = self._catalog.read()
        self._offer(self._active_plugins(contents))
        starting = {attempt.id for each in contents.plugins if (attempt := each.attempt_in("starting"))}
        for attempt_id in self._starts.keys() - starting:
            self._starts[attempt_id].cancel()
        for definition in contents.plugins:
            if attempt := definition.attempt_in("awaiting-approval"):
                with suppress(Refused):  # a damaged package waits on; a request for it names the damage
                    package = self._catalog.package(definition, attempt.package)
                    if self._consent.covers(package):
                        self._claim(attempt.id, package)

    async def settle(self) -> None:
        """Give the first starts that this gateway has claimed a moment, but never hold up its host."""
        if self._starts:
            await asyncio.wait(self._starts.values(), timeout=SETTLE_SECONDS)

    async def progress(self, attempt_id: str) -> None:
        """Wait for a start to end if it is this gateway's, else for a moment."""
        if task := self._starts.get(attempt_id):
            await asyncio.wait([task])
        else:
            await asyncio.sleep(POLL_SECONDS)

    async def stopped(self) -> None:
        while pending := self._stops | {task for task in self._starts.values() if task.cancelling()}:
            await asyncio.wait(pending)

    def watch(self) -> None:
        self._watcher = asyncio.create_task(self._poll())

    async def close(self) -> None:
        """The catalog is left as it is, so the next gateway offers the same runs."""
        self._closed = True
        if self._watcher:
            self._watcher.cancel()
        for task in self._starts.values():
            task.cancel()
        self._offer({})
        await self.stopped()

    async def _poll(self) -> None:
        seen: object = ()
        while True:
            try:
                if (revision := self._catalog.revision()) != seen:
                    seen = revision
                    self.follow()
            except (GatewayError, OSError) as error:
                logging.getLogger("dshgate").warning("dshgate: dynamic plugins are stopped: %s", error)
                self._offer({})
            await asyncio.sleep(POLL_SECONDS)

    def _active_plugins(self, contents: Contents) -> dict[Run, Plugin]:
        """Those new to this gateway get their sandbox at first use, as any plugin does."""
        plugins = {}
        for definition in contents.plugins:
            if active := definition.active:
                with suppress(Refused):
                    package = self._catalog.package(definition, active.package)
                    if self._consent.covers(package):
                        run = active.id, package
                        plugins[run] = self._by_run.get(run) or self._plugin(package, active.manifest)
        return plugins

    def _offer(self, by_run: dict[Run, Plugin]) -> None:
        for run in self._by_run.keys() - by_run.keys():
            self._stop(self._by_run[run], at_once=self._consent.is_rejected(run[1]))
        self._by_run = by_run
        offered = {plugin.name: plugin for plugin in by_run.values()}
        if offered != self.plugins:
            self.plugins.clear()
            self.plugins.update(offered)
            self._changed()

    def _stop(self, plugin: Plugin, at_once: bool) -> None:
        """`at_once` gives its disposers no turn."""
        plugin.retire(at_once)
        task = asyncio.create_task(plugin.stop())
        self._stops.add(task)
        task.add_done_callback(self._stops.discard)

    def _plugin(self, package: Package, manifest: Manifest) -> Plugin:
        rules = _rules(self._facilities.deployment.policy.dynamic, package, manifest)
        return Plugin(f"@{package.plugin}", rules, Pin.of(manifest), self._facilities, code=package.code)

    def _claim(self, attempt_id: str, package: Package) -> None:
        with self._catalog.editing() as contents:
            if not attempts.claim(contents, attempt_id, START_SECONDS + 15):
                return
        self._offer(self._active_plugins(contents))
        task = self._starts[attempt_id] = asyncio.create_task(self._start(attempt_id, package))
        task.add_done_callback(lambda _: self._starts.pop(attempt_id))

    async def _start(self, attempt_id: str, package: Package) -> None:
        plugin = self._plugin(package, Manifest.model_validate({}))
        self._facilities.audit.record("run", plugin=plugin.name, id=package.id)
        try:
            if self._stops:
                await asyncio.wait(self._stops)  # the old run ends before the new one begins
            manifest, provides = await _describe(plugin)
            active = Active(id=attempt_id, package=package.id, manifest=manifest, provides=provides)
            with self._catalog.editing() as contents:
                self._check_names(manifest, contents)
                attempts.succeed(contents, active)
        except BaseException as error:
            self._stop(plugin, at_once=True)
            cause = visible(clipped(str(error), MAX_ERROR), keep="\n") or "its gateway ended or was reloaded"
            with suppress(GatewayError, OSError), self._catalog.editing() as contents:
                attempts.fail(contents, attempt_id, cause)
            if not isinstance(error, GatewayError | OSError):
                raise
            return
        plugin.pin = Pin.of(manifest)
        plugin.rules = _rules(self._facilities.deployment.policy.dynamic, package, manifest)
        self._by_run[attempt_id, package] = plugin
        self._offer(self._active_plugins(contents))

    def _check_names(self, manifest: Manifest, contents: Contents) -> None:
        """Tools that the policy denies keep their names too, so that allowing one later is no surprise."""
        deployment = self._facilities.deployment
        owners = {
            tool.name: each.id
            for each in contents.plugins
            if each.active
            for tool in each.active.manifest.tools
        }
        for name, rules in deployment.policy.plugins.items():
            if pin := deployment.lock.plugins.get(name):
                owners |= {rules.prefix + tool.name: name for tool in pin.tools}
        for tool in manifest.tools:
            taken = tool.name in owners and f"the plugin {owners[tool.name]} has a tool of that name"
            if problem := taken or name_problem(tool.name):
                raise Refused(f"its tool {tool.name} needs another name: {problem}")


def _rules(ceiling: Grants, package: Package, manifest: Manifest) -> PluginRules:
    grants = {name: getattr(ceiling, name) for name in Grants.model_fields}
    if not manifest.hooks:
        grants["hooks"] = HookGrant()  # or its every crash would deny the calls that a guard may check
    return PluginRules.model_construct(
        **grants, source=f"dynamic:{package.id}", tools={"*": ToolRule(action="allow")}
    )


async def _describe(plugin: Plugin) -> tuple[Manifest, list[str]]:
    """Start it. Gives what it registers, and the services that it provides."""
    try:
        async with asyncio.timeout(START_SECONDS):
            reply = await plugin.start(describe=True)
        manifest = Manifest.model_validate(reply)
        provides = _SERVICE_NAMES.validate_python(reply.get("provides", []))
    except TimeoutError:
        raise LaunchFailed(f"it did not start within {START_SECONDS:.0f} s") from None
    except ValueError as error:
        raise LaunchFailed(f"what it registers is not valid: {error}") from None
    if len(manifest.tools) > MAX_TOOLS or len(canonical(manifest.model_dump())) > MAX_MANIFEST:
        raise Refused(f"it registers more than the limit of {MAX_TOOLS} tools or {MAX_MANIFEST >> 10} KiB")
    return manifest, provides
