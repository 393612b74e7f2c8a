"""The pipes to HA's kernel: one JSON object per line, with requests going both ways at once."""

import asyncio
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import orjson

from dshgate.gateway.errors import GatewayError
from dshgate.gateway.hosts.hologram.memory import BadMemory
from dshgate.gateway.text import clipped, visible

MAX_LINE = 1 << 20  # bytes; a longer line stops the kernel's reader for good
_MAX_ERROR = 4000  # characters

Handler: TypeAlias = Callable[[int, dict[str, Any]], Awaitable[Any]]  # the request's id and its params


class KernelError(GatewayError):
    """The kernel refused a request, or the request could not be sent."""


def log(text: str) -> None:
    """HA has no logging method: its own stderr is the only channel."""
    print("dshgate:", visible(text, keep="\n"), file=sys.stderr, flush=True)


class Link(asyncio.Protocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.last_answer = 0.0  # by the loop's clock
        self._handlers: Mapping[str, Handler] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._last_id = 0
        self._partial = b""

    async def open(self, incoming: int, outgoing: int, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers
        self._out, _ = await self._loop.connect_write_pipe(asyncio.Protocol, open(outgoing, "wb", 0))  # noqa: SIM115
        await self._loop.connect_read_pipe(lambda: self, open(incoming, "rb", 0))  # noqa: SIM115

    @property
    def busy(self) -> bool:
        return bool(self._serving)

    def request(self, method: str, params: Any = None) -> asyncio.Future[Any]:
        """Sent at once, so that many can be in flight. The future raises KernelError."""
        self._last_id += 1
        frame = {"id": self._last_id, "method": method} | ({} if params is None else {"params": params})
        line = orjson.dumps(frame, option=orjson.OPT_APPEND_NEWLINE)
        reply = self._loop.create_future()
        if self.closed.done():
            reply.set_exception(KernelError("HA has gone"))
        elif len(line) > MAX_LINE:
            reply.set_exception(KernelError(f"HA takes messages of up to 1 MiB, not {len(line)} bytes"))
        else:
            self._waiting[self._last_id] = reply
            self._out.write(line)
        return reply

    def tell(self, method: str, params: Any = None) -> asyncio.Future[Any]:
        """A request whose failure leaves nothing to be done."""
        reply = self.request(method, params)
        reply.add_done_callback(lambda _: reply.cancelled() or reply.exception())
        return reply

    def abort_all(self, *, but: int, reason: str) -> None:
        for request in list(self._serving.keys() - {but}):
            self._abort(request, reason)

    async def drain(self) -> None:
        while not self._out.is_closing() and (self._serving or self._out.get_write_buffer_size()):
            await asyncio.sleep(0.001)

    def data_received(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in filter(bytes.strip, lines):
            try:
                self._receive(orjson.loads(line))
            except (ValueError, TypeError, AttributeError):
                log(f"dropped {len(line)} bytes from HA that are no message")

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
        self.abort_all(but=0, reason="HA has gone")
        while self._waiting:
            self._waiting.popitem()[1].cancel()

    def _receive(self, frame: dict[str, Any]) -> None:
        request, method, params = frame.get("id", 0), frame.get("method"), frame.get("params") or {}
        if not method:
            reply = self._waiting.pop(request, None)
            if reply is None or reply.done():
                return
            if error := frame.get("error"):
                reply.set_exception(KernelError(str(error)))
            else:
                reply.set_result(frame.get("result"))
        elif request:
            self._serving[request] = self._loop.create_task(self._serve(request, method, params))
        elif method == "call.cancel":
            self._abort(params.get("call_id"), "cancelled")

    def _abort(self, request: Any, reason: str) -> None:
        """Answered here and now: HA counts two cancels that go unanswered as a crash."""
        if task := self._serving.get(request):
            task.cancel()
            self._answer(request, "error", reason)

    async def _serve(self, request: int, method: str, params: dict[str, Any]) -> None:
        try:
            if method not in self._handlers:
                raise GatewayError(f"dshgate has no method {method}")
            self._answer(request, "result", await self._handlers[method](request, params))
        except Exception as error:
            expected = isinstance(error, GatewayError | BadMemory)
            log(f"{method}: {error if expected else traceback.format_exc()}")
            self._answer(request, "error", clipped(visible(str(error) or repr(error)), _MAX_ERROR))

    def _answer(self, request: int, key: str, value: Any) -> None:
        if self._serving.pop(request, None) and not self._out.is_closing():
            frame = {"id": request} if value is None else {"id": request, key: value}
            self._out.write(orjson.dumps(frame, option=orjson.OPT_APPEND_NEWLINE))
            self.last_answer = self._loop.time()
