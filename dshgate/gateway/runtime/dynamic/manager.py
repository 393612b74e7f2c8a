"""The `cordis_*` tools at work."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from dshgate.gateway.errors import CallFailed, GatewayError, LaunchFailed, Refused
from dshgate.gateway.runtime.approvals import Approvals
from dshgate.gateway.runtime.dynamic import attempts, tools, views
from dshgate.gateway.runtime.dynamic.catalog import Catalog, Definition, Package
from dshgate.gateway.runtime.dynamic.consent import Consent
from dshgate.gateway.runtime.dynamic.providers import Providers
from dshgate.gateway.runtime.dynamic.runs import Runs
from dshgate.gateway.runtime.messages import Caller, CallResult, OwnTool, Tool
from dshgate.gateway.runtime.probe import check_syntax
from dshgate.gateway.runtime.supervisor import Facilities
from dshgate.gateway.runtime.traces import delete_traces
from dshgate.gateway.runtime.vault import mask

View = dict[str, Any]


class Dynamic:
    def __init__(
        self,
        facilities: Facilities,
        approvals: Approvals,
        changed: Callable[[], None],
        tools: Callable[[], Sequence[Tool]],
    ) -> None:
        deployment = facilities.deployment
        self._facilities, self._approvals = facilities, approvals
        self._catalog = Catalog(deployment.state, deployment.path)
        self._consent = Consent(approvals.lasting, self._catalog)
        self._runs = Runs(facilities, self._catalog, self._consent, changed)
        self._providers = Providers(tools, deployment.policy.dynamic)
        self._checking = asyncio.Lock()  # each check is a sandbox, and the model can ask for many at once
        self.plugins = self._runs.plugins

    async def restore(self) -> None:
        """Offer what was running, and start what was approved while no gateway was up."""
        with suppress(GatewayError, OSError):  # the watcher reports it, and the other plugins go on
            self._runs.follow()
        self._runs.watch()
        await self._runs.settle()

    async def close(self) -> None:
        await self._runs.close()

    def own_tools(self) -> list[OwnTool]:
        return [
            _own(tools.DEFINE, self._define),
            _own(tools.RUN, self._run),
            _own(tools.STOP, self._stop),
            _own(tools.UNDEFINE, self._undefine),
            _own(tools.INSPECT_SELF, self._inspect),
            _own(tools.INSPECT_LIST, self._list_providers),
            _own(tools.INSPECT_QUERY, self._query),
        ]

    async def _define(self, arguments: View, caller: Caller) -> View:
        name, purpose, code = arguments["name"].strip(), arguments["purpose"].strip(), arguments["code"]
        if code.get("client"):
            raise Refused(
                "code.client is refused: it needs dsh's web page, and would run in a browser, outside "
                "any sandbox. Give code.host alone"
            )
        if not (name and purpose and code.get("host")):
            raise CallFailed("name, purpose and code.host must not be empty")
        if len(code["host"].encode()) > tools.MAX_CODE:
            raise Refused(f"code.host is over the limit of {tools.MAX_CODE >> 10} KiB")
        if mask(arguments, caller.vault) != arguments:
            raise Refused("a definition is stored, so cannot hold a vault secret; use `dynamic.secrets`")
        async with self._checking:
            await check_syntax(self._facilities.deployment, code["host"])
        package = self._catalog.add(arguments["plugin"], name, purpose, code["host"])
        self._record("define", package.plugin, id=package.id)
        return views.defined(package)

    async def _run(self, arguments: View, _: Caller) -> View:
        with self._catalog.editing() as contents:
            definition = contents.need(arguments["pluginId"])
            package = self._catalog.package(definition, arguments["packageId"])
            self._consent.refuse_if_rejected(package)
            attempt = attempts.request(contents, definition, package.id, arguments["mode"])
            contents.needs_key = self._approvals.lasting.needs_signature
        definition = await self._outcome(package, attempt.id)
        if failed := definition.attempt_in("failed"):
            lines = [f"{definition.id} did not start, and none of its packages is running: {failed.error}"]
            if definition.current not in (None, package.id):
                lines.append(f'To roll back, run {definition.current} with mode "run".')
            raise LaunchFailed("\n".join(lines))
        if definition.attempt_in("awaiting-approval"):
            return views.run(definition) | self._ask_deployer(package)
        return views.run(definition)

    async def _outcome(self, package: Package, attempt_id: str) -> Definition:
        """The definition once the attempt runs, fails or waits. Another gateway may be starting it."""
        while True:
            self._runs.follow()
            definition = self._catalog.read().need(package.plugin)
            attempt = definition.attempt_in("awaiting-approval", "starting", "running", "failed")
            if attempt is None or attempt.id != attempt_id:
                raise CallFailed(f"{attempt_id} was stopped, rejected or replaced before it had started")
            if attempt.status != "starting":
                self._runs.follow()
                return definition
            await self._runs.progress(attempt_id)

    def _ask_deployer(self, package: Package) -> View:
        self._record("ask", package.plugin, id=package.id, status="waiting")
        command = self._approvals.command_for(package.id)
        return {
            "approvalId": package.id,
            "message": f"It is not running yet. Ask the deployer to run `{command}`; it then starts itself.",
        }

    async def _stop(self, arguments: View, _: Caller) -> View:
        with self._catalog.editing() as contents:
            attempts.stop(contents.need(arguments["pluginId"]))
        self._runs.follow()
        await self._runs.stopped()
        return {"pluginId": arguments["pluginId"]}

    async def _undefine(self, arguments: View, caller: Caller) -> View:
        definition = self._catalog.read().need(arguments["pluginId"])
        packages = self._catalog.packages(definition)
        self._catalog.remove(definition.id)
        self._runs.follow()
        self._consent.forget(definition, packages)
        await self._runs.stopped()
        deployment = self._facilities.deployment
        await asyncio.to_thread(delete_traces, deployment.state, deployment.path, f"@{definition.id}")
        self._record("undefine", definition.id)
        return {"pluginId": definition.id, "wasRunning": definition.active is not None}

    async def _inspect(self, arguments: View, _: Caller) -> View:
        contents = self._catalog.read()
        if "pluginId" not in arguments:
            if "packageId" in arguments:
                raise CallFailed("packageId needs pluginId")
            return {"mode": "plugins", "plugins": [views.summary(d, self._name(d)) for d in contents.plugins]}
        definition = contents.need(arguments["pluginId"])
        if "packageId" not in arguments:
            return views.plugin(definition, self._name(definition), self._catalog.packages(definition))
        package = self._catalog.package(definition, arguments["packageId"])
        return views.package(definition, self._name(definition), package)

    def _name(self, definition: Definition) -> str:
        try:
            return self._catalog.package(definition, definition.target).name
        except Refused:
            return definition.id

    async def _list_providers(self, arguments: View, _: Caller) -> View:
        return self._providers.listing()

    async def _query(self, arguments: View, _: Caller) -> View:
        return self._providers.query(arguments)

    def _record(self, event: str, plugin_id: str, **fields: object) -> None:
        self._facilities.audit.record(event, plugin=f"@{plugin_id}", **fields)


def _own(tool: Tool, handler: Callable[[View, Caller], Awaitable[View]]) -> OwnTool:
    async def run(arguments: View, caller: Caller) -> CallResult:
        try:
            return CallResult.of_text(json.dumps(await handler(arguments, caller), ensure_ascii=False))
        except GatewayError as error:
            return CallResult.of_error(error)
        except OSError as error:
            return CallResult.of_error(CallFailed(f"{tool.name} could not use the state folder: {error}"))

    return OwnTool(tool, run)
