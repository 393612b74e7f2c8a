"""One policy's plugins, as every host sees them. Hosts use this and nothing beneath it."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import orjson

from dshgate.gateway import startup
from dshgate.gateway.errors import BadUsage, CallFailed, GatewayError, Refused
from dshgate.gateway.jsonio import canonical
from dshgate.gateway.runtime import reload, status
from dshgate.gateway.runtime.approvals import Approvals
from dshgate.gateway.runtime.calls import Call
from dshgate.gateway.runtime.catalog import Catalog, Entry
from dshgate.gateway.runtime.conversation import Conversation
from dshgate.gateway.runtime.deployment import Deployment, open_deployment
from dshgate.gateway.runtime.facilities import Facilities
from dshgate.gateway.runtime.hooks import Hooks
from dshgate.gateway.runtime.messages import Caller, CallResult, Command, OwnTool, PluginStatus, Tool
from dshgate.gateway.runtime.skills import skill_tool
from dshgate.gateway.runtime.supervisor import Plugin
from dshgate.gateway.state import State
from dshgate.gateway.text import clipped, visible
from dshgate.gateway.trust.signatures import trusted_keys
from dshgate.policy.decisions import ArgumentCheck
from dshgate.policy.values import did_you_mean

if TYPE_CHECKING:
    from dshgate.gateway.runtime.dynamic.manager import Dynamic

WATCH_SECONDS = 0.2


class Gateway:
    """Use it with `async with`. One that is `serving` starts eager plugins and follows edits."""

    def __init__(
        self,
        policy_path: Path,
        state: State,
        *,
        keys: Sequence[bytes] = (),
        serving: bool = False,
        forbidden: Sequence[Path] = (),
    ) -> None:
        self._keys, self._serving = trusted_keys(keys), serving
        self._stamps = reload.Stamps(policy_path)
        self.facilities = Facilities(open_deployment(policy_path, state, self._keys, forbidden))
        self.audit = self.facilities.audit
        self.plugins = self._read_plugins()
        self.dynamic: Dynamic | None = None
        self.approvals = Approvals(state, policy_path, self._keys, self.audit)
        self.hooks = Hooks(self._all_plugins, self.audit, self.approvals)
        self.conversation = Conversation(self._all_plugins)
        self.stale_policy = ""  # why the last edit was not taken
        self._catalog = Catalog(())
        self._own_tools: dict[str, OwnTool] = {}
        self._listeners: list[Callable[[], None]] = []
        self._chores: set[asyncio.Task[None]] = set()
        self._watching: asyncio.TimerHandle | None = None
        self._renewing = asyncio.Lock()

    @property
    def deployment(self) -> Deployment:
        return self.facilities.deployment

    async def __aenter__(self) -> Self:
        await self._renew_dynamic()
        if self._serving:
            startup.keep_large_buffers()
            self._watch()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._serving = False
        if self._watching:
            self._watching.cancel()
        await asyncio.gather(self.hooks.close(), self.conversation.close(), *self._chores)
        stopping = [plugin.stop() for plugin in self.plugins.values()]
        await asyncio.gather(*stopping, *([self.dynamic.close()] if self.dynamic else []))
        await self.facilities.close()

    def tools(self) -> list[Tool]:
        return self._catalog.offered() + [own.tool for own in self._own_tools.values()]

    def commands(self) -> list[Command]:
        return [Command(each.name[1:], each.plugin, each.description) for each in self._catalog.offered(True)]

    def statuses(self) -> list[PluginStatus]:
        return [status.status_of(plugin, self._catalog) for plugin in self._all_plugins()]

    def on_change(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    async def call(self, name: str, arguments: dict[str, Any], caller: Caller) -> CallResult:
        """Never raises. Cancel the task to cancel the call."""
        return await self._dispatch("call", name, arguments, caller)

    async def run_command(self, name: str, text: str, caller: Caller) -> CallResult:
        return await self._dispatch("command", f"/{name}", {"input": text}, caller)

    async def _dispatch(self, event: str, name: str, arguments: Any, caller: Caller) -> CallResult:
        self.follow_edits()
        entry, digest = self._entry(name), ""
        outcome: int | str = "cancelled"
        try:
            digest = self.audit.digest(_serialised(arguments))
            if entry and entry.is_command == (event == "command"):
                call = Call(entry, arguments, caller, self.facilities, self.hooks, self.approvals)
                result = await call.run(self._entry)
            elif event == "call" and name in self._own_tools:
                result = await _run_own(self._own_tools[name], arguments, caller)
            else:
                raise self._unknown(event, name)
            outcome = result.status
        except GatewayError as error:
            result, outcome = CallResult.of_error(error), error.status
        finally:
            plugin = entry.plugin.name if entry else ""
            self.audit.record(
                event, plugin=plugin, tool=name[:80], host=caller.host, arguments=digest, status=outcome
            )
        return result

    def _entry(self, name: str) -> Entry | None:
        return self._catalog.entries.get(name)

    def _unknown(self, event: str, name: str) -> Refused:
        kind, known = ("tool", self.tools()) if event == "call" else ("command", self.commands())
        shown = clipped(visible(name), 80)
        hint = did_you_mean(shown, [each.name for each in known])
        unpinned = [str(plugin.fault) for plugin in self.plugins.values() if plugin.fault and not plugin.pin]
        return Refused("\n".join([f"no pinned plugin has a {kind} named {shown}{hint}", *unpinned[:5]]))

    @property
    def _enabled_dynamic(self) -> "Dynamic | None":
        """None from the moment that the policy turns it off, though it takes a while to close."""
        return self.dynamic if self.deployment.policy.dynamic.enabled else None

    def _all_plugins(self) -> list[Plugin]:
        dynamic = self._enabled_dynamic
        return [*self.plugins.values(), *(dynamic.plugins.values() if dynamic else ())]

    def _read_plugins(self) -> dict[str, Plugin]:
        policy, pins = self.deployment.policy, self.deployment.lock.plugins
        return {
            name: Plugin(name, rules, pins.get(name), self.facilities)
            for name, rules in policy.plugins.items()
        }

    def _refresh(self) -> None:
        """Bring everything that is derived from the plugins up to date, and tell the host."""
        plugins, before = self._all_plugins(), self._catalog
        self._catalog = Catalog(plugins, before)
        for name, entry in before.entries.items():
            if entry.is_offered and not ((now := self._entry(name)) and now.is_offered):
                entry.plugin.withdraw({entry.own_name})
        own = [
            status.status_tool(lambda: status.report(self._all_plugins(), self._catalog, self.stale_policy))
        ]
        if any(plugin.pin and plugin.pin.skills and "skills" in plugin.rules.host for plugin in plugins):
            own.append(skill_tool(lambda: self.deployment))
        if dynamic := self._enabled_dynamic:
            own += map(self.hooks.around, dynamic.own_tools())
        self._own_tools = {each.tool.name: each for each in own}
        self.hooks.refresh()
        self.conversation.refresh()
        for plugin in plugins:
            was_kept, plugin.keep_running = plugin.keep_running, self._serving and plugin.is_eager
            if plugin.keep_running and not was_kept:
                plugin.start_soon()
        for listener in self._listeners:
            listener()

    def _watch(self) -> None:
        self._watching = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._watch)
        self.follow_edits()

    def follow_edits(self) -> None:
        """Take any edit to the policy, the lock or the signature. A broken one changes nothing."""
        if not self._serving or not self._stamps.changed():
            return
        old = self.deployment
        try:
            new = open_deployment(old.path, old.state, self._keys, old.forbidden)
        except (GatewayError, OSError) as error:
            self.stale_policy = str(error)
            self.audit.record("reload", status="refused")
            print(visible(f"dshgate: keeping the last good policy: {error}", keep="\n"), file=sys.stderr)
            return
        self.stale_policy = ""
        self.audit.record("reload", status="taken")
        self.facilities.deployment, self.facilities.egress.settings = new, new.policy.egress
        self._replace_plugins(
            rerouted=old.policy.egress != new.policy.egress,
            moved=old.policy.workspace != new.policy.workspace,
        )
        if (old.policy.dynamic, old.policy.workspace) != (new.policy.dynamic, new.policy.workspace):
            for plugin in self.dynamic.plugins.values() if self.dynamic else ():
                plugin.retire(at_once=True)
            self._chore(self._renew_dynamic())
        self._refresh()

    def _replace_plugins(self, rerouted: bool, moved: bool) -> None:
        former, self.plugins = self.plugins, self._read_plugins()
        for name, old in former.items():
            new = self.plugins.get(name)
            if (
                new
                and not moved
                and not (rerouted and new.rules.network)
                and reload.can_keep_sandbox(old, new)
            ):
                old.rules, self.plugins[name] = new.rules, old
                continue
            old.retire(at_once=reload.loses_reach(old, new))
            stopping = self._chore(old.stop())
            if new:
                new.predecessor = stopping

    async def _renew_dynamic(self) -> None:
        async with self._renewing:
            former, self.dynamic = self.dynamic, None
            if former:
                await former.close()
            if self.deployment.policy.dynamic.enabled:
                from dshgate.gateway.runtime.dynamic.manager import Dynamic

                self.dynamic = Dynamic(self.facilities, self.approvals, self._refresh, tools=self.tools)
                await self.dynamic.restore()
            self._refresh()

    def _chore(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task


def _serialised(arguments: Any) -> bytes:
    if not isinstance(arguments, dict):
        raise BadUsage("a tool's arguments must be a JSON object")
    try:
        return canonical(arguments)
    except orjson.JSONEncodeError as error:
        raise BadUsage(f"the arguments cannot be passed on as JSON: {error}") from None


async def _run_own(own: OwnTool, arguments: dict[str, Any], caller: Caller) -> CallResult:
    if problem := ArgumentCheck(own.tool.parameters, {}).against_tool(arguments):
        raise CallFailed(f"invalid arguments to {own.tool.name}: {problem}")
    return await own.run(arguments, caller)
