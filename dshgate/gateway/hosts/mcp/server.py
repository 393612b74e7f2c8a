"""One MCP connection: reads requests strictly, runs each as a task, and ends once they are answered."""

import asyncio
import signal
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from dshgate.gateway.hosts.mcp import protocol
from dshgate.gateway.hosts.mcp.elicitation import Elicitation
from dshgate.gateway.hosts.mcp.offerings import Offerings
from dshgate.gateway.hosts.mcp.protocol import Json, Peer, RpcError
from dshgate.gateway.hosts.mcp.stdio import MAX_LINE_BYTES, Stdio
from dshgate.gateway.jsonio import parse_strictly
from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.text import clipped, visible

OPEN_REQUESTS = 256  # with this many running, no further line is read
SUBSCRIPTIONS = 64
GRACE_SECONDS = 5.0  # after a signal: for running requests to end, and again for the host to read

_LISTS = ("tools", "prompts")
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}  # an edit to the policy can change a list at any time
_STATELESS_RESULT = {"resultType": "complete", "_meta": {protocol.META + "serverInfo": protocol.SERVER_INFO}}

Id = str | int


class Server:
    def __init__(self, gateway: Gateway, stdio: Stdio) -> None:
        self._stdio = stdio
        self._offerings = Offerings(gateway)
        self._elicitation = Elicitation(self._send)
        self._greeted: Peer | None = None
        self._running: dict[Id, asyncio.Task[None]] = {}
        self._subscriptions: dict[Id, Json] = {}
        self._lists = self._current_lists()
        self._methods: dict[str, Callable[[Peer, Json], Awaitable[Json]]] = {
            "initialize": self._initialize,
            "server/discover": self._discover,
            "ping": self._ping,
            "tools/list": partial(self._list, "tools"),
            "tools/call": self._call_tool,
            "prompts/list": partial(self._list, "prompts"),
            "prompts/get": self._get_prompt,
        }
        gateway.on_change(self._announce_changes)

    async def serve(self) -> None:
        """Until stdin ends and all is answered, or a signal comes, or the host stops listening."""
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        self._stdio.start(self._receive)
        finished = asyncio.create_task(self._finish())
        endings = [finished, *map(asyncio.create_task, (signalled.wait(), self._stdio.broken.wait()))]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if not finished.done() and not self._stdio.broken.is_set():
            self._stdio.stop_reading()
            await asyncio.wait([finished], timeout=GRACE_SECONDS)
        for ending in endings:
            ending.cancel()
        await self._abort()

    async def _finish(self) -> None:
        await self._stdio.ended.wait()
        self._elicitation.close()
        if self._running:
            await asyncio.wait(self._running.values())
        while self._subscriptions:
            request_id, _ = self._subscriptions.popitem()
            self._send({"id": request_id, "result": _STATELESS_RESULT | _stream(request_id)})
        await self._stdio.flushed.wait()

    async def _abort(self) -> None:
        self._stdio.start(lambda _: None)
        self._elicitation.close()
        for request_id, task in self._running.items():
            task.cancel()
            self._refuse(request_id, RpcError(protocol.INTERNAL_ERROR, "dshgate was told to stop"))
        flushed = asyncio.create_task(self._stdio.flushed.wait())
        await asyncio.wait([flushed, *self._running.values()], timeout=GRACE_SECONDS)
        flushed.cancel()

    def _send(self, message: Json) -> None:
        message["jsonrpc"] = "2.0"
        self._stdio.send(message)

    def _refuse(self, request_id: Any, error: RpcError) -> None:
        self._send({"id": request_id if protocol.is_id(request_id) else None, "error": error.body})

    def _receive(self, line: bytes | None) -> None:
        message: Json = {}
        try:
            message = _parse(line)
            self._route(message)
        except RpcError as error:
            self._refuse(message.get("id"), error)

    def _route(self, message: Json) -> None:
        method, request_id = message.get("method"), message.get("id")
        if method is None and ("result" in message or "error" in message):
            self._elicitation.answer(str(request_id), None if "error" in message else message["result"])
        elif message.get("jsonrpc") != "2.0" or not isinstance(method, str):
            raise RpcError(protocol.INVALID_REQUEST, 'a request needs "jsonrpc": "2.0" and a `method`')
        elif "id" in message:
            self._start(message["id"], method, protocol.object_field(message, "params"))
        elif method == "notifications/cancelled" and isinstance(params := message.get("params"), dict):
            self._cancel(params.get("requestId"))

    def _start(self, request_id: Any, method: str, params: Json) -> None:
        if not protocol.is_id(request_id) or request_id in self._running or request_id in self._subscriptions:
            raise RpcError(
                protocol.INVALID_REQUEST, "an `id` must be a string or an integer that is not in use"
            )
        peer = protocol.stateless_peer(params)
        if method == "subscriptions/listen" and peer:
            self._subscribe(request_id, protocol.object_field(params, "notifications"))
            return
        if method not in self._methods:
            raise RpcError(
                protocol.METHOD_NOT_FOUND, f"dshgate has no method {clipped(visible(method), 100)}"
            )
        if method == "initialize":  # at once: the host may not wait for the answer before it goes on
            self._greeted = Peer(elicits=protocol.has_forms(params.get("capabilities")))
        answer = self._answer(request_id, method, peer or self._greeted or Peer(), params)
        self._running[request_id] = task = asyncio.create_task(answer)
        task.add_done_callback(partial(self._forget, request_id))
        self._stdio.hold(len(self._running) >= OPEN_REQUESTS)

    async def _answer(self, request_id: Id, method: str, peer: Peer, params: Json) -> None:
        try:
            result = await self._methods[method](peer, params)
            reply = {"result": _STATELESS_RESULT | result if peer.stateless else result}
        except RpcError as error:
            reply = {"error": error.body}
        except Exception:  # a fault of ours must not leave the host waiting
            traceback.print_exc()
            reply = {"error": RpcError(protocol.INTERNAL_ERROR, "dshgate failed; see its stderr").body}
        self._forget(request_id, asyncio.current_task())  # the host may use the id again at once
        self._send({"id": request_id} | reply)

    def _forget(self, request_id: Id, task: object) -> None:
        if self._running.get(request_id) is task:
            del self._running[request_id]
            self._stdio.hold(False)

    def _cancel(self, request_id: Any) -> None:
        if protocol.is_id(request_id):
            self._subscriptions.pop(request_id, None)
            if task := self._running.get(request_id):
                task.cancel()

    async def _initialize(self, _: Peer, params: Json) -> Json:
        wanted, known = protocol.text_field(params, "protocolVersion"), protocol.HANDSHAKE_VERSIONS
        return {
            "protocolVersion": wanted if wanted in known else known[-1],
            "capabilities": protocol.CAPABILITIES,
            "serverInfo": protocol.SERVER_INFO,
        } | await self._offerings.instructions()

    async def _discover(self, *_: object) -> Json:
        versions = [*protocol.STATELESS_VERSIONS, *protocol.HANDSHAKE_VERSIONS]
        about: Json = {"supportedVersions": versions, "capabilities": protocol.CAPABILITIES}
        return _STATELESS_RESULT | _UNCACHED | about | await self._offerings.instructions()

    async def _ping(self, *_: object) -> Json:
        return {}

    async def _list(self, kind: str, peer: Peer, params: Json) -> Json:
        if params.get("cursor") is not None:
            raise RpcError(protocol.INVALID_PARAMS, "dshgate gives each list whole, so no cursor is valid")
        listed: Json = {kind: self._lists[kind]}
        return listed | _UNCACHED if peer.stateless else listed

    def _call_tool(self, peer: Peer, params: Json) -> Awaitable[Json]:
        return self._elicitation.run(peer, params, partial(self._offerings.call_tool, params))

    def _get_prompt(self, peer: Peer, params: Json) -> Awaitable[Json]:
        return self._elicitation.run(peer, params, partial(self._offerings.get_prompt, params))

    def _subscribe(self, request_id: Id, wanted: Json) -> None:
        if len(self._subscriptions) >= SUBSCRIPTIONS:
            raise RpcError(protocol.INVALID_REQUEST, f"at most {SUBSCRIPTIONS} subscriptions can be open")
        agreed = {key: True for kind in _LISTS if wanted.get(key := f"{kind}ListChanged") is True}
        self._subscriptions[request_id] = agreed
        params = _stream(request_id) | {"notifications": agreed}
        self._send({"method": "notifications/subscriptions/acknowledged", "params": params})

    def _current_lists(self) -> dict[str, list[Json]]:
        return {"tools": self._offerings.tools(), "prompts": self._offerings.prompts()}

    def _announce_changes(self) -> None:
        former, self._lists = self._lists, self._current_lists()
        for kind in _LISTS:
            if former[kind] == self._lists[kind]:
                continue
            method = f"notifications/{kind}/list_changed"
            if self._greeted:
                self._send({"method": method})
            for request_id, agreed in self._subscriptions.items():
                if f"{kind}ListChanged" in agreed:
                    self._send({"method": method, "params": _stream(request_id)})


def _stream(request_id: Id) -> Json:
    return {"_meta": {protocol.META + "subscriptionId": request_id}}


def _parse(line: bytes | None) -> Json:
    if line is None:
        raise RpcError(protocol.INVALID_REQUEST, f"a message may be at most {MAX_LINE_BYTES >> 20} MiB")
    try:
        message = parse_strictly(line)
    except ValueError as error:
        raise RpcError(protocol.PARSE_ERROR, f"this line is not strict JSON: {error}") from None
    if not isinstance(message, dict):
        raise RpcError(protocol.INVALID_REQUEST, "a message must be one object; batches are refused")
    return message
