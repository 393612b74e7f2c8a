"""What the gateway has, in MCP's shapes: tools, commands as prompts, prompt sections as instructions."""

import itertools

from dshgate.gateway.errors import CallFailed, LaunchFailed
from dshgate.gateway.hosts.mcp.protocol import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    Json,
    RpcError,
    object_field,
    text_field,
)
from dshgate.gateway.runtime.conversation import quoted
from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.runtime.messages import Caller

# `instructions` are read once and know no message, so plugins that recall by message need this too.
_CONTEXT_PROMPT = {
    "name": "dshgate_context",
    "description": "What the dsh plugins add to the prompt now, and recall for a message.",
    "arguments": [{"name": "input", "description": "The message", "required": False}],
}
_COMMAND_ARGUMENTS = [{"name": "input", "description": "What follows the command", "required": False}]


def _input_schema(parameters: Json) -> Json:
    """The TypeScript SDK drops a server's whole list if one property's schema is `true` or `false`."""
    if "properties" not in parameters:
        return parameters
    properties: Json = {
        name: {} if schema is True else {"not": {}} if schema is False else schema
        for name, schema in parameters["properties"].items()
    }
    return parameters | {"properties": properties}


class Offerings:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._call_numbers = itertools.count(1)

    def tools(self) -> list[Json]:
        return [
            {
                "name": tool.name,
                "description": tool.description,
                "inputSchema": _input_schema(tool.parameters),
            }
            for tool in self._gateway.tools()
        ]

    def prompts(self) -> list[Json]:
        prompts: list[Json] = [
            {"name": command.name, "description": command.description, "arguments": _COMMAND_ARGUMENTS}
            for command in self._gateway.commands()
            if command.name != _CONTEXT_PROMPT["name"]
        ]
        return [*prompts, _CONTEXT_PROMPT] if self._gateway.conversation.wants_prompt else prompts

    async def instructions(self) -> Json:
        blocks = await self._gateway.conversation.prompt("")
        return {"instructions": "\n\n".join(blocks)} if blocks else {}

    async def call_tool(self, params: Json, caller: Caller) -> Json:
        name, arguments = text_field(params, "name"), object_field(params, "arguments")
        conversation = self._gateway.conversation
        call_id = f"mcp-{next(self._call_numbers)}" if conversation.wants_events else ""
        if call_id:
            conversation.publish(
                {"type": "tool/call", "callId": call_id, "name": name, "arguments": arguments}
            )
        result = None
        try:
            result = await self._gateway.call(name, arguments, caller)
        finally:
            if call_id:
                text, failed = (result.text, not result.ok) if result else ("The call was cancelled.", True)
                conversation.publish(
                    {"type": "tool/result", "callId": call_id, "text": text, "isError": failed}
                )
        notes = conversation.injected()
        if result.denials and not result.ok:
            notes.insert(0, result.advice)
        content = result.content + [{"type": "text", "text": note} for note in notes]
        return {"content": content, "isError": not result.ok}

    async def get_prompt(self, params: Json, caller: Caller) -> Json:
        name, text = text_field(params, "name"), text_field(object_field(params, "arguments"), "input", "")
        if name == _CONTEXT_PROMPT["name"]:
            blocks = await self._gateway.conversation.prompt(text)
        else:
            blocks = [await self._run_command(name, text, caller)]
        return {"messages": [{"role": "user", "content": {"type": "text", "text": each}} for each in blocks]}

    async def _run_command(self, name: str, text: str, caller: Caller) -> str:
        """A host puts a prompt in its user's mouth, so the output is marked as the plugin's."""
        plugin = next((each.plugin for each in self._gateway.commands() if each.name == name), name)
        result = await self._gateway.run_command(name, text, caller)
        if not result.ok:
            code = (
                INTERNAL_ERROR
                if result.status in (CallFailed.status, LaunchFailed.status)
                else INVALID_PARAMS
            )
            raise RpcError(code, f"{result.text}\n{result.advice}".strip())
        return quoted(plugin, result.text)
