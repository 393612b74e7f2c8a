"""`tool.invoke`: the arguments come in a frame of shared memory, and the result goes back through it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias

import orjson

from dshgate.gateway.errors import BadUsage, CallFailed, GatewayError, Refused
from dshgate.gateway.hosts.hologram.link import MAX_LINE, KernelError, Link
from dshgate.gateway.hosts.hologram.memory import EXTRA_BLOCK, JSON, Arena, BadMemory, Reference
from dshgate.gateway.hosts.hologram.registry import Registry
from dshgate.gateway.hosts.hologram.vault import Vault
from dshgate.gateway.runtime.messages import Caller, CallResult

HOST = "hologram"
EARLY_SECONDS = 3  # how far ahead of the kernel's deadline we give up, so that no write races its release
ROOM_SECONDS = 2.0  # how long a large result waits for other calls to free the arena
_PLAIN_CALLER = Caller(HOST)
_WORST_BYTES_PER_CHARACTER = 6  # as JSON escapes it

Forward: TypeAlias = Callable[[str, dict[str, Any], Caller], Awaitable[CallResult]]


def as_result(text: str, failed: bool) -> Any:
    """HA prints any other successful value in Go's syntax."""
    return {"isError": True, "content": text} if failed else text


class Calls:
    def __init__(self, link: Link, arena: Arena, registry: Registry, vault: Vault, forward: Forward) -> None:
        self._link, self._arena, self._vault, self._forward = link, arena, vault, forward
        self._tools = registry.tools
        self._allocating = asyncio.Lock()

    async def invoke(self, request: int, params: dict[str, Any]) -> dict[str, Any]:
        frame = self._arena.parse(params.get("frame"))
        head = frame.part(0, params.get("args_len", 0))
        raw = self._arena.read(head)
        result = await self._result(params.get("name", ""), _arguments(raw))
        text = result.text
        if len(result.content) != 1 or result.content[0]["type"] != "text":
            text = "\n".join(filter(None, [text, await self._show_images(request, result)]))
        if result.status and result.denials:
            text = f"{text}\n\n{result.advice}"

        payload = orjson.dumps(as_result(text, not result.ok))
        room = frame.length - head.length
        if len(payload) > room:
            try:
                return {
                    "result_ref": self._arena.spell(await self._put(request, payload), JSON | EXTRA_BLOCK)
                }
            except KernelError:
                cut = f"\n[dshgate: cut short, as HologramAgent has no room for {len(payload)} bytes]"
                kept = text[: max(room // _WORST_BYTES_PER_CHARACTER - len(cut), 0)]
                payload = orjson.dumps(as_result(kept + cut, not result.ok))
        # The kernel releases a frame before its cancel can reach us.
        if self._arena.read(head) != raw:
            raise BadMemory("the call's frame has been given to another")
        tail = frame.part(head.length, len(payload))
        self._arena.write(tail, payload)
        return {"result_ref": self._arena.spell(tail, JSON)}

    async def _result(self, name: str, arguments: dict[str, Any]) -> CallResult:
        try:
            if (offer := self._tools.get(name)) is None:
                raise Refused(f"dshgate has no tool named {name!r:.100}")
            async with asyncio.timeout(offer.seconds - EARLY_SECONDS):
                vault = await self._vault.filled_into(name, arguments)
                caller = Caller(HOST, vault=vault) if vault else _PLAIN_CALLER
                return await self._forward(offer.tool.name, arguments, caller)
        except TimeoutError:
            return CallResult.of_error(
                CallFailed(f"{name} ran for as long as HologramAgent waits, and was cancelled")
            )
        except GatewayError as error:
            return CallResult.of_error(error)

    async def _show_images(self, request: int, result: CallResult) -> str:
        """Hands the result's images to the kernel, and says so."""
        blocks = [
            {"type": "image_url", "image_url": {"url": f"data:{block['mimeType']};base64,{block['data']}"}}
            for block in result.content
            if block["type"] == "image"
        ]
        if not blocks:
            return ""
        images = f"{len(blocks)} image{'s' * (len(blocks) > 1)}"
        payload = orjson.dumps(blocks)
        try:
            if len(payload) < MAX_LINE - 1000:
                await self._link.request("io.setToolBlocks", {"blocks": blocks})
            else:
                block = await self._put(request, payload)
                taken = self._link.tell("io.setToolBlocks", {"blocks_ref": self._arena.spell(block, JSON)})
                taken.add_done_callback(lambda _: self._free(block))
                await asyncio.shield(taken)
        except KernelError as error:
            return f"[dshgate: HologramAgent did not take {images}: {error}]"
        return f"[{images} attached]"

    async def _put(self, request: int, payload: bytes) -> Reference:
        """Into a block of its own. The arena is common to all plugins, so it may be full for a moment."""
        if len(payload) >= self._arena.size:
            raise KernelError(f"its shared memory holds {self._arena.size} bytes")
        async with self._allocating:
            patience = asyncio.get_running_loop().time() + ROOM_SECONDS
            while asyncio.get_running_loop().time() < patience:
                with suppress(KernelError):
                    return await self._allocate(request, payload)
                await asyncio.sleep(0.005)
            return await self._allocate(request, payload)

    async def _allocate(self, request: int, payload: bytes) -> Reference:
        granted = self._link.request("arena.alloc", {"size": len(payload), "call_id": request})
        try:
            block = self._arena.parse((await asyncio.shield(granted))["ref"]).part(0, len(payload))
            self._arena.write(block, payload)
        except (asyncio.CancelledError, BadMemory):
            granted.add_done_callback(self._free_unused)
            raise
        return block

    def _free_unused(self, granted: asyncio.Future[Any]) -> None:
        if not granted.cancelled() and not granted.exception():
            self._free(self._arena.parse(granted.result()["ref"]))

    def _free(self, block: Reference) -> None:
        self._link.tell("arena.free", {"ref": self._arena.spell(block)})


def _arguments(raw: bytes) -> dict[str, Any]:
    """The kernel writes only objects. Anything else may be another call's bytes, so no result goes there."""
    try:
        arguments = orjson.loads(raw or b"null")
    except orjson.JSONDecodeError as error:
        raise BadUsage(f"the arguments are not JSON: {error.msg}") from None
    if not isinstance(arguments, dict | None):
        raise BadUsage("the arguments are not a JSON object")
    return arguments or {}
