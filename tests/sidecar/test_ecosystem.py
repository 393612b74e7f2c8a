"""Ways in which published plugins lean on dsh, each as a small fixture."""

import json

import pytest

TOOL = "export const inject = ['tools']; export const apply = ctx => { ctx.tools.register(%s) }"
PATCHED = {"dsh": {"bundle": {"patch": "cordis.patch.yml"}}}


def test_a_renamed_package_loads_by_its_former_name(car):
    files = {
        "index.js": TOOL % "{ name: 'hi', execute: () => 'there' }",
        "cordis.patch.yml": "- insert: [{id: one, name: former}]",
    }
    manifest = car.load(car.package(files, **PATCHED))
    assert car.text("hi") == "there"
    assert '"former", which is taken to be the package itself' in manifest["notes"][0]


def test_a_missing_neighbour_is_not_taken_for_the_package_itself(car):
    files = {
        "index.js": TOOL % "{ name: 'hi', execute: () => 'there' }",
        "cordis.patch.yml": "- insert: [{id: two, name: neighbour}, {id: one, name: fixture}]",
    }
    with pytest.raises(car.Error, match='"neighbour", which is neither'):
        car.load(car.package(files, **PATCHED))


def test_a_value_that_strays_from_its_schema_is_still_rendered(car):
    output = (
        "{ schema: { type: 'object', properties: { pid: { type: 'number' } } }, render: () => 'stopped' }"
    )
    car.load_module(TOOL % f"{{ name: 'status', execute: () => ({{ pid: null }}), output: {output} }}")
    assert car.text("status") == "stopped"


def test_a_dsh_package_that_is_not_carried_fails_only_where_it_is_used(car):
    code = "import { rare } from '@deepseek-ai/dsh-rare'\n" + TOOL % "{ name: 'use', execute: () => rare() }"
    assert "does not carry @deepseek-ai/dsh-rare" in car.load_module(code)["notes"][0]
    assert 'whose "rare" the plugin imports' in car.failure("use")


def test_the_launch_environment_holds_the_policys_variables(car):
    body = "tool('key', () => ctx.get('launchEnvironment').get('KEY').value)"
    car.load_body(body, secrets={"KEY": "placeholder"})
    assert car.text("key") == "placeholder"


def test_the_loader_lists_the_sandboxs_rows(car):
    body = "const names = [...ctx.loader.entries()].map(row => row.options.name); tool('rows', () => names)"
    car.load_body(body, inject=["tools", "loader"])
    assert car.text("rows") == '["fixture"]'


def test_a_slow_service_is_there_for_a_lookup_through_a_helper(car):
    car.load_body("const has = name => !!ctx.get(name), it = has('storageDomain'); tool('has', () => it)")
    assert car.text("has") == "true"


def test_a_call_runs_inside_a_turn_that_the_hosts_next_one_continues(car, site):
    car.load_body("""const seen = []
        ctx.on('session/event', (session, event) => seen.push([event.type, session.header.cwd]))
        tool('seen', () => seen)""")
    assert json.loads(car.text("seen")) == [["turn/start", str(site.workspace)]]
    car.request("events", events=[{"type": "turn/start"}, {"type": "turn/end"}])
    assert [kind for kind, _ in json.loads(car.text("seen"))] == ["turn/start", "turn/end", "turn/start"]


def test_what_a_plugin_appends_to_the_session_is_bounded(car):
    car.load_body("""tool('log', (_, { agent: { session } }) => {
        session.append('fixture/blob', { text: 'x'.repeat(1 << 20) })
        return session.events.length })""")
    assert max(int(car.text("log")) for _ in range(20)) == 9


def test_tools_that_a_plugin_hides_are_named(car):
    manifest = car.load_body("""tool('secret', () => 1); ctx.tools.guard(() => {})
        ctx.on('agent/created', ({ agent }) => { agent.ctx.tools.restrict({ deny: ['secret'] }) })""")
    assert manifest["tools"] == []
    assert "hides these tools from the agent itself: secret" in manifest["notes"][0]


def test_names_from_other_releases_work(car):
    body = """const z = require('@deepseek-ai/schemastery')
        let read, heard = 0
        ctx.settings.installSection(ctx, 'mine', z.object({ size: z.number() }), { size: 1 },
          { setSource: source => { read = source }, onChange() {} })
        const order = ctx.systemPrompt.getSectionOrder('TOOL_BASH')
        ctx.systemPrompt.section({ name: 'mine', order, text: 'advice' })
        const listener = () => heard++
        ctx.on('mine/ping', listener); ctx.emit('mine/ping')
        ctx.off('mine/ping', listener); ctx.emit('mine/ping')
        tool('all', (_, { agent }) => [read().size, heard, agent.session.snapshotEvents()[0].type])"""
    car.load_body(body, inject=["tools", "settings", "systemPrompt"], settings={"mine": {"size": 7}})
    assert car.text("all") == '[7,1,"turn/start"]'
    assert car.request("prompt", text="")["sections"] == ["advice"]
