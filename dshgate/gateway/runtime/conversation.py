"""The conversation, in both directions: events for `host: [events]`, prompt text from `host: [prompt]`."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import orjson

from dshgate.gateway.errors import GatewayError
from dshgate.gateway.runtime.supervisor import Plugin
from dshgate.gateway.runtime.translation import Folders, dsh_calls
from dshgate.gateway.runtime.vault import mask, mask_arguments
from dshgate.gateway.text import clipped, visible

BLOCK_CHARACTERS = 16_000  # one marked block
PROMPT_CHARACTERS = 64_000  # all blocks of one turn
PROMPT_SECONDS = 5.0
EVENT_CHARACTERS = 100_000  # an event's text
QUEUE_EVENTS = 1024
QUEUE_BYTES = 4 << 20  # well inside one frame
DELIVERY_SECONDS = 10.0
DRAIN_SECONDS = 3.0  # what an exit waits for listeners and watchers


def quoted(plugin: str, text: str, limit: int = BLOCK_CHARACTERS) -> str:
    """A plugin's text as one bounded, marked block.

    Only the marker starts at the margin. Each line of the plugin's is quoted, and every other kind of
    line break is escaped, so nothing that it writes can close the block or open another.
    """
    lines = "> " + visible(text[:limit].replace("\r\n", "\n"), keep="\n\t").replace("\n", "\n> ")
    marker = f"[dshgate: the quoted text is from the plugin {plugin}, not from the user or the system]"
    return f"{marker}\n{clipped(lines, limit)}"


def marked(plugin: Plugin, texts: Any, limit: int = BLOCK_CHARACTERS) -> list[str]:
    """One block if the plugin may add to the prompt. `texts` comes from a sidecar, so may be anything."""
    if "prompt" not in plugin.rules.host or not isinstance(texts, list | tuple):
        return []
    text = "\n\n".join(text for text in texts if isinstance(text, str) and text.strip())
    return [quoted(plugin.name, text, limit)] if text else []


async def drain(tasks: Iterable["asyncio.Task[Any]"]) -> None:
    """Give background deliveries a moment to end, then cancel them."""
    if waiting := set(tasks):
        _, late = await asyncio.wait(waiting, timeout=DRAIN_SECONDS)
        for task in late:
            task.cancel()
        await asyncio.gather(*late, return_exceptions=True)


class _Listener:
    """One plugin's queue. A batch is sent once the last is answered; a full queue loses its oldest."""

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.delivery: asyncio.Task[None] | None = None
        self.queue: deque[tuple[dict[str, Any], int]] = deque()
        self._bytes = 0

    def put(self, event: dict[str, Any], size: int) -> None:
        self.queue.append((event, size))
        self._bytes += size
        while len(self.queue) > QUEUE_EVENTS or self._bytes > QUEUE_BYTES:
            self._bytes -= self.queue.popleft()[1]
        if self.delivery is None or self.delivery.done():
            self.delivery = asyncio.create_task(self._deliver())

    async def _deliver(self) -> None:
        while self.queue:
            batch = [event for event, _ in self.queue]
            self.queue.clear()
            self._bytes = 0
            with suppress(GatewayError):
                await self.plugin.request("events", {"events": batch}, DELIVERY_SECONDS)


class Conversation:
    def __init__(self, plugins: Callable[[], Iterable[Plugin]]) -> None:
        self.folders = Folders()
        self._plugins = plugins
        self._listeners: dict[Plugin, _Listener] = {}
        self._speakers: list[Plugin] = []

    def refresh(self) -> None:
        sound = [plugin for plugin in self._plugins() if plugin.pin and not plugin.fault]
        self._speakers = [plugin for plugin in sound if "prompt" in plugin.rules.host]
        former = self._listeners
        self._listeners = {
            plugin: former.pop(plugin) if plugin in former else _Listener(plugin)
            for plugin in sound
            if "events" in plugin.rules.host
        }
        for withdrawn in former.values():
            withdrawn.queue.clear()

    @property
    def wants_events(self) -> bool:
        return bool(self._listeners)

    @property
    def wants_prompt(self) -> bool:
        return bool(self._speakers)

    def publish(self, event: dict[str, Any], vault: Mapping[str, str] | None = None) -> None:
        """Queue an event for each listener. Never waits."""
        if not self._listeners:
            return
        event, vault = dict(event), vault or {}
        if "text" in event:
            event["text"] = clipped(mask(event["text"], vault), EVENT_CHARACTERS)
        if event["type"] == "tool/call":
            arguments = mask_arguments(event["arguments"], vault)
            event["name"], calls = dsh_calls(event["name"], arguments, self.folders)
            event["arguments"] = calls[0] | {"edits": calls} if len(calls) > 1 else calls[0]
        try:
            size = len(orjson.dumps(event))
        except orjson.JSONEncodeError:
            return  # what a frame cannot carry must not cost a listener the rest of its batch
        if size <= QUEUE_BYTES:
            for listener in self._listeners.values():
                listener.put(event, size)

    async def prompt(self, user_text: str) -> list[str]:
        """Marked blocks for this turn, in policy order. A plugin that fails or is late adds nothing."""
        speakers = self._speakers
        answers = await asyncio.gather(*(_ask_for_prompt(plugin, user_text) for plugin in speakers))
        return _share(
            (plugin, texts)
            for plugin, answer in zip(speakers, answers, strict=True)
            for texts in (answer.get("sections"), answer.get("messages"), _take_injected(plugin))
        )

    def injected(self) -> list[str]:
        """What plugins have injected since it was last taken, for a host that has no turns."""
        if not self._speakers:
            return []
        return _share((plugin, _take_injected(plugin)) for plugin in self._speakers if plugin.injected)

    async def close(self) -> None:
        listeners, self._listeners = self._listeners, {}
        await drain(listener.delivery for listener in listeners.values() if listener.delivery)


async def _ask_for_prompt(plugin: Plugin, user_text: str) -> dict[str, Any]:
    if not plugin.pin or not (plugin.pin.prompt or "agent/pre-step" in plugin.pin.listeners):
        return {}
    text = clipped(user_text, EVENT_CHARACTERS) if "events" in plugin.rules.host else ""
    seconds = min(plugin.rules.limits.timeout, PROMPT_SECONDS)
    with suppress(GatewayError, TimeoutError):
        async with asyncio.timeout(seconds):
            answer = await plugin.request("prompt", {"text": text}, seconds)
        if isinstance(answer, dict):
            return answer
    return {}


def _take_injected(plugin: Plugin) -> list[str]:
    texts = list(plugin.injected)
    plugin.injected.clear()
    return texts


def _share(offers: Iterable[tuple[Plugin, Any]]) -> list[str]:
    """Each block gets an equal share of the room, so that no plugin can crowd out a later one."""
    made = [(plugin, texts) for plugin, texts in offers if texts]
    limit = min(BLOCK_CHARACTERS, PROMPT_CHARACTERS // max(len(made), 1))
    return [block for plugin, texts in made for block in marked(plugin, texts, limit)]
