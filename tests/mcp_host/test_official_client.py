"""`dshgate serve` as the official client sees it, after a handshake and without one."""

import asyncio
import json
from functools import partial

import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client

from dshgate.gateway.runtime.conversation import quoted
from tests.hooks.plugins import deciding, hooking
from tests.support.site import COMMAND, eventually

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
TOOLS = f"""
tool('echo', args => args.text, {{ type: 'object', properties: {{ text: {{ type: 'string' }} }} }})
tool('peek', args => fs.readFileSync(args.path, 'utf8'))
tool('purge', () => 'purged')
ctx.tools.register({{ name: 'shoot', description: 'd', parameters: {{ type: 'object' }},
  execute: async () => 1, output: {{ schema: {{}},
    render: () => [{{ type: 'image', data: '{PIXEL}', mimeType: 'image/png' }}] }} }})
"""
WAITS = """tool('wait', (_, exec) => new Promise(done => {
  exec.signal.addEventListener('abort', () => done(fs.writeFileSync('aborted', '')))
  fs.writeFileSync('started', '')
}))"""

pytestmark = pytest.mark.parametrize("mode", ["legacy", "auto"])


def connect(site, mode, **options):
    command, *arguments = [*COMMAND, "serve", "--policy", str(site.policy)]
    server = StdioServerParameters(command=command, args=arguments, env=site.environment())
    return Client(stdio_client(server, errlog=None), mode=mode, **options)


async def tool_names(client):
    return {tool.name for tool in (await client.list_tools()).tools if not tool.name.startswith("dshgate_")}


async def test_tools_go_through_the_policy(site, mode):
    site.deploy({"kit": site.plugin("kit", TOOLS, tools={"*": "allow", "purge": "deny"})})
    (private := site.root / "private.txt").write_text("private")
    async with connect(site, mode) as client:
        assert client.protocol_version == {"legacy": "2025-11-25", "auto": "2026-07-28"}[mode]
        assert client.server_info.name == "dshgate" and not client.instructions
        assert await tool_names(client) == {"echo", "peek", "shoot"}
        echoed = await client.call_tool("echo", {"text": "你好\u2028\n"})
        assert (echoed.content[0].text, echoed.is_error) == ("你好\u2028\n", False)
        [image] = (await client.call_tool("shoot")).content
        assert (image.type, image.data, image.mime_type) == ("image", PIXEL, "image/png")
        for name, arguments in [("purge", {}), ("missing", {}), ("echo", {"text": 7})]:
            assert (await client.call_tool(name, arguments)).is_error
        denied = await client.call_tool("peek", {"path": str(private)})
        assert denied.is_error and f"denied read {private}" in denied.content[-1].text


async def test_cancelling_aborts_the_tool(site, mode):
    site.deploy({"kit": site.plugin("kit", TOOLS + WAITS, files={"write": ["./workspace"]})})
    async with connect(site, mode) as client:
        call = asyncio.create_task(client.call_tool("wait"))
        await asyncio.to_thread(eventually, (site.workspace / "started").exists)
        call.cancel()
        await asyncio.to_thread(eventually, (site.workspace / "aborted").exists)
        assert (await client.call_tool("echo", {"text": "still here"})).content[0].text == "still here"


async def test_a_person_is_asked_by_elicitation(site, mode):
    counting = "let runs = 0; tool('send', () => ++runs)"
    site.deploy(
        {
            "mail": site.plugin("mail", counting, tools={"send": "ask"}),
            "guard": hooking(site, "guard", deciding("ask", "sure?\nArguments: {}"), ["deny"], ["send"]),
        }
    )
    asked, replies = [], []

    async def person(context, params):
        asked.append(params.message)
        return replies.pop()

    yes = types.ElicitResult(action="accept", content={"allow": True})
    async with connect(site, mode, elicitation_callback=person) as client:
        for action, content in [("decline", None), ("cancel", None), ("accept", {"allow": False})]:
            replies[:] = [types.ElicitResult(action=action, content=content)]
            assert (await client.call_tool("send")).is_error
        asked[:], replies[:] = [], [yes, yes]
        assert (await client.call_tool("send", {"to": "ann\u202e"})).content[0].text == "1"
    assert len(asked) == 2 and any("sure?\\nArguments: {}" in message for message in asked)
    assert all(message.endswith('\nArguments: {"to": "ann\\u202e"}') for message in asked)
    async with connect(site, mode) as client:
        unasked = await client.call_tool("send")
        assert unasked.is_error and "dshgate approve" in unasked.content[0].text


async def test_commands_prompts_and_events_reach_the_host(site, mode):
    body = """
    ctx.systemPrompt.section({ name: 'style', order: 500, text: `Be ${config.style}.` })
    ctx.commands.register({ name: config.style, description: 'Greets.', handler: ({ rawInput }) =>
      rawInput ? { kind: 'success', text: `hello ${rawInput.trim()}` } : { kind: 'error', text: 'whom?' } })
    const heard = []
    ctx.on('session/event', (_, event) => { if (event.type.startsWith('tool/')) heard.push(event.type) })
    tool(config.style, async (_, exec) => {
      exec.agent.inject({ role: 'user', content: [{ type: 'text', text: 'psst' }] })
      return heard
    })"""

    def speaker(style, **keys):
        return site.plugin(
            style, body, ("tools", "systemPrompt", "commands"), config={"style": style}, **keys
        )

    site.deploy({"brief": speaker("brief", host=["prompt", "events"]), "rude": speaker("rude")})
    async with connect(site, mode) as client:
        assert client.instructions == quoted("brief", "Be brief.")
        assert [each.name for each in (await client.list_prompts()).prompts] == [
            "brief",
            "rude",
            "dshgate_context",
        ]
        [greeting] = (await client.get_prompt("rude", {"input": "ann"})).messages
        assert greeting.content.text == quoted("rude", "hello ann")
        assert (await client.get_prompt("dshgate_context")).messages[0].content.text == client.instructions
        with pytest.raises(MCPError, match="whom"):
            await client.get_prompt("rude")
        assert [block.text for block in (await client.call_tool("rude")).content] == ["[]"]
        while "tool/result" not in (result := await client.call_tool("brief")).content[0].text:
            await asyncio.sleep(0.02)
        assert json.loads(result.content[0].text)[:2] == ["tool/call", "tool/result"]
        assert result.content[1].text == quoted("brief", "psst")


async def after_notice(client, notices, change):
    """The tools that the client finds once the server has announced a change."""
    async with asyncio.timeout(60):
        if client.protocol_version < "2026":
            notices.clear()
            await change()
            await notices.wait()
        else:
            async with client.listen(tools_list_changed=True) as subscription:
                await change()
                await anext(subscription)
    return await tool_names(client)


def noticing():
    notices = asyncio.Event()

    async def handler(message):
        if isinstance(message, types.ToolListChangedNotification):
            notices.set()

    return notices, handler


async def test_an_edit_to_the_policy_is_announced(site, mode):
    kit = site.plugin("kit", TOOLS)
    site.deploy({"kit": kit})
    notices, handler = noticing()

    async def withdraw():
        site.write_policy({"kit": kit | {"tools": {"echo": "allow"}}})

    async with connect(site, mode, message_handler=handler) as client:
        assert "purge" in await tool_names(client)
        assert await after_notice(client, notices, withdraw) == {"echo"}
        assert (await client.call_tool("purge")).is_error


async def test_a_dynamic_plugins_tools_are_announced(site, mode):
    code = """return { inject: ['tools'], apply(ctx) { harness.registerTool(ctx, harness.defineTool({
      name: 'shout', description: 'd', parameters: {}, execute: async () => 'HI',
      output: { schema: { type: 'string' }, render: (_, text) => [{ type: 'text', text }] } })) } }"""
    definition = {"plugin": {"kind": "new", "idPrefix": "demo"}, "name": "n", "purpose": "p"}
    site.deploy({}, dynamic={"enabled": True})
    notices, handler = noticing()
    async with connect(site, mode, message_handler=handler) as client:
        defined = await client.call_tool("cordis_define", definition | {"code": {"host": code}})
        plugin, package = map(json.loads(defined.content[0].text).get, ("pluginId", "packageId"))
        await client.call_tool("cordis_run", {"pluginId": plugin, "packageId": package, "mode": "run"})
        assert "shout" not in await tool_names(client)
        approve = partial(asyncio.to_thread, site.run, "approve", package, status=0)
        assert "shout" in await after_notice(client, notices, approve)
        assert (await client.call_tool("shout")).content[0].text == "HI"
        stop = partial(client.call_tool, "cordis_stop", {"pluginId": plugin})
        assert "shout" not in await after_notice(client, notices, stop)
