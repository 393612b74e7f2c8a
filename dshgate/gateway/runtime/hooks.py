"""Runs plugins' hooks over calls that are not their own, as far as `hooks.tools` and `hooks.may` go.

A sidecar only gives its opinion; what the opinion is worth is decided here. A plugin that may deny or
rewrite fails closed. One that may do neither is a watcher, and no call ever waits for it.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from dshgate.gateway.errors import CallFailed, GatewayError, Refused
from dshgate.gateway.runtime.approvals import Approvals
from dshgate.gateway.runtime.conversation import BLOCK_CHARACTERS, drain, marked
from dshgate.gateway.runtime.hook_seat import NoAnswer, Rewrite, Seat, Verdict
from dshgate.gateway.runtime.messages import Caller, CallResult, OwnTool, Question
from dshgate.gateway.runtime.supervisor import Plugin
from dshgate.gateway.runtime.translation import Folders, dsh_calls, result_text, result_value, spellings
from dshgate.gateway.runtime.vault import keeps_references, mask, mask_arguments
from dshgate.gateway.text import clipped, visible
from dshgate.gateway.trust.audit import Audit
from dshgate.policy.decisions import matches

CHAIN_SECONDS = 25.0  # all rewrites of one result; HologramAgent gives up on a stage after 30 s
PARKED_SECONDS = 660.0  # past HologramAgent's longest call; a result that comes later is shown afresh
WATCHER_BACKLOG = 256  # calls that one watcher has yet to answer; it misses those beyond
REASON_CHARACTERS = 2000
_REMEMBERED_NAMES = 16_384
_DYNAMIC_TOOLS, _DYNAMIC_PLUGINS = "cordis_", "@"  # how their names start
_MOVED_REFERENCE = "The call ran, but its result is withheld: a rewrite added or moved a vault reference."
_RESULT_HOOKS = frozenset({"tools/execute", "tools/post-execute"})


@dataclass(frozen=True, slots=True)
class Outcome:
    """A result after the hooks. If `changed`, nothing else of the original may be shown, images included."""

    text: str
    failed: bool
    changed: bool = False
    contexts: list[str] = field(default_factory=list)


class Hooks:
    def __init__(self, plugins: Callable[[], Iterable[Plugin]], audit: Audit, approvals: Approvals) -> None:
        self.folders = Folders()
        self.audit = audit
        self.approvals = approvals
        self.hooking = lru_cache(_REMEMBERED_NAMES)(self._hooking)
        self._plugins = plugins
        self._takers: list[Plugin] = []
        self._prefixes: dict[str, str] = {}
        self._background: set[asyncio.Task[Any]] = set()
        self._backlog: Counter[str] = Counter()

    def refresh(self) -> None:
        plugins = list(self._plugins())
        self._takers = [plugin for plugin in plugins if _takes_part(plugin)]
        self._prefixes = {plugin.name: plugin.rules.prefix for plugin in plugins}
        self.hooking.cache_clear()

    @property
    def active(self) -> bool:
        return bool(self._takers)

    def covers(self, name: str, owner: str = "") -> bool:
        return bool(self._takers and self.hooking(name, owner))

    def decides_result(self, name: str) -> bool:
        return any(map(_decides_results, self.hooking(name, "")))

    def _hooking(self, name: str, owner: str) -> tuple[Plugin, ...]:
        """The plugins that hook this tool, in policy order. Its owner's hooks run in the call itself."""
        names = spellings(name, self._own_name(name, owner))
        takers = self._takers
        if name.startswith(_DYNAMIC_TOOLS):  # or the model's plugin could keep itself from being stopped
            takers = [plugin for plugin in takers if not plugin.name.startswith(_DYNAMIC_PLUGINS)]
        return tuple(
            plugin
            for plugin in takers
            if plugin.name != owner and any(matches(plugin.rules.hooks.tools, each) for each in names)
        )

    def _own_name(self, name: str, owner: str) -> str:
        return name.removeprefix(self._prefixes.get(owner, "")) if owner else ""

    def review(self, name: str, arguments: Mapping[str, Any], caller: Caller, owner: str = "") -> "Review":
        """A review that has asked nobody yet: for a result whose call the host never showed."""
        arguments = mask_arguments(arguments, caller.vault)
        own_name = self._own_name(name, owner)
        seen = (own_name, [arguments]) if owner else dsh_calls(name, arguments, self.folders)
        return Review(self, name, arguments, caller, owner, seen)

    async def before(
        self, name: str, arguments: Mapping[str, Any], caller: Caller, owner: str = "", *, settle: bool = True
    ) -> "Review":
        """Unless it is denied, the caller owes the review an `after` or an `abandon`."""
        review = self.review(name, arguments, caller, owner)
        try:
            await review.judge(settle)
        except BaseException:
            review.abandon()
            raise
        if review.decision == "deny":
            review.abandon()
        return review

    def around(self, own: OwnTool) -> OwnTool:
        """One of the gateway's own tools, put before the hooks as a host's would be."""

        async def run(arguments: dict[str, Any], caller: Caller) -> CallResult:
            if not self.covers(own.tool.name):
                return await own.run(arguments, caller)
            review = await self.before(own.tool.name, arguments, caller)
            if review.decision == "deny":
                raise Refused(review.reason)
            try:
                result = await own.run(arguments, caller)
                outcome = await review.after(result.text, not result.ok)
            finally:
                review.abandon()
            status = (result.status or CallFailed.status) if outcome.failed else 0
            texts = outcome.text, *outcome.contexts
            return CallResult([{"type": "text", "text": text} for text in texts], status)

        return OwnTool(own.tool, run)

    def has_room(self, watcher: Plugin) -> bool:
        return self._backlog[watcher.name] < WATCHER_BACKLOG

    def track(self, plugin: Plugin, task: "asyncio.Task[Any]") -> None:
        """Hold a task that no call may be waiting for."""

        def forget(_: object) -> None:
            self._background.discard(task)
            self._backlog[plugin.name] -= 1

        self._background.add(task)
        self._backlog[plugin.name] += 1
        task.add_done_callback(forget)

    async def close(self) -> None:
        """Let the watchers see the last calls. Comes before the plugins are stopped."""
        await drain(self._background)


class Review:
    """One call's way through the hooks."""

    def __init__(
        self,
        hooks: Hooks,
        name: str,
        arguments: dict[str, Any],
        caller: Caller,
        owner: str,
        seen: tuple[str, list[dict[str, Any]]],
    ) -> None:
        self.decision = "allow"
        self.reason = ""
        self._hooks = hooks
        self._name = name
        self._arguments = arguments
        self._caller = caller
        self._owner = owner
        self._seen = seen
        self._seats: dict[Plugin, Seat] = {}
        self._expiry: asyncio.TimerHandle | None = None

    async def judge(self, settle: bool) -> None:
        """Everyone is asked at once, and the first denial in policy order is the one reported."""
        self._seat_everyone()
        asking: dict[str, str] = {}
        for plugin, seat in list(self._seats.items()):
            if "deny" not in plugin.rules.hooks.may:
                continue
            verdict = await asyncio.shield(seat.verdict)
            self._record(plugin, verdict.decision)
            if refusal := _refusal(plugin, verdict):
                self.decision, self.reason = "deny", refusal
                return
            if verdict.decision == "ask" and plugin.rules.on_ask == "ask":
                asking[plugin.name] = _words(verdict.reason)
        if asking:
            await self._ask(asking, settle)
        self._expiry = asyncio.get_running_loop().call_later(PARKED_SECONDS, self.abandon)

    async def _ask(self, reasons: dict[str, str], settle: bool) -> None:
        """One question for all who ask: an approval works once, so a second question would spend it."""
        self.decision = "ask"
        self.reason = "; ".join(f"the plugin {name} asks: {reason}" for name, reason in reasons.items())
        if not settle:
            return
        question = Question(", ".join(reasons), self._name, self._arguments, "; ".join(reasons.values()))
        try:
            await self._hooks.approvals.decide(question, self._caller)
            self.decision, self.reason = "allow", ""
        except Refused as refusal:
            self.decision, self.reason = "deny", str(refusal)

    def _seat_everyone(self) -> None:
        """Runs again for the result, since the policy may have changed or a sandbox ended meanwhile."""
        former, self._seats = self._seats, {}
        for plugin in self._hooks.hooking(self._name, self._owner):
            if plugin in former and not former[plugin].lost:
                self._seats[plugin] = former.pop(plugin)
            elif plugin.rules.hooks.may or self._hooks.has_room(plugin):
                self._seats[plugin] = Seat(plugin, *self._seen)
                self._hooks.track(plugin, self._seats[plugin].verdict)
        for seat in former.values():
            seat.leave()

    async def after(self, text: str, failed: bool) -> Outcome:
        shown = mask(text, self._caller.vault)
        outcome = await self._pass_round(shown, failed, self._caller.vault)
        return outcome if outcome.changed else replace(outcome, text=text)

    async def _pass_round(self, shown: str, failed: bool, vault: Mapping[str, str]) -> Outcome:
        """Chain the rewrites in policy order; then the others see what the model will."""
        if self._expiry:
            self._expiry.cancel()
        try:
            self._seat_everyone()
            outcome = await self._chain(Outcome(shown, failed))
            if outcome.text != shown and not keeps_references(shown, outcome.text, vault):
                outcome = Outcome(_MOVED_REFERENCE, True)
            while self._seats:
                plugin, seat = self._seats.popitem()
                if self._hooks.has_room(plugin):
                    self._hooks.track(plugin, asyncio.create_task(_show(seat, outcome)))
                else:
                    seat.leave()
        finally:
            self.abandon()
        return replace(outcome, changed=(outcome.text, outcome.failed) != (shown, failed))

    async def after_value(self, value: Any, vault: Mapping[str, str]) -> tuple[Any, Outcome]:
        """`after` for a raw result of HologramAgent's. The value is returned in its own shape."""
        masked = mask(value, vault)
        shown, failed = result_text(self._name, self._arguments, masked, self._hooks.folders)
        outcome = await self._pass_round(shown, failed, vault)
        if outcome.changed:
            value = result_value(self._name, masked, outcome.text, outcome.failed)
        return value, outcome

    async def _chain(self, outcome: Outcome) -> Outcome:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + CHAIN_SECONDS
        for plugin in [plugin for plugin in self._seats if _decides_results(plugin)]:
            seat = self._seats.pop(plugin)
            try:
                rewrite = await seat.finish(outcome.text, outcome.failed, max(deadline - loop.time(), 0))
            except GatewayError as error:
                self._record(plugin, "withheld")
                return Outcome(_withheld(plugin, error), True)
            finally:
                seat.leave()
            outcome = self._apply(plugin, rewrite, outcome)
        return outcome

    def _apply(self, plugin: Plugin, rewrite: Rewrite, outcome: Outcome) -> Outcome:
        contexts = outcome.contexts + marked(plugin, rewrite.contexts)
        if "rewrite" in plugin.rules.hooks.may:
            if (rewrite.text, rewrite.failed) != (outcome.text, outcome.failed):
                self._record(plugin, "rewrite")
            return Outcome(rewrite.text, rewrite.failed, contexts=contexts)
        if rewrite.failed and not outcome.failed:
            self._record(plugin, "withheld")
            text = f"The call ran, but the plugin {plugin.name} denied its result: {_words(rewrite.text)}"
            return Outcome(text, True, contexts=contexts)
        return replace(outcome, contexts=contexts)

    def abandon(self) -> None:
        """No result will come. Safe to repeat."""
        if self._expiry:
            self._expiry.cancel()
        while self._seats:
            self._seats.popitem()[1].leave()

    def _record(self, plugin: Plugin, decision: str) -> None:
        # No reason is logged: reasons quote arguments, which the audit log never holds.
        self._hooks.audit.record(
            "verdict", plugin=plugin.name, tool=self._name, host=self._caller.host, decision=decision
        )


def _takes_part(plugin: Plugin) -> bool:
    """A plugin with a say is asked whatever its pin shows, so that a missing pin cannot excuse a call."""
    grant = plugin.rules.hooks
    has_hooks = bool(plugin.pin and plugin.pin.hooks and not plugin.fault)
    return bool(grant.tools) and (bool(grant.may) or has_hooks)


def _decides_results(plugin: Plugin) -> bool:
    may = plugin.rules.hooks.may
    return "rewrite" in may or ("deny" in may and bool(plugin.pin and _RESULT_HOOKS & set(plugin.pin.hooks)))


def _refusal(plugin: Plugin, verdict: Verdict) -> str | None:
    name, reason = plugin.name, _words(verdict.reason)
    if verdict.decision == "deny":
        return f"the plugin {name} denied this call: {reason}"
    if verdict.decision == "failed":
        return f"this call is denied, because the plugin {name} guards it and could not check it: {reason}"
    if verdict.decision == "ask" and plugin.rules.on_ask == "deny":
        return f"the plugin {name} asks for approval, which its `on_ask: deny` refuses: {reason}"
    return None


def _withheld(plugin: Plugin, error: GatewayError) -> str:
    cause = _words(str(error)) if isinstance(error, NoAnswer) else f"see `dshgate logs {plugin.name}`"
    return f"The call ran, but its result is withheld: the plugin {plugin.name} could not check it ({cause})."


def _words(reason: str) -> str:
    return clipped(visible(reason[: REASON_CHARACTERS + 1]), REASON_CHARACTERS) or "no reason was given"


async def _show(seat: Seat, outcome: Outcome) -> None:
    """Nobody waits for this, so what the plugin adds for the model goes out with its injected text."""
    try:
        with suppress(GatewayError):
            contexts = (await seat.finish(outcome.text, outcome.failed)).contexts
            if isinstance(contexts, list) and "prompt" in seat.plugin.rules.host:
                seat.plugin.injected.extend(t[:BLOCK_CHARACTERS] for t in contexts if isinstance(t, str))
    finally:
        seat.leave()
