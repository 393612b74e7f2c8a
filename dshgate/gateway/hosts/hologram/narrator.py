"""Derives the conversation's events from HA's stages, and adds the plugins' text to its prompt.

HA's event ring loses payloads and wake-ups, and any `on_input` hook costs the user their attachments.
"""

from typing import Any

import orjson

from dshgate.gateway.hosts.hologram.link import log
from dshgate.gateway.hosts.hologram.reviewer import SERIAL, SKIP, HostCall
from dshgate.gateway.hosts.hologram.segment import Field, Segment, SegmentFull
from dshgate.gateway.hosts.hologram.vault import Vault
from dshgate.gateway.runtime.conversation import Conversation
from dshgate.gateway.runtime.translation import result_text
from dshgate.gateway.runtime.vault import mask


class Narrator:
    def __init__(self, conversation: Conversation, vault: Vault) -> None:
        self._conversation, self._vault = conversation, vault
        self._message: str | None = None  # of the turn in progress

    async def _publish(self, *events: dict[str, Any]) -> None:
        vault = await self._vault.refresh()
        for event in events:
            self._conversation.publish(event, vault)

    async def begin_turn(self, segment: Segment) -> None:
        """`pre_action` comes again for the same message after a context overflow."""
        message = segment.text(Field.RAW_MESSAGE)
        if message != self._message:
            if self._message is not None:  # a hook or a failure ended the last turn without any output
                await self.end_turn(segment)
            self._message = message
            running = {"type": "agent/status", "status": "running"}
            await self._publish(running, {"type": "turn/start"}, {"type": "user/message", "text": message})

    async def add_prompt(self, segment: Segment) -> None:
        messages = segment.objects(Field.CONTEXT_MSGS)
        user_text = mask(segment.text(Field.RAW_MESSAGE), await self._vault.refresh())
        blocks = [{"role": "system", "content": text} for text in await self._conversation.prompt(user_text)]
        if added := [block for block in blocks if block not in messages]:
            try:
                segment.write(Field.CONTEXT_MSGS, orjson.dumps(messages + added))
            except SegmentFull as error:
                log(f"the plugins' prompt text is left out of this turn: {error}")

    async def tell_reply(self, segment: Segment) -> None:
        if text := segment.text(Field.LLM_TEXT):
            await self._publish({"type": "assistant/message", "text": text})

    async def tell_call(self, segment: Segment) -> None:
        for call in _models_call(segment):
            told = {"type": "tool/call", "callId": call.id, "name": call.name, "arguments": call.arguments}
            denial = {"type": "tool/result", "callId": call.id, "text": segment.text(Field.RESPONSE)}
            await self._publish(told, *[denial | {"isError": True}] * segment.responded)

    async def tell_result(self, segment: Segment) -> None:
        """After the rewrites: a listener hears no more than the model does."""
        for call, result in zip(_models_call(segment), segment.objects(Field.TOOL_RESULTS), strict=False):
            self._vault.learn(call.name, call.arguments)
            vault = await self._vault.refresh()
            value = mask(result.get("result"), vault)
            text, failed = result_text(call.name, call.arguments, value, self._conversation.folders)
            event = {"type": "tool/result", "callId": call.id, "text": text, "isError": failed}
            self._conversation.publish(event, vault)

    async def end_turn(self, _: Segment) -> None:
        if self._message is not None:
            self._message = None
            self._conversation.publish({"type": "turn/end"})
            self._conversation.publish({"type": "agent/status", "status": "idle"})


def _models_call(segment: Segment) -> list[HostCall]:
    """A tool stage's call, unless it is the one that the reviewer added to its batch."""
    calls = map(HostCall.of, segment.objects(Field.TOOL_CALLS)[:1])
    return [call for call in calls if call.arguments.get(SKIP) != SERIAL]
