"""One run of one plugin: its jail, its sidecar and its way out, from launch to the last process."""

import asyncio
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dshgate.gateway.egress.secrets import Secrets
from dshgate.gateway.errors import CallFailed, GatewayError, LaunchFailed
from dshgate.gateway.runtime import watchdog
from dshgate.gateway.runtime.facilities import Facilities
from dshgate.gateway.runtime.logs import Log, Output
from dshgate.gateway.runtime.plan import Plan, package_root
from dshgate.gateway.runtime.session import Session, SidecarError
from dshgate.gateway.runtime.usage import folder_bytes
from dshgate.gateway.trust.lock import PinnedPackage
from dshgate.policy.models import PluginRules
from dshgate.policy.quantities import MIB, format_size
from dshgate.sandbox_node.jail.client import Jail, JailError

READY_SECONDS = 30.0
SETTLE_SECONDS = 3.0  # the longest that describing waits for late tools
STOP_SECONDS = 2.0  # for the plugin's disposers
_NOT_A_PLUGIN = -32001
_REPORTED_KINDS = ("read", "write", "exec", "env", "host")
_PATH_MAX = 4096
_LAST_LINES = 5


class NotAPlugin(LaunchFailed):
    """The package is a plain library."""


@dataclass(frozen=True)
class Launch:
    """What to run. A rehearsal gets stand-ins for its write grants, and no secret's value."""

    name: str
    rules: PluginRules
    packages: Sequence[PinnedPackage]
    home: Path
    log: Log
    code: str | None = None
    rehearsal: bool = False
    denied: Callable[[str, str], None] = lambda _kind, _target: None
    injected: Callable[[str], None] = lambda _text: None


class Sandbox:
    def __init__(self, launch: Launch, facilities: Facilities) -> None:
        self._launch, self._facilities = launch, facilities
        self._loop = asyncio.get_running_loop()
        self._cleanup = ExitStack()
        self._jail: Jail | None = None
        self._ending: asyncio.Task[None] | None = None
        self._cause = ""  # why the gateway ended it
        self.loaded = False
        self.on_death: Callable[[str], None] | None = None  # not called when it is merely stopped
        self._stopped = False

        rules = launch.rules
        load = Secrets.placeholders_only if launch.rehearsal else Secrets.load
        self._secrets = load(rules.secrets)
        scrub = self._secrets.scrub if self._secrets else None
        notices = {"denied": self._reported, "inject": self._injected}
        self.session = Session(launch.name, notices, self.kill, scrub)

    @property
    def alive(self) -> bool:
        return not self._cause and not self.session.channel.closed.done()

    @property
    def pid(self) -> int:
        """The sidecar's, as the host numbers it."""
        return self._jail.program_pid if self._jail else 0

    async def open(self) -> None:
        """Start the sidecar, and check the pinned bytes while Node boots. No plugin code has run yet."""
        launch, store = self._launch, self._facilities.store
        try:
            trees = {i: store.path(p.sha256) for i, p in enumerate(launch.packages) if p.sha256}
            for index, tree in trees.items():
                self._cleanup.enter_context(store.hold(launch.packages[index].sha256))
                if not tree.is_dir():
                    store.verify(launch.packages[index].sha256)
            launch.home.mkdir(0o700, exist_ok=True)
            await self._enter_jail(
                Plan(self._facilities.deployment, launch.rules, launch.home, trees, launch.rehearsal)
            )
            await asyncio.to_thread(self._verify)
        except BaseException as error:
            await self.close()
            if isinstance(error, JailError | OSError):
                raise LaunchFailed(f"the plugin {launch.name} could not start: {error}") from None
            raise

    async def _enter_jail(self, plan: Plan) -> None:
        launch, loop = self._launch, self._loop
        self._plan = plan
        self.link = self._facilities.egress.link(launch.name, launch.rules, self._secrets, self._denied)
        self._jail = jail = await Jail.launch(plan.spec(self.link.network, self.link.files, self.link.env))
        self._output = Output(launch.log, self._secrets)
        self._cleanup.callback(self.link.close)
        watch = watchdog.Watch(
            jail, launch.home, launch.rules.limits, bool(launch.rules.exec), self._exceeded
        )
        watchdog.start(watch)
        self._cleanup.callback(watchdog.stop, watch)
        # Shielded, so that whatever happens each descriptor has an owner that will close it.
        self._connecting = asyncio.gather(
            loop.create_unix_connection(lambda: self.session.channel, sock=jail.channel),
            loop.connect_read_pipe(lambda: self._output, os.fdopen(jail.output, "rb", buffering=0)),
        )
        self._ending = loop.create_task(self._await_end(jail))
        await self.link.attach(jail.sockets, jail.new_socket)
        await asyncio.shield(self._connecting)

    def _verify(self) -> None:
        launch = self._launch
        for package in launch.packages:
            if package.sha256:
                self._facilities.store.verify(package.sha256)
        # Else each restart would add its overshoot.
        if folder_bytes(launch.home, launch.rules.limits.disk) > launch.rules.limits.disk:
            raise LaunchFailed(
                f"the home of the plugin {launch.name} is over its `limits.disk` of"
                f" {format_size(launch.rules.limits.disk)}, or has a folder that cannot be read."
                f" Raise that key, or clear {launch.home}"
            )

    async def load(self, describe: bool, seconds: float = READY_SECONDS) -> dict[str, Any]:
        launch, rules = self._launch, self._launch.rules
        packages: list[dict[str, str]] = [] if launch.code is None else [{"code": launch.code}]
        for index, package in enumerate(launch.packages):
            stored = {"name": package.name, "root": package_root(index)}
            packages.append(
                stored if package.sha256 else {"builtin": package.source.removeprefix("builtin:")}
            )
        params = {
            "name": launch.name,
            "packages": packages,
            "config": rules.config,
            "rows": rules.rows,
            "settings": rules.settings,
            "workspace": self._plan.workspace,
            "secrets": self._secrets.visible,
            "describe": describe,
            "settleMs": int(SETTLE_SECONDS * 1000),
        }
        try:
            reply = await self.session.request(
                "load", params, seconds, f"it was not ready within {seconds:g} s"
            )
            if not isinstance(reply, dict):
                raise CallFailed("its answer is not a manifest")
        except BaseException as error:
            await self.close()
            if not isinstance(error, CallFailed):
                raise
            kind = (
                NotAPlugin
                if isinstance(error, SidecarError) and error.code == _NOT_A_PLUGIN
                else LaunchFailed
            )
            raise kind(f"the plugin {launch.name} did not load: {error}") from None
        self.loaded = True
        return reply

    def kill(self, limit: str, reason: str, **more: object) -> None:
        """End it for a fault of its own."""
        if self._jail and not self._cause:
            self._record_kill(limit, reason, **more)
        self._cause = self._cause or f"was killed: {reason}"
        self.end(self._cause)

    def end(self, cause: str) -> None:
        if self.alive:
            self._cause, self._stopped = cause, True
        if self._jail:
            self._jail.kill()

    async def close(self, cause: str = "was stopped") -> None:
        """Let the plugin dispose of its effects, then end whatever is left. Returns when nothing is."""
        try:
            if self.loaded and self.alive:
                self._cause, self._stopped = cause, True
                await self._dispose()
        finally:
            self.end(cause)
        if self._ending:
            await asyncio.shield(self._ending)
        else:
            self._cleanup.close()

    async def _dispose(self) -> None:
        overdue = f"it did not stop within {STOP_SECONDS:g} s"
        try:
            await self.session.request("stop", {}, STOP_SECONDS, overdue)
        except GatewayError as error:
            if str(error) == overdue:
                self._record_kill("timeout", overdue)

    def _record_kill(self, limit: str, reason: str, **more: object) -> None:
        self._facilities.audit.record("kill", plugin=self._launch.name, limit=limit, reason=reason, **more)
        self._launch.log.write(f"[dshgate: killed: {reason}]")

    async def _await_end(self, jail: Jail) -> None:
        with self._cleanup:
            await self._connecting
            await self.session.channel.closed
            # It has usually ended by itself, and its status is on the way.
            self._loop.call_later(0.5, jail.kill)
            status = await jail.ended
            await self._output.closed
            await self.link.settle()
        self._cause = self._cause or self._describe_death(status)
        failure = CallFailed(f"{'the plugin ' + self._launch.name if self.loaded else 'it'} {self._cause}")
        self.session.fail(failure)
        if self.on_death and not self._stopped:
            self.on_death(str(failure))

    def _describe_death(self, status: int) -> str:
        tail = list(self._launch.log.tail)
        if status == -signal.SIGABRT and any("out of memory" in line for line in tail):
            limit = format_size(self._launch.rules.limits.memory)
            return f"ran out of memory at the limit of {limit}; raise `limits.memory` to allow more"
        how = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
        return "\n  ".join([f"{how}. Its last output:", *tail[-_LAST_LINES:]]) if tail else how

    def _exceeded(self, key: str, peak: int) -> None:
        """On a watchdog thread: stop the growth now, and leave the rest to the loop."""
        limit = format_size(getattr(self._launch.rules.limits, key))
        reason = f"its {key} reached {peak / MIB:.0f}MiB, over the limit of {limit}"
        reason += f"; raise `limits.{key}` to allow more"
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: self.kill(key, reason, peak=peak))
        assert self._jail
        self._jail.kill()

    def _denied(self, kind: str, target: str) -> None:
        self._launch.denied(kind, self._secrets.scrub(target))

    def _reported(self, params: dict[str, Any]) -> None:
        """The sidecar's word explains a failure; it decides nothing."""
        kind, target, rules = params.get("kind"), params.get("target"), self._launch.rules
        if kind not in _REPORTED_KINDS or not isinstance(target, str) or len(target) > _PATH_MAX:
            return
        if kind in ("read", "write"):
            target = os.path.normpath("/" + target.lstrip("/"))
            if self._plan.allows(target, kind == "write"):
                return
        elif (kind == "exec" and target in rules.exec) or (kind == "env" and target in rules.env):
            return
        self._launch.denied(kind, target)

    def _injected(self, params: dict[str, Any]) -> None:
        if isinstance(text := params.get("text"), str):
            self._launch.injected(text)
