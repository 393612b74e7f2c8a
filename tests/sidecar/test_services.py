import base64
import json
import re
import urllib.request

import pytest

from tests.support.site import REPOSITORY

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def documented_services():
    table = (REPOSITORY / "docs/compatibility.md").read_text().split("## Services")[1].split("\n#")[0]
    return [
        name for cell in re.findall(r"^\| (`[^|]+)\|", table, re.M) for name in re.findall(r"`(\w+)`", cell)
    ]


def test_every_service_in_the_catalogue_is_documented_and_can_be_injected(car):
    catalogue = (REPOSITORY / "dshgate/sandbox_node/sidecar/src/services/catalogue.js").read_text()
    services = documented_services()
    assert set(re.findall(r"service: '(\w+)'", catalogue)) < set(services)
    manifest = car.load_body("tool('ready', () => 'yes')", inject=services)
    assert car.text("ready") == "yes"
    assert car.log.read_text() == ""
    assert not manifest["prompt"]
    assert all(name in " ".join(manifest["notes"]) for name in ("subagents", "userQuestions", "llm"))


def test_every_service_answers_ctx_get_at_once(car):
    lookups = ", ".join(f"{name}: Boolean(ctx.get('{name}'))" for name in documented_services())
    car.load_body(f"const found = {{ {lookups} }}; tool('found', () => found)")
    assert [name for name, found in json.loads(car.text("found")).items() if not found] == []


def test_a_service_starts_only_when_it_is_reached_for(car):
    manifest = car.load_body("""
        ctx.inject(['commands'], () => {})
        tool('later', () => new Promise(done =>
          ctx.timeout(() => done(typeof ctx.get('sk' + 'ills').list), 1)))""")
    assert [row["id"] for row in manifest["rows"]] == ["fixture", "commands"]
    assert car.text("later") == "function"


def test_every_builtin_loads(car):
    builtins = json.loads((REPOSITORY / "dshgate/sandbox_node/sidecar/dist/packages.json").read_text())[
        "builtin"
    ]
    manifest = car.load(*({"builtin": name} for name in builtins if name != "dsh-mcp-client"))
    assert {"read", "bash", "web_fetch", "skill", "todo_write"} < {tool["name"] for tool in manifest["tools"]}
    assert not any("stays off" in note or "failed" in note for note in manifest["notes"])


def test_a_service_with_no_meaning_here_fails_only_when_asked(car):
    body = "ctx.connection.rpc.handle('/x', () => {}); tool('list', () => ctx.loader.create({}))"
    manifest = car.load_body(body, inject=["tools", "connection", "loader"])
    assert '"connection"' in manifest["notes"][0]
    assert "loader.create is not available" in car.failure("list")


def test_settings_last_and_the_policy_wins(start_sidecar):
    body = """
        const z = require('@deepseek-ai/schemastery')
        const schema = z.object({ sort: z.string().default('name'), size: z.number().default(1) })
        const scope = ctx.get('settings').register('notes', schema)
        tool('update', async patch => (await scope.update(patch), scope.get()))"""
    first = start_sidecar()
    manifest = first.load_body(body, settings={"notes": {"sort": "date"}, "typo": {}})
    assert manifest["settings"] == {"notes": {"sort": "date", "size": 1}}
    assert '"typo"' in manifest["notes"][0]
    assert json.loads(first.text("update", size=2)) == {"sort": "date", "size": 2}
    assert json.loads(first.text("update", sort="own"))["sort"] == "date"
    assert start_sidecar().load_body(body)["settings"] == {"notes": {"sort": "own", "size": 2}}


def test_storage_lasts(start_sidecar):
    body = """
        const { z } = require('zod')
        const { defineDomain, domainTable } = require('@deepseek-ai/dsh-storage-domain')
        const tables = { seen: domainTable(z.number()) }
        const domain = await ctx.storageDomain.open(defineDomain({ name: 'demo', version: 1, tables }))
        const table = domain.table('seen')
        tool('count', async () => (await table.put('n', (table.get('n') ?? 0) + 1), table.get('n')))"""
    for expected in "12":
        car = start_sidecar()
        car.load_body(body, inject=["tools", "storageDomain"])
        assert car.text("count") == expected
        car.request("stop")


def test_credentials_are_the_policys_then_the_plugins_own(car):
    body = """
        tool('get', async ({ key }) => (await ctx.credentials.resolve(key))?.value)
        tool('set', ({ key, value }) =>
          value ? ctx.credentials.set(key, value) : ctx.credentials.unset(key))"""
    car.load_body(body, inject=["tools", "credentials"], secrets={"TOKEN": "placeholder"})
    assert car.text("get", key="TOKEN") == "placeholder"
    assert "comes from the policy" in car.failure("set", key="TOKEN", value="x")
    car.text("set", key="OWN", value="mine")
    assert car.text("get", key="OWN") == "mine"
    car.text("set", key="OWN")
    assert car.text("get", key="OWN") == "null"


def test_commands_are_listed_and_run(car):
    body = """ctx.commands.register({ name: 'greet', description: 'Greets.', handler: ({ rawInput }) =>
        rawInput ? { kind: 'success', text: `hello${rawInput}` } : { kind: 'error', text: 'whom?' } })"""
    assert car.load_body(body, inject=["commands"])["commands"] == [
        {"name": "greet", "description": "Greets."}
    ]
    assert car.request("command", name="greet", input="世界") == {"isError": False, "text": "hello 世界"}
    assert car.request("command", name="greet", input="") == {"isError": True, "text": "whom?"}


def test_an_attachment_leaves_as_an_image(car):
    body = """ctx.tools.register({ name: 'draw',
        execute: ({ data }) =>
          ctx.attachments.saveImage({ data: Buffer.from(data, 'base64'), mediaType: 'image/png' }),
        output: { schema: {},
          render: (_, attachment) => [{ type: 'image', attachment }, `${attachment.width} wide`] } })"""
    car.load_body(body, inject=["tools", "attachments"])
    assert car.call("draw", data=PIXEL)["content"] == [
        {"type": "image", "data": PIXEL, "mimeType": "image/png"},
        {"type": "text", "text": "1 wide"},
    ]
    assert "not an image" in car.failure("draw", data=base64.b64encode(b"just some words").decode())


def test_routes_are_served_on_the_port_of_the_row(car):
    body = """ctx.webServer.register({ kind: 'exact', path: '/hi',
          handler: (_, response) => response.end('hello') })
        tool('port', () => ctx.webServer.port)"""
    car.load_body(body, inject=["tools", "webServer"], rows={"webserver": {"config": {"port": 0}}})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"http://127.0.0.1:{car.text('port')}/hi").read() == b"hello"


@pytest.mark.parametrize("beside", [[], [{"builtin": "dsh-tool-web"}]])
def test_a_search_provider_needs_the_web_tool_beside_it(car, beside):
    code = """export const inject = ['web']
        export const apply = ctx => ctx.web.registerSearchProvider({ id: 'mine', available: () => true,
          search: async ({ query }) =>
            ({ sources: [{ url: `https://found.test/${query}` }], truncated: false }) })"""
    manifest = car.load(car.package({"index.js": code}), *beside)
    assert manifest["needs"] == ([] if beside else ["builtin:dsh-tool-web"])
    if beside:
        assert "https://found.test/otters" in car.text("web_search", queries=["otters"])


def test_the_workspace_is_the_registrys_one_entry(car):
    body = "tool('list', () => ctx.workspaceRegistry.list().map(entry => entry.path).join())"
    car.load_body(body, inject=["tools", "workspaceRegistry"])
    assert car.text("list") == str(car.site.workspace)
