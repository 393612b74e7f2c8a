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


def test_a_plugin_can_read_which_release_it_runs_on(car):
    car.load_module("""import fs from 'node:fs'
        import { createRequire } from 'node:module'
        import cordis from '@deepseek-ai/cordis/package.json' with { type: 'json' }
        const require = createRequire(import.meta.url)
        const dsh = JSON.parse(fs.readFileSync(require.resolve('@deepseek-ai/dsh/package.json')))
        const all = [cordis, dsh, require('@deepseek-ai/dsh-tools/package.json')].map(one => one.version)
        export const apply = ctx => { ctx.tools.register({ name: 'versions', execute: () => all }) }""")
    assert json.loads(car.text("versions")) == ["4.0.4", "0.1.0-rc.8", "0.1.0-rc.8"]


def test_a_dsh_package_loads_from_the_path_that_it_resolves_to(car):
    car.load_module("""import { createRequire } from 'node:module'
        import { pathToFileURL } from 'node:url'
        import { Context } from '@deepseek-ai/cordis'
        const require = createRequire(import.meta.url), file = require.resolve('@deepseek-ai/cordis')
        const copies = [require(file), await import(file), await import(pathToFileURL(file))]
        const execute = () => copies.every(copy => copy.Context === Context)
        export const apply = ctx => { ctx.tools.register({ name: 'same', execute }) }""")
    assert car.text("same") == "true"


def test_the_agent_is_the_initiator_of_calls_and_prompts(car):
    car.load_body("""tool('mine', async (_, { agent }) => (await 0, ctx.agents.requireInitiator() === agent))
        ctx.systemPrompt.section({ name: 'who', text: () => ctx.agents.requireInitiator().status })""")
    assert car.text("mine") == "true"
    assert car.request("prompt", text="")["sections"] == ["idle"]


def test_a_helper_that_cannot_start_does_not_end_the_plugin(car):
    car.load_body("require('node:child_process').spawn('/no/helper').unref(); tool('hi', () => 'there')")
    assert car.text("hi") == "there"
    assert "spawn /no/helper ENOENT" in car.log.read_text()


def test_an_empty_patch_file_counts_as_none(car):
    files = {"index.js": TOOL % "{ name: 'hi', execute: () => 'there' }", "cordis.patch.yml": "[]"}
    car.load(car.package(files, **PATCHED))
    assert car.text("hi") == "there"


def test_a_skill_may_be_a_list_of_lines(car):
    manifest = car.load_body("ctx.skills.register({ name: 'how', content: ['# How', 'So.'] })", ["skills"])
    assert manifest["skills"] == [{"name": "how", "description": "How", "content": "# How\nSo."}]


def test_what_the_sandbox_was_told_can_be_searched(car):
    body = (
        "tool('find', async () => (await ctx.sessionQuery.searchSessions({ query: 'zebra' })).items.length)"
    )
    car.load_body(body, inject=["tools", "sessionQuery"])
    car.request("events", events=[{"type": "turn/start"}, {"type": "user/message", "text": "a zebra"}])
    assert car.text("find") == "1"


def test_an_idle_plugins_own_warning_is_passed_on(car):
    manifest = car.load_body("ctx.logger.warn('set %s first', 'baseURL'); ctx.logger.info('bye')")
    assert manifest["notes"][-1] == "It logged: set baseURL first"


def test_a_later_releases_projections_work(car):
    body = """const z = require('zod'), projections = ctx.sessionProjections
        const counter = { stateSchema: z.number(), stateVersion: 1, init: () => 0, apply: count => count + 1 }
        projections.register({ ...counter, key: 'shown', wire: { viewSchema: z.string(), view: String } })
        projections.register({ ...counter, key: 'kept' })
        tool('read', (_, { agent: { session } }) =>
          [projections.snapshot(session).values, projections.stateOf(session, 'kept')])"""
    car.load_body(body, inject=["tools", "sessionProjections"])
    assert json.loads(car.text("read")) == [{"shown": "1"}, 1]


@pytest.mark.parametrize("chosen", [None, "review"])
def test_the_policy_chooses_a_permission_preset(car, chosen):
    body = "tool('preset', (_, { agent }) => ctx.permissionPresets.current(agent.session.events))"
    presets = {name: {"sandbox": "workspace-write", "approval": "ask"} for name in ("plain", "review")}
    rows = {"permission": {"config": {"presets": presets, "defaultPreset": chosen}}}
    manifest = car.load_body(body, inject=["tools", "commands", "permissionPresets"], rows=rows)
    assert car.text("preset") == (chosen or "plain")
    assert manifest["commands"] == []


def test_the_dsh_home_is_there(start_sidecar, site):
    car = start_sidecar(environment={"DSH_HOME": str(site.home / ".dsh")})
    car.load_body("require('node:fs').writeFileSync(process.env.DSH_HOME + '/kept', '')")
    assert (site.home / ".dsh/kept").exists()


def test_a_search_of_path_asks_for_the_program(car):
    body = "tool('find', () => ctx.subprocess.resolveExecutable('no-such-program'))"
    car.load_body(body, inject=["tools", "subprocess"])
    car.failure("find")
    assert car.heard("denied") == [{"kind": "exec", "target": "no-such-program"}]


def test_waking_the_agent_from_a_timer_does_not_end_the_plugin(car):
    car.load_body("""const pause = () => new Promise(resolve => setTimeout(resolve, 20))
        tool('wake', async (_, { agent }) => { setTimeout(() => agent.followup('hi')); await pause() })
        tool('crash', async () => { setTimeout(() => { throw new Error('its own fault') }); await pause() })""")
    car.text("wake")
    assert "agent.followup is not available" in car.log.read_text()
    with pytest.raises(AssertionError, match="its own fault"):
        car.call("crash")


def test_a_peer_library_in_with_is_imported_and_not_run(start_sidecar):
    car = start_sidecar()
    files = {"index.js": TOOL % "{ name: 'use', execute: async () => (await import('sharp')).default(7) }"}
    plugin = car.package(files, peerDependencies={"sharp": "*"})
    library = car.package({"index.js": "export default size => size.toFixed(1)"}, name="sharp")
    assert car.load(plugin, library)["notes"] == []
    assert car.text("use") == "7.0"
    assert "expects dsh's copy of sharp" in start_sidecar().load(plugin)["notes"][0]


def test_a_package_named_as_a_subpath_of_its_repository_loads(car):
    files = {
        "index.js": TOOL % "{ name: 'hi', execute: () => 'there' }",
        "cordis.patch.yml": "- insert: [{id: one, name: repository/plugin}]",
    }
    car.load(car.package(files, **PATCHED))
    assert car.text("hi") == "there"


PRESET = {
    "presets/mine/agent.cordis.yml": """
        - {id: bash, name: '@deepseek-ai/dsh-tool-bash'}
        - {id: near, name: ./near.js?v=2, config: {word: near}}
        - {id: far, name: fixture/far.js}
        - {id: broken, name: ./absent.js}""",
    "presets/mine/near.js": """export const apply = (ctx, { word }) => {
        ctx.tools.register({ name: 'near', execute: () => word }) }""",
    "far.js": TOOL % "{ name: 'far', execute: () => 'far' }",
}


def test_tools_kept_in_an_agent_preset_load(car):
    package = car.package(PRESET | {"index.js": "export const apply = () => {}"})
    manifest = car.load(package, rows={"near": {"config": {"word": "changed"}}})
    assert [tool["name"] for tool in manifest["tools"]] == ["near", "far"]
    assert car.text("near") == "changed"
    assert "presets/mine/agent.cordis.yml" in manifest["notes"][0]
    assert 'row "broken"' in manifest["notes"][1]


@pytest.mark.parametrize("own", ["tools.register({ name: 'own', execute() {} })", "tools.guard(() => {})"])
def test_a_preset_stays_off_beside_a_tool_or_hook(car, own):
    manifest = car.load(car.package(PRESET | {"index.js": f"export const apply = ctx => {{ ctx.{own} }}"}))
    assert [row["id"] for row in manifest["rows"]] == ["fixture"]


def test_steps_are_told_to_a_plugin_that_names_them(car):
    car.load_body("""const seen = []
        ctx.on('session/event', (_, { type, data }) => {
          if (type === 'step/start' || type === 'step/end') seen.push(`${type} ${data.turn}.${data.step}`) })
        tool('seen', () => seen.splice(0).join(', '))""")
    assert car.text("seen") == "step/start 1.1"
    said = {"type": "assistant/message", "text": "so"}
    car.request("events", events=[{"type": "turn/start"}, said, said, {"type": "turn/end"}])
    assert car.text("seen") == "step/end 1.1, step/start 1.2, step/end 1.2, step/start 2.1"


def test_a_settings_schema_may_be_zod(car):
    body = """const z = require('zod')
        const mine = ctx.settings.register('mine', z.object({ size: z.number(), key: z.string().default('k') }))
        tool('read', () => mine.get())"""
    manifest = car.load_body(body, inject=["tools", "settings"], settings={"mine": {"size": 7}})
    assert json.loads(car.text("read")) == {"size": 7, "key": "k"}
    assert manifest["settings"] == {"mine": {}}


def test_a_field_whose_await_was_forgotten_is_not_shown_as_empty(car):
    car.load_module(TOOL % "{ name: 'find', execute: () => ({ ok: true, hits: Promise.resolve([1]) }) }")
    assert json.loads(car.text("find")) == {"ok": True, "hits": [1]}


def test_a_section_may_take_the_name_of_one_of_dshs(car):
    car.load_body("ctx.systemPrompt.section({ name: 'harness:identity', text: 'Mine.' })", ["systemPrompt"])
    assert car.request("prompt")["sections"] == ["Mine."]


def test_a_groups_gate_can_ask_the_loader_about_its_rows(start_sidecar):
    patch = """
- insert:
  - id: all
    name: cordis:group
    group: true
    disabled: !!js "[...loader.entries()].some(entry => entry.evaluate(entry.options.disabled?.__jsExpr))"
    config:
    - {id: one, name: fixture, disabled: false}
    - {id: two, name: fixture/other.js, disabled: !!js "%s"}
"""
    for off, expected in (("false", ["hi"]), ("true", [])):
        car = start_sidecar()
        files = {
            "index.js": TOOL % "{ name: 'hi', execute: () => 'there' }",
            "other.js": "export const apply = () => {}",
            "cordis.patch.yml": patch % off,
        }
        manifest = car.load(car.package(files, **PATCHED), settleMs=0)
        assert [tool["name"] for tool in manifest["tools"]] == expected


ADAPTING = "import { PiAiAdapter } from '@deepseek-ai/dsh-llm-pi-ai'\n" + TOOL % (
    "{ name: 'adapt', execute: () => typeof new PiAiAdapter({}).stream }"
)


def test_dshs_model_adapter_runs_on_the_plugins_own_library(car):
    library = "node_modules/@earendil-works/pi-ai"
    names = (
        "createModels createProvider getSupportedThinkingLevels isContextOverflow builtinProviders"
        " getBuiltinModels getBuiltinProviders anthropicMessagesApi openAICompletionsApi openAIResponsesApi"
    )
    exports = {key: {"import": "./index.js"} for key in (".", "./*")}
    files = {
        "index.js": ADAPTING,
        f"{library}/package.json": json.dumps({"type": "module", "exports": exports}),
        f"{library}/index.js": "\n".join(f"export const {name} = () => []" for name in names.split()),
    }
    assert car.load(car.package(files))["notes"] == []
    assert car.text("adapt") == "function"


def test_without_that_library_the_adapter_fails_only_where_it_is_used(car):
    car.load_module(ADAPTING)
    assert "the package can go in `with`" in car.failure("adapt")


def test_a_plugin_knows_its_row(car):
    body = """await ctx.plugin(inner => void tool('row', () =>
          [ctx.fiber.entry.options.id, ctx.loader.locate(inner.fiber)]))"""
    car.load_body(body, ["tools", "loader"])
    assert json.loads(car.text("row")) == ["fixture", "fixture"]


PREPARING = """
    const heard = []
    ctx.on('system-prompt/assemble', (...args) => (heard.push('assemble'), args.at(-1)()))
    ctx.on('agent/pre-step', ({ turn }, next) => (heard.push(turn), next()))
    tool('heard', () => heard)"""


def test_a_tool_runs_after_its_turns_prompt_even_if_the_host_asks_for_none(car):
    car.load_body(PREPARING)
    assert [json.loads(car.text("heard")) for _ in range(2)] == [["assemble", 1]] * 2
    car.request("events", events=[{"type": "turn/end"}, {"type": "turn/start"}])
    assert json.loads(car.text("heard")) == ["assemble", 1, "assemble", 2]


def test_a_host_that_asks_for_prompts_gets_no_extra_one(car):
    car.load_body(PREPARING)
    car.request("prompt")
    assert json.loads(car.text("heard")) == ["assemble", 1]


@pytest.mark.parametrize("listener", ["{ throw new Error('no') }", "new Promise(() => {})"])
def test_a_prompt_that_fails_or_hangs_does_not_stop_the_call(car, listener):
    car.load_body(f"ctx.on('agent/pre-step', () => {listener}); tool('hi', () => 'there')")
    assert car.text("hi") == "there"


def test_the_loader_imports_pinned_code_for_a_plugin_that_only_looks_for_it(car):
    car.package({"node_modules/part/index.js": "module.exports = 'the part'"})
    car.load_body("""
        const loader = ctx.get('loader')
        tool('import', async ({ name }) => loader.unwrapExports(await loader.import(name)))""")
    assert car.request("call", name="import", arguments={"name": "part"})["content"][0]["text"] == "the part"
    assert car.request("call", name="import", arguments={"name": "unpinned"})["isError"]


@pytest.mark.parametrize("beside", ["", "ctx.tools.guard(() => {})"])
def test_the_first_warning_of_a_plugin_with_no_tool_is_shown(car, beside):
    body = f"ctx.logger.warn('no server'); ctx.logger.warn('retrying'); {beside}"
    assert "It logged: no server" in car.load_body(body, settleMs=0)["notes"]
