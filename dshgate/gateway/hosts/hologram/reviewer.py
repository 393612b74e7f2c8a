"""Puts HA's own calls before the plugins' hooks.

HA's stages fail open, but it reads the shared context back even after a crash or a timeout. So each step
first writes the worst outcome, and takes it back only once the hooks have answered.
"""

import asyncio
import os
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import orjson

from dshgate.gateway.hosts.hologram.calls import HOST, as_result
from dshgate.gateway.hosts.hologram.memory import BadMemory
from dshgate.gateway.hosts.hologram.segment import Field, Segment, SegmentFull, parse_objects
from dshgate.gateway.hosts.hologram.vault import Vault
from dshgate.gateway.runtime.hooks import Hooks, Review
from dshgate.gateway.runtime.messages import Caller
from dshgate.gateway.runtime.status import STATUS_TOOL
from dshgate.gateway.runtime.vault import mask_arguments

SKIP = "__arg_error"  # given this argument, the kernel shows its text instead of running the tool
UNCHECKED = "dshgate denied this call, because its hooks did not finish checking it."
WITHHELD = "The call ran, but dshgate withholds its result, because "
MAX_OPEN_CALLS = 1024
RESULT_SECONDS = 60.0  # HA's usual limit for a call; past it, the result's stage was probably skipped
SERIAL = "dshgate added this call so that the others run one at a time. Ignore it."
_SERIAL_TOOLS = ("files_read", "files_write", "files_edit", "files_ls")  # HA's that are not `parallel_safe`


@dataclass(frozen=True, slots=True)
class HostCall:
    id: str
    name: str
    plugin: str = field(compare=False)  # HA fills it in only for the tool stages
    arguments: dict[str, Any]

    @classmethod
    def of(cls, item: dict[str, Any]) -> "HostCall":
        call_id, name, plugin = (item.get(key) or "" for key in ("id", "name", "plugin"))
        return cls(call_id, name, plugin, item.get("arguments") or {})

    @property
    def key(self) -> tuple[str, str]:
        return self.id, self.name


OpenCalls: TypeAlias = dict[tuple[str, str], tuple[HostCall, Review]]


def refuse_in_batch(segment: Segment, items: list[dict[str, Any]], reasons: dict[int, str]) -> None:
    """A response would end the whole turn here, so each call is refused through its own arguments."""
    batch = [
        item | {"arguments": {SKIP: reasons[n]}} if n in reasons else item for n, item in enumerate(items)
    ]
    try:
        segment.write(Field.TOOL_CALLS, orjson.dumps(batch))
    except (SegmentFull, orjson.JSONEncodeError) as error:
        raise BadMemory(str(error)) from None


@contextmanager
def ending_the_turn_if_unreadable(segment: Segment) -> Iterator[None]:
    try:
        yield
    except BadMemory as error:
        segment.respond(f"dshgate ended this turn, because it could not check its tool calls: {error}")


class Reviewer:
    def __init__(self, hooks: Hooks, vault: Vault, own_tools: Container[str]) -> None:
        self._hooks, self._vault, self._own_tools = hooks, vault, own_tools
        # Allowed in `post_action`, and so not to be judged again; then running, and owed a result.
        self._cleared: OpenCalls = {}
        self._running: OpenCalls = {}
        self._rewritten = b""
        self._busy_at = 0.0
        self._mid_turn = False

    @property
    def awaits_results(self) -> bool:
        """Or further calls of the same turn, which a reload would leave with no hook."""
        waiting = self._mid_turn or bool(self._cleared or self._running)
        return waiting and time.monotonic() - self._busy_at < RESULT_SECONDS

    def forget_verdicts(self) -> None:
        """They were given under another policy."""
        while self._cleared:
            self._cleared.popitem()[1][1].abandon()

    def _covers(self, call: HostCall) -> bool:
        """The gateway's own path runs the hooks for its tools, whatever becomes of the stages."""
        return call.name not in self._own_tools and self._hooks.covers(call.name)

    async def _judge(self, call: HostCall) -> Review:
        self._busy_at = time.monotonic()
        arguments = mask_arguments(call.arguments, await self._vault.refresh())
        return await self._hooks.before(call.name, arguments, Caller(HOST))

    async def check_batch(self, segment: Segment) -> None:
        """`post_action`. Of calls that run in parallel, `before_toolcall` is shown only the first."""
        if not segment.responded:
            with ending_the_turn_if_unreadable(segment):
                await self._check_batch(segment)

    async def _check_batch(self, segment: Segment) -> None:
        original, items = segment.read(Field.TOOL_CALLS), segment.objects(Field.TOOL_CALLS)
        self._mid_turn, self._busy_at = bool(items), time.monotonic()
        batch = list(map(HostCall.of, items))
        calls = {n: call for n, call in enumerate(batch) if self._covers(call)}
        if not calls:
            return
        refuse_in_batch(segment, items, dict.fromkeys(calls, UNCHECKED))
        verdicts = await asyncio.gather(*map(self._clear, calls.values()))
        reasons = {n: reason for n, reason in zip(calls, verdicts, strict=True) if reason}
        if self._may_hide_a_result(batch):
            reasons[len(items)] = SERIAL
            # Some providers take only ids of nine letters and digits.
            items.append({"id": f"d{os.urandom(4).hex()}", "name": STATUS_TOOL.name})
        if reasons:
            refuse_in_batch(segment, items, reasons)
        else:
            segment.write(Field.TOOL_CALLS, original)

    def _may_hide_a_result(self, batch: list[HostCall]) -> bool:
        """Of results that arrive together, `after_toolcall` shows only the first.

        HA runs a batch in parallel only if each of its tools is `parallel_safe`, and none of ours is.
        """
        serial = any(call.name in self._own_tools or call.name in _SERIAL_TOOLS for call in batch)
        return len(batch) > 1 and not serial and any(self._hooks.decides_result(call.name) for call in batch)

    async def _clear(self, call: HostCall) -> str:
        """Why the call may not run; empty if it may."""
        if reason := _skipped(call):
            return reason
        review = await self._judge(call)
        if review.decision != "allow":
            return review.reason
        _keep(self._cleared, call, review)
        return ""

    async def check_call(self, segment: Segment) -> None:
        """`before_toolcall`."""
        if segment.responded:  # another plugin has denied it
            return None
        segment.respond(UNCHECKED)
        calls = map(HostCall.of, segment.objects(Field.TOOL_CALLS)[:1])
        for call in filter(self._covers, calls):
            if reason := _skipped(call):
                return segment.respond(reason)
            review = self._take_cleared(call) or await self._judge(call)
            if review.decision != "allow":
                return segment.respond(review.reason)
            _keep(self._running, call, review)
        return segment.withdraw_response()

    def _take_cleared(self, call: HostCall) -> Review | None:
        cleared, review = self._cleared.pop(call.key, (None, None))
        if review and cleared != call:  # another plugin has changed its arguments since
            review.abandon()
            return None
        return review

    async def check_result(self, segment: Segment) -> None:
        """`after_toolcall`. A denied call comes with no result, if it comes at all."""
        original = segment.read(Field.TOOL_RESULTS)
        try:
            call = HostCall.of((segment.objects(Field.TOOL_CALLS) or [{}])[0])
        except BadMemory:
            return _withhold(segment, HostCall.of({}), "it cannot read the call.")
        review = _take(self._running, call) or _take(self._cleared, call)
        try:
            if original and self._covers(call) and (review or original != self._rewritten):
                _withhold(segment, call, "its hooks did not finish checking it.")
                await self._rewrite(segment, call, review, original)
        finally:
            if review:
                review.abandon()
        return None

    async def _rewrite(
        self, segment: Segment, call: HostCall, review: Review | None, original: bytes
    ) -> None:
        raw = (parse_objects(original, Field.TOOL_RESULTS) or [{}])[0].get("result")
        if raw is None:  # the kernel's own tools do not show their results
            return segment.write(Field.TOOL_RESULTS, original)
        self._vault.learn(call.name, call.arguments)
        vault = await self._vault.refresh()
        review = review or self._hooks.review(call.name, call.arguments, Caller(HOST, vault=vault))
        value, outcome = await review.after_value(raw, vault)
        if not (outcome.changed or outcome.contexts):
            return segment.write(Field.TOOL_RESULTS, original)
        if outcome.contexts:
            value = as_result("\n\n".join([outcome.text, *outcome.contexts]), outcome.failed)
        try:
            _replace_result(segment, call, value, outcome.failed)
        except SegmentFull:
            _withhold(segment, call, "its rewrite is too large for HologramAgent's stages.")
        self._rewritten = segment.read(Field.TOOL_RESULTS)  # the same context can come round again
        return None


def _skipped(call: HostCall) -> str:
    """Denied outright, for a kernel that would run it all the same."""
    reason = call.arguments.get(SKIP)
    return reason if isinstance(reason, str) else ""


def _take(table: OpenCalls, call: HostCall) -> Review | None:
    return table.pop(call.key)[1] if call.key in table else None


def _keep(table: OpenCalls, call: HostCall, review: Review) -> None:
    """Many a call is never heard of again, and providers reuse ids."""
    if former := _take(table, call):
        former.abandon()
    table[call.key] = call, review
    if len(table) > MAX_OPEN_CALLS:
        table.pop(next(iter(table)))[1].abandon()


def _replace_result(segment: Segment, call: HostCall, value: Any, failed: bool) -> None:
    result = {"call_id": call.id, "name": call.name, "plugin": call.plugin, "success": not failed}
    segment.write(Field.TOOL_RESULTS, orjson.dumps([result | {"result": value}]))


def _withhold(segment: Segment, call: HostCall, cause: str) -> None:
    _replace_result(segment, call, as_result(WITHHELD + cause, True), True)
