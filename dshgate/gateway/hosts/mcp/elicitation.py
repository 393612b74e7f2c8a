"""Puts a question to the host's user.

After a handshake the server sends a request of its own. A stateless host is answered "input required"
and repeats its request with the user's reply; the call waits here meanwhile, so that it runs only once.
"""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from dshgate.gateway.hosts.mcp.protocol import INVALID_PARAMS, Json, Peer, RpcError, object_field
from dshgate.gateway.runtime.messages import Caller, Question
from dshgate.gateway.text import clipped, visible

HOST = "mcp"
ANSWER_SECONDS = 600.0
OPEN_QUESTIONS = 32  # more than this at once are declined
SHOWN_CHARACTERS = 8000

Work = Callable[[Caller], Coroutine[Any, Any, Json]]

# Some hosts accept a form that has no field without showing it.
_FORM = {
    "type": "object",
    "properties": {"allow": {"type": "boolean", "title": "Allow once", "default": True}},
}


def _request(question: Question) -> Json:
    arguments = visible(json.dumps(question.arguments, ensure_ascii=False))
    if (hidden := len(arguments) - SHOWN_CHARACTERS) > 0:
        arguments = f"{arguments[:SHOWN_CHARACTERS]}\nWARNING: {hidden} more characters are not shown."
    lines = [
        f"Allow this call of {clipped(visible(question.tool), 200)}?",
        f"Plugin: {visible(question.plugin)}",
        f"Reason given: {clipped(visible(question.reason), SHOWN_CHARACTERS)}",
        f"Arguments: {arguments}",
    ]
    return {"method": "elicitation/create", "params": {"message": "\n".join(lines), "requestedSchema": _FORM}}


def _allows(reply: Any) -> bool:
    if not isinstance(reply, dict) or reply.get("action") != "accept":
        return False
    content = reply.get("content") or {}
    return isinstance(content, dict) and content.get("allow", True) is True


class _Call:
    """A stateless host's call, across the requests that it takes."""

    def __init__(self, subject: object) -> None:
        self.subject = subject
        self.steps: asyncio.Queue[tuple[str, Json] | None] = asyncio.Queue()  # questions, then None
        self.task: asyncio.Task[Json]


class Elicitation:
    def __init__(self, send: Callable[[Json], None]) -> None:
        self._send = send
        self._answers: dict[str, asyncio.Future[bool]] = {}
        self._suspended: dict[str, tuple[_Call, asyncio.TimerHandle]] = {}
        self._closed = False
        self._mute = Caller(HOST)
        self._asking = Caller(HOST, self._ask_by_request)

    def run(self, peer: Peer, params: Json, work: Work) -> Awaitable[Json]:
        """Do a request's work, with whatever way of asking this host has."""
        if peer.stateless and (peer.elicits or params.get("requestState") is not None):
            return self._run_in_rounds(params, work)
        return work(self._asking if peer.elicits else self._mute)

    def answer(self, token: str, reply: Any) -> None:
        if (answer := self._answers.get(token)) and not answer.done():
            answer.set_result(_allows(reply))

    def close(self) -> None:
        """No reply can come any more, so every question is declined."""
        self._closed = True
        for token in self._answers:
            self.answer(token, None)
        for token in list(self._suspended):
            self._give_up(token)

    async def _ask(self, question: Question, put: Callable[[str, Json], None]) -> bool:
        if self._closed or len(self._answers) + len(self._suspended) >= OPEN_QUESTIONS:
            return False
        token = os.urandom(16).hex()
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._answers[token] = answer
        try:
            put(token, _request(question))
            with suppress(TimeoutError):
                return await asyncio.wait_for(answer, ANSWER_SECONDS)
            return False
        finally:
            del self._answers[token]

    async def _ask_by_request(self, question: Question) -> bool:
        def put(token: str, request: Json) -> None:
            def withdraw(answer: "asyncio.Future[bool]") -> None:
                if answer.cancelled():
                    self._send({"method": "notifications/cancelled", "params": {"requestId": token}})

            self._answers[token].add_done_callback(withdraw)
            self._send({"id": token} | request)

        return await self._ask(question, put)

    async def _run_in_rounds(self, params: Json, work: Work) -> Json:
        subject = params.get("name"), params.get("arguments")
        token = params.get("requestState")
        call = self._begin(subject, work) if token is None else self._resume(subject, str(token), params)
        try:
            step = await call.steps.get()
        except asyncio.CancelledError:
            call.task.cancel()
            raise
        if step is None:
            return call.task.result()
        token, request = step
        expiry = asyncio.get_running_loop().call_later(ANSWER_SECONDS, self._give_up, token)
        self._suspended[token] = call, expiry
        return {"resultType": "input_required", "inputRequests": {"approval": request}, "requestState": token}

    def _begin(self, subject: object, work: Work) -> _Call:
        call = _Call(subject)

        async def ask(question: Question) -> bool:
            return await self._ask(question, lambda *step: call.steps.put_nowait(step))

        call.task = asyncio.create_task(work(Caller(HOST, ask)))
        call.task.add_done_callback(lambda _: call.steps.put_nowait(None))
        return call

    def _resume(self, subject: object, token: str, params: Json) -> _Call:
        reply = object_field(params, "inputResponses").get("approval")
        if token not in self._suspended or self._suspended[token][0].subject != subject:
            raise RpcError(INVALID_PARAMS, "this `requestState` is spent, expired or another call's")
        call, expiry = self._suspended.pop(token)
        expiry.cancel()
        self.answer(token, reply)
        return call

    def _give_up(self, token: str) -> None:
        call, expiry = self._suspended.pop(token)
        expiry.cancel()
        call.task.cancel()
