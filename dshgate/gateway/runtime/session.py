"""The conversation with one sidecar: requests under deadlines, and the few things that it may say."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from dshgate.gateway.errors import CallFailed, GatewayError
from dshgate.gateway.runtime.channel import Breach, Channel
from dshgate.gateway.runtime.exchange import Exchange, Pending
from dshgate.gateway.text import clipped

GRACE_SECONDS = 2.0  # for a cancelled request to end, before the sandbox is killed
MAX_ASKS = 8  # approvals in one call
MAX_DEPTH = 200
_ERROR_CHARACTERS = 4000
# A weak password can be part of one of these, and scrubbing it out would garble the frame.
_PROTOCOL_WORDS = frozenset(
    {"isError", "content", "contexts", "type", "text", "image", "data", "mimeType", "message", "code"}
    | {"decision", "allow", "deny", "ask", "reason", "sections", "messages", "approval", "request", "inject"}
    | {"denied", "kind", "target", "read", "write", "exec", "env", "host"}
)


class SidecarError(CallFailed):
    def __init__(self, message: str, code: object) -> None:
        super().__init__(message)
        self.code = code


def _scrubbed(value: Any, scrub: Callable[[str], str], depth: int = 0) -> Any:
    if isinstance(value, str):
        return value if value in _PROTOCOL_WORDS else scrub(value)
    if depth > MAX_DEPTH:
        raise Breach(f"it sent a value nested over {MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_scrubbed(item, scrub, depth + 1) for item in value]
    if isinstance(value, dict):
        return {_scrubbed(key, scrub): _scrubbed(item, scrub, depth + 1) for key, item in value.items()}
    return value


class Session:
    def __init__(
        self,
        name: str,
        notices: Mapping[str, Callable[[dict[str, Any]], None]],
        kill: Callable[[str, str], None],
        scrub: Callable[[str], str] | None,
    ) -> None:
        self._name, self._notices, self._kill, self._scrub = name, notices, kill, scrub
        self.channel = Channel(self._receive, lambda breach: kill("protocol", breach))
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._pending: dict[int, Pending] = {}
        self._failure: GatewayError | None = None

    def request(
        self, method: str, params: object, seconds: float, overdue: str, exchange: Exchange | None = None
    ) -> "asyncio.Future[Any]":
        """The reply, or CallFailed(`overdue`) at the deadline. Cancelling the future cancels the request."""
        if self._failure:
            raise self._failure
        number = next(self._ids)
        self._send(id=number, method=method, params=params)
        reply = self._loop.create_future()
        timer = self._loop.call_later(seconds, self._expire, number)
        self._pending[number] = Pending(reply, exchange, timer, self._loop.time() + seconds, overdue)
        reply.add_done_callback(lambda _: self._cancel(number))
        return reply

    def notify(self, method: str, params: object) -> None:
        self._send(method=method, params=params)

    def _send(self, **message: object) -> None:
        if self.channel.is_backed_up:
            raise CallFailed(f"the plugin {self._name} is not reading its requests")
        try:
            self.channel.send(**message)
        except ValueError as error:
            raise CallFailed(f"the request cannot be passed to the plugin {self._name}: {error}") from None

    def fail(self, failure: GatewayError, only: Callable[[Exchange], bool] | None = None) -> None:
        """Answer every open request with the failure, or `only` some of them."""
        if not only:
            self._failure = failure
        for number, pending in list(self._pending.items()):
            if not only:
                self._pending.pop(number).end()
            if not pending.reply.done() and (not only or (pending.exchange and only(pending.exchange))):
                pending.reply.set_exception(failure)

    def _expire(self, number: int) -> None:
        if not (pending := self._pending[number]).reply.done():
            pending.reply.set_exception(CallFailed(pending.overdue))

    def _cancel(self, number: int) -> None:
        """The maker has its answer. If the sidecar did not give it, the sidecar must now let go."""
        if pending := self._pending.get(number):
            pending.end()
            self.channel.send(method="cancel", params={"id": number})
            reason = f"it ignored a cancelled call for {GRACE_SECONDS:g} s (see `limits.timeout`)"
            pending.timer = self._loop.call_later(GRACE_SECONDS, self._kill, "timeout", reason)

    def _receive(self, message: dict[str, Any]) -> None:
        if self._failure:
            return
        if self._scrub:
            message = {key: _scrubbed(value, self._scrub) for key, value in message.items()}
        if "method" not in message:
            self._answered(message)
            return
        method, params = message["method"], message.get("params")
        if not isinstance(method, str) or not isinstance(params, dict):
            raise Breach("it sent a request without a method or its params")
        if method == "approval" and type(message.get("id")) is int:
            self._asked(message["id"], params)
        elif method in self._notices:
            self._notices[method](params)
        else:
            raise Breach("it sent an unknown request")

    def _answered(self, message: dict[str, Any]) -> None:
        number = message.get("id")
        if type(number) is not int or not (pending := self._pending.pop(number, None)):
            raise Breach("it answered a request that is not open")
        pending.end()
        if pending.reply.done():
            return
        if "error" not in message:
            pending.reply.set_result(message.get("result"))
            return
        error = message["error"] if isinstance(message["error"], dict) else {}
        text = error["message"] if isinstance(error.get("message"), str) else "it gave no reason"
        pending.reply.set_exception(SidecarError(clipped(text, _ERROR_CHARACTERS), error.get("code")))

    def _asked(self, question: int, params: dict[str, Any]) -> None:
        """An ask counts only within a call, and is about that call, whatever tool the sidecar names."""
        number = params["request"] if type(params.get("request")) is int else 0
        pending, reason = self._pending.get(number), params.get("reason")
        approve = pending and pending.exchange and pending.exchange.approve
        if not pending or not approve or pending.reply.done() or pending.asking or pending.asks >= MAX_ASKS:
            if self.channel.is_backed_up:
                raise Breach("it asks without reading the answers")
            self.channel.send(id=question, result="rejected")
            return
        pending.asks += 1
        pending.timer.cancel()  # a person's time is not the plugin's
        remaining = pending.deadline - self._loop.time()

        async def ask() -> None:
            allowed = False
            try:
                allowed = await approve(reason if isinstance(reason, str) else "")
            finally:
                self.channel.send(id=question, result="allowed-once" if allowed else "rejected")
                pending.asking = None
                if not pending.reply.done():
                    pending.deadline = self._loop.time() + remaining
                    pending.timer = self._loop.call_later(max(remaining, 0), self._expire, number)

        pending.asking = self._loop.create_task(ask())
