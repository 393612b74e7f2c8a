"""One plugin over time: started when it is needed, started again when it dies, stopped when idle."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Coroutine, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from dshgate.gateway.errors import CallFailed, GatewayError, LaunchFailed, Refused
from dshgate.gateway.runtime.denials import explain
from dshgate.gateway.runtime.exchange import Exchange
from dshgate.gateway.runtime.facilities import Facilities as Facilities
from dshgate.gateway.runtime.grants import refuse_forbidden_grants
from dshgate.gateway.runtime.logs import Log
from dshgate.gateway.runtime.messages import Denial
from dshgate.gateway.runtime.sandbox import Launch, Sandbox
from dshgate.gateway.runtime.vault import mask
from dshgate.gateway.trust.lock import Pin, PinnedPackage, stale_reason
from dshgate.policy.models import PluginRules

FREE_RESTARTS = 3
RESTART_WINDOW = 60.0  # seconds
LONGEST_BACK_OFF = 30.0
RENEWAL_WINDOW = 86400.0  # seconds before its authority runs out, in which to find a quiet moment
RENEWAL_POLL = 60.0
_INJECTED_TEXTS, _INJECTED_CHARACTERS = 32, 16_000
_REMEMBERED_DENIALS = 20
_TELLING_LINE = 8  # characters of a secret; less would match ordinary text
_WITHDRAWN = "the policy changed during this call, and no longer permits it"


def back_off(recent_deaths: int) -> float:
    """Seconds from the last death to the next start."""
    excess = recent_deaths - FREE_RESTARTS
    return min(2.0 ** min(excess - 1, 10), LONGEST_BACK_OFF) if excess > 0 else 0


class Plugin:
    """`fault` is why it cannot run at all; `trouble` is how its last run ended, if badly."""

    def __init__(
        self, name: str, rules: PluginRules, pin: Pin | None, facilities: Facilities, code: str | None = None
    ) -> None:
        self.name, self.rules, self.pin = name, rules, pin
        self._facilities, self._code = facilities, code
        self.fault = self._find_fault()
        self.trouble = ""
        self.keep_running = False
        self.predecessor: asyncio.Task[None] | None = None  # its home and ports are in use until this ends
        self.injected: deque[str] = deque(maxlen=_INJECTED_TEXTS)
        self.denials: deque[Denial] = deque(maxlen=_REMEMBERED_DENIALS)
        self._sandbox: Sandbox | None = None
        self._starting: asyncio.Task[dict[str, Any]] | None = None
        self._background: set[asyncio.Task[Any]] = set()
        self._exchanges: set[Exchange] = set()
        self._vault: dict[str, str] = {}
        self._deaths: deque[float] = deque()
        self._requests = 0
        self._idle: asyncio.TimerHandle | None = None
        self._retired = False

    def _find_fault(self) -> GatewayError | None:
        try:
            refuse_forbidden_grants(self._facilities.deployment, self.rules)
        except GatewayError as error:
            return type(error)(f"the plugin {self.name} cannot run: {error}")
        except OSError as error:
            return LaunchFailed(f"the plugin {self.name} cannot run: {error}")
        stale = self._code is None and stale_reason(self.pin, self.rules)
        return Refused(f"the plugin {self.name} cannot run: {stale}") if stale else None

    @property
    def running(self) -> bool:
        return self._sandbox is not None and self._sandbox.loaded and self._sandbox.alive

    @property
    def pid(self) -> int | None:
        return self._sandbox.pid if self._sandbox and self.running else None

    @property
    def is_eager(self) -> bool:
        """Whether a serving gateway starts it without waiting for a call."""
        pin, rules = self.pin, self.rules
        if self.fault or not pin:
            return False
        listens = bool(pin.listeners) and "events" in rules.host
        return (
            rules.start == "eager" or bool(rules.listen) or listens or bool(pin.hooks and rules.hooks.tools)
        )

    async def request(
        self, method: str, params: object, timeout: float, exchange: Exchange | None = None
    ) -> Any:
        """One deadline covers the start, any back-off, and the answer."""
        overdue = (
            f"the plugin {self.name} gave no answer within {timeout:g} s; raise its `timeout` to allow more"
        )
        self._requests += 1
        if exchange:
            self._exchanges.add(exchange)
        try:
            if not self._sandbox or not self.running or self._sandbox.link.expired:
                timeout = await self._start_within(timeout, overdue)
            if exchange and exchange.withdrawn:
                raise Refused(_WITHDRAWN)
            assert self._sandbox
            return await self._sandbox.session.request(method, params, timeout, overdue, exchange)
        finally:
            self._requests -= 1
            if exchange:
                self._exchanges.discard(exchange)
            if self.rules.limits.idle is not None:
                self._rest()

    async def _start_within(self, seconds: float, overdue: str) -> float:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        try:
            async with asyncio.timeout_at(deadline):
                await self.start()
        except TimeoutError:
            raise CallFailed(f"{overdue}. Before that, {self.trouble}" if self.trouble else overdue) from None
        return max(deadline - loop.time(), 0)

    def notify(self, method: str, params: object) -> None:
        if self._sandbox and self.running:
            self._sandbox.session.channel.send(method=method, params=params)

    async def settle(self, exchange: Exchange) -> None:
        """Add to the exchange the network refusals that are still on their way."""
        if self._sandbox and self.running:
            self._exchanges.add(exchange)
            try:
                await self._sandbox.link.settle()
            finally:
                self._exchanges.discard(exchange)

    def withdraw(self, tools: set[str]) -> None:
        """End the calls of these tools that are under way."""
        for exchange in self._exchanges:
            exchange.withdrawn |= exchange.tool in tools
        if self._sandbox:
            self._sandbox.session.fail(Refused(_WITHDRAWN), only=lambda exchange: exchange.withdrawn)

    def entrust(self, vault: Mapping[str, str]) -> None:
        """It is about to be passed these secrets of the host's, which must stay out of its log and denials."""
        self._vault |= vault
        for alias, value in vault.items():  # a log is read a line at a time
            lines = enumerate(value.splitlines()) if "\n" in value else ()
            self._vault |= {f"{alias}:{number}": line for number, line in lines if len(line) >= _TELLING_LINE}

    async def start(self, describe: bool = False) -> dict[str, Any]:
        """All who ask share one start, and none of them can cancel it."""
        if self.fault:
            raise self.fault.with_traceback(None)
        if self._retired:
            raise Refused(f"the plugin {self.name} has been stopped or replaced")
        if not self._starting or self._starting.done():
            if self._sandbox and self.running and not self._sandbox.link.expired:
                return {}
            self._starting = self._spawn(self._launch(describe))
        starting = self._starting
        await asyncio.wait([starting])
        if starting.cancelled():
            raise Refused(f"the plugin {self.name} was stopped or replaced while it started")
        return starting.result()

    def start_soon(self) -> None:
        self._spawn(self.start())

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        def forget(task: "asyncio.Task[Any]") -> None:
            self._background.discard(task)
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, GatewayError):
                raise error

        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(forget)
        return task

    async def _launch(self, describe: bool) -> dict[str, Any]:
        if self.predecessor:
            await asyncio.wait([self.predecessor])
        if self._sandbox:
            await self._sandbox.close()
        await self._wait_out_back_off()
        audit, packages = self._facilities.audit, self.pin.packages if self.pin else ()
        try:
            self._sandbox = sandbox = self._new_sandbox(packages)
            await sandbox.open()
            manifest = await sandbox.load(describe)
        except GatewayError as error:
            audit.record("launch", plugin=self.name, status=error.status)
            # Later, since a restart that is asked for now would join this start.
            asyncio.get_running_loop().call_soon(self._restart_if_kept)
            self._died(str(error))
            raise
        audit.record("launch", plugin=self.name, status=0, sha256=[package.sha256 for package in packages])
        self.trouble = ""
        sandbox.on_death = self._after_death
        self._rest()
        if math.isfinite(sandbox.link.expiry):
            self._renew_when_quiet(sandbox)
        return manifest

    def _renew_when_quiet(self, sandbox: Sandbox) -> None:
        """A new sandbox gets a new authority. Polled, since the loop's clock stops in a suspend."""
        if not sandbox.alive:
            return
        if time.time() > sandbox.link.expiry - RENEWAL_WINDOW and not self._requests:
            sandbox.link.expiry = 0  # so that a call from now on waits for the new sandbox
            self.start_soon()
        else:
            asyncio.get_running_loop().call_later(RENEWAL_POLL, self._renew_when_quiet, sandbox)

    def _new_sandbox(self, packages: Sequence[PinnedPackage]) -> Sandbox:
        deployment = self._facilities.deployment
        try:
            home, log = deployment.state.home(deployment.path, self.name), self._log
        except OSError as error:
            raise LaunchFailed(f"the plugin {self.name} could not start: {error}") from None
        log.tail.clear()
        launch = Launch(
            self.name, self.rules, packages, home, log, self._code, False, self._denied, self._inject
        )
        return Sandbox(launch, self._facilities)

    async def _wait_out_back_off(self) -> None:
        now = asyncio.get_running_loop().time()
        while self._deaths and self._deaths[0] < now - RESTART_WINDOW:
            self._deaths.popleft()
        if pause := back_off(len(self._deaths)):
            await asyncio.sleep(self._deaths[-1] + pause - now)

    def _died(self, trouble: str) -> None:
        self.trouble = trouble
        self._deaths.append(asyncio.get_running_loop().time())

    def _after_death(self, trouble: str) -> None:
        self._died(trouble)
        self._restart_if_kept()

    def _restart_if_kept(self) -> None:
        if self.keep_running and not self._retired:
            self.start_soon()

    def _rest(self) -> None:
        if self._idle:
            self._idle.cancel()
        if (seconds := self.rules.limits.idle) is not None and not self._retired:
            self._idle = asyncio.get_running_loop().call_later(seconds, self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        if self._sandbox and self.running and not self._requests:
            self._spawn(self._sandbox.close())

    def retire(self, at_once: bool = False) -> None:
        """It never starts again. `at_once` is for a withdrawn grant, which its disposers must not use."""
        self._retired = True
        for handle in (self._idle, self._starting):
            if handle:
                handle.cancel()
        if self._sandbox and at_once:
            self._sandbox.end("was stopped, because the policy withdrew a grant")

    async def stop(self) -> None:
        """For good. Returns when no process of it is left."""
        self.retire()
        if waiting := {*self._background, *filter(None, [self.predecessor])}:
            await asyncio.wait(waiting)
        if self._sandbox:
            await self._sandbox.close()

    @cached_property
    def _log(self) -> Log:
        deployment, echo = self._facilities.deployment, self._facilities.echo
        path = deployment.state.log(deployment.path, self.name)
        return Log(path, partial(echo, self.name) if echo else None, lambda text: mask(text, self._vault))

    def _inject(self, text: str) -> None:
        if "prompt" in self.rules.host:
            self.injected.append(text[:_INJECTED_CHARACTERS])

    def _denied(self, kind: str, target: str) -> None:
        denial = explain(self._facilities.deployment, self.name, kind, mask(target, self._vault))
        if self._exchanges and all(denial in exchange.denials for exchange in self._exchanges):
            return
        for exchange in self._exchanges:
            exchange.note(denial)
        if kind != "env":  # most variables that code reads are optional: a failed call records those
            self.record(denial)

    def record(self, denial: Denial) -> None:
        if denial not in self.denials:
            self.denials.append(denial)
        fields = {"kind": denial.kind, "target": denial.target, "grant": denial.grant}
        self._facilities.audit.record("denial", plugin=self.name, **fields)
