"""One plugin's part in one call: what it is asked, under which deadline, and what counts as an answer."""

import asyncio
import itertools
from dataclasses import dataclass
from typing import Any

from dshgate.gateway.errors import CallFailed, GatewayError
from dshgate.gateway.runtime.supervisor import Plugin

HOOK_SECONDS = 10.0
MAX_CALLS = 100  # dsh calls for one call of the host's: one for each edit

_MILDEST_FIRST = ("allow", "ask", "deny")
_call_numbers = itertools.count(1)


class NoAnswer(CallFailed):
    """A failure in the gateway's own words. Any other may quote the plugin, and so a result that it saw."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """`decision` is allow, deny or ask, with the plugin's reason; or failed, with the cause."""

    decision: str
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Rewrite:
    text: str
    failed: bool
    contexts: Any = ()


class Seat:
    """Asks for the verdict at once. The call then stays parked in the sidecar until `finish` or `leave`."""

    def __init__(self, plugin: Plugin, name: str, calls: list[dict[str, Any]]) -> None:
        self.plugin = plugin
        self.seconds = min(plugin.rules.limits.timeout, HOOK_SECONDS)
        self._parked: list[str] = []
        self._parked_in: int | None = None  # the sandbox's pid
        self._failure: GatewayError | None = None
        self.verdict = asyncio.create_task(self._judge(name, calls))

    @property
    def lost(self) -> bool:
        """The sandbox has ended, and the parked call with it. Another may be running by now."""
        ended = not self.plugin.running or self.plugin.pid != self._parked_in
        return bool(self._parked) and self.verdict.done() and ended

    async def _judge(self, name: str, calls: list[dict[str, Any]]) -> Verdict:
        try:
            verdicts = [_verdict(reply) for reply in await self._park(name, calls)]
        except GatewayError as error:
            self._release()
            self._failure = error.with_traceback(None)
            return Verdict("failed", str(error))
        self._parked_in = self.plugin.pid
        return max(verdicts, key=lambda verdict: _MILDEST_FIRST.index(verdict.decision))

    async def _park(self, name: str, calls: list[dict[str, Any]]) -> list[Any]:
        if len(calls) > MAX_CALLS:
            raise NoAnswer(f"hooks can check at most {MAX_CALLS} edits in one call")
        self._parked = [f"hook-{next(_call_numbers)}" for _ in calls]
        binding = "deny" in self.plugin.rules.hooks.may
        requests = [
            {"callId": call_id, "name": name, "arguments": arguments, "binding": binding}
            for call_id, arguments in zip(self._parked, calls, strict=True)
        ]
        return await self._ask("hook/before", requests, self.seconds)

    async def finish(self, text: str, failed: bool, seconds: float = HOOK_SECONDS) -> Rewrite:
        """The result after this plugin's hooks. Raises GatewayError if it gives none."""
        await asyncio.shield(self.verdict)
        if self._failure:
            raise self._failure
        requests = [{"callId": call_id, "text": text, "isError": failed} for call_id in self._parked]
        replies = await self._ask("hook/after", requests, min(seconds, self.seconds))
        rewrites = [_rewrite(reply, text, self.plugin.rules.limits.result) for reply in replies]
        self._parked = []
        # Each edit of one call is shown the same result, and it must be rewritten only once.
        return max(rewrites, key=lambda rewrite: (rewrite.failed, rewrite.text != text))

    def leave(self) -> None:
        """Free what is still parked. A verdict in progress ends first, as it could park the call later."""
        if self.verdict.done():
            self._release()
        else:
            self.verdict.add_done_callback(lambda _: self._release())

    def _release(self) -> None:
        while self._parked:
            self.plugin.notify("hook/abandon", {"callId": self._parked.pop()})

    async def _ask(self, method: str, requests: list[dict[str, Any]], seconds: float) -> list[Any]:
        """One deadline covers the sandbox's start and every request."""
        if self.plugin.fault:
            raise NoAnswer(str(self.plugin.fault))
        try:
            async with asyncio.timeout(seconds):
                if len(requests) == 1:
                    return [await self.plugin.request(method, requests[0], seconds)]
                asked = (self.plugin.request(method, request, seconds) for request in requests)
                return list(await asyncio.gather(*asked))
        except TimeoutError:
            raise NoAnswer(f"it gave no answer within {seconds:.3g} s") from None


def _verdict(reply: Any) -> Verdict:
    if isinstance(reply, dict) and reply.get("decision") in _MILDEST_FIRST:
        reason = reply.get("reason")
        return Verdict(reply["decision"], reason if isinstance(reason, str) else "")
    raise NoAnswer("its answer is not a verdict")


def _rewrite(reply: Any, original: str, limit: int) -> Rewrite:
    fields = reply if isinstance(reply, dict) else {}
    text, failed = fields.get("text"), fields.get("isError")
    if not isinstance(text, str) or not isinstance(failed, bool):
        raise NoAnswer("its answer is not a result")
    if text != original and len(text.encode()) > max(limit, len(original.encode())):
        raise NoAnswer(f"its rewrite is larger than its `limits.result` of {limit} bytes")
    return Rewrite(text, failed, fields.get("contexts"))
