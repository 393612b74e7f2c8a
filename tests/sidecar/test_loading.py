import json

import pytest

REGISTER = "ctx.tools.register({ name: 'config', execute: () => JSON.stringify(config) })"
SHOW_CONFIG = f"export const apply = (ctx, config) => {REGISTER}"
PATCHED = {"dsh": {"bundle": {"patch": "./cordis.patch.yml"}}}

SHAPES = {
    "named": f"export const inject = ['tools']; {SHOW_CONFIG}",
    "default object": f"export default {{ inject: ['tools'], apply(ctx, config) {{ {REGISTER} }} }}",
    "default function": f"export default function (ctx, config) {{ {REGISTER} }}",
    "default with named inject": f"export const inject = 'tools'; export default (ctx, config) => {REGISTER}",
    "service": f"""import {{ Service }} from '@deepseek-ai/cordis'
        export default class extends Service {{ static inject = ['tools']
          constructor(ctx, config) {{ super(ctx, 'mine'); {REGISTER} }} }}""",
    "old inject": f"export const inject = {{ required: ['tools'], optional: ['none'] }}; {SHOW_CONFIG}",
    "inject map": f"export const inject = {{ tools: true, none: {{ required: false }} }}; {SHOW_CONFIG}",
    "plain Config": f"export const Config = {{ a: 'number' }}; {SHOW_CONFIG}",
    "returns an object": f"export const apply = async (ctx, config) => {{ {REGISTER}; return {{ ok: 1 }} }}",
    "ready event": f"export const apply = (ctx, config) => ctx.on('ready', () => {REGISTER})",
    "top-level await": f"await new Promise(done => setTimeout(done)); {SHOW_CONFIG}",
    "former names": f"import {{ Service }} from 'cordis'; import 'schemastery'; {SHOW_CONFIG}",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_export_shape_loads(car, shape):
    car.load_module(SHAPES[shape], config={"a": 1})
    assert car.text("config") == '{"a":1}'


def test_commonjs_compiled_from_esm_requires_the_framework(car):
    code = f"""const z = require('@deepseek-ai/schemastery'), {{ Service }} = require('@deepseek-ai/cordis')
        Object.defineProperty(exports, '__esModule', {{ value: true }})
        exports.default = {{ Config: z.object({{ kind: z.string().default(typeof Service) }}),
          apply(ctx, config) {{ {REGISTER} }} }}"""
    car.load(car.package({"index.js": code}, type="commonjs"))
    assert car.text("config") == '{"kind":"function"}'


def test_disposers_of_older_plugins_run(car):
    car.load_module("""export function apply(ctx) {
        ctx.on('dispose', () => console.log('event'))
        return () => console.log('returned') }""")
    car.request("stop")
    assert car.log.read_text().split() == ["returned", "event"]


def test_patch_rows_config_expressions_and_secrets(car):
    patch = """\ufeff- insert:
    - id: main\r
      name: fixture/plugin
      config: {kept: yes, day: 2026-01-01, laid: 1, cwd: !!js process.cwd(), home: !!js "dshHomePath('x')"}
    - {id: off, name: no-such-package, disabled: !!js process.platform === 'linux'}
    - {id: web-half, name: no-such-package}
- {id: hmr, disabled: true}
"""
    exports = {".": "./other.js", "./plugin": {"require": "./none.cjs", "import": "./index.js"}}
    package = car.package({"cordis.patch.yml": patch, "index.js": SHOW_CONFIG}, exports=exports, **PATCHED)
    manifest = car.load(
        package,
        config={"laid": 2, "token": "Bearer ${TOKEN} ${OTHER}"},
        rows={"web-half": {"disabled": True}},
        secrets={"TOKEN": "placeholder"},
    )
    assert json.loads(car.text("config")) == {
        "kept": "yes",
        "day": "2026-01-01",
        "laid": 2,
        "cwd": str(car.site.workspace),
        "home": str(car.site.home / ".dsh/x"),
        "token": "Bearer placeholder ${OTHER}",
    }
    assert {row["id"]: row["disabled"] for row in manifest["rows"]} == {
        "main": False,
        "off": True,
        "web-half": True,
    }
    assert "placeholder" not in json.dumps(manifest)
    assert '"hmr"' in manifest["notes"][0]


def test_a_bundle_changes_the_services_of_its_own_sandbox(car):
    patch = """
- insert: [{id: main, name: fixture}]
- {id: sandbox-policy, config: {mode: read-only}}
- {id: fs-sandbox, disabled: true}
- insert: [{id: own-fs, name: ./fs.js}]"""
    files = {
        "cordis.patch.yml": patch,
        "fs.js": "export const apply = ctx => ctx.provide('fs', { whose: 'mine' })",
        "index.js": """export const inject = ['tools', 'fs', 'sandboxPolicy']
            export const apply = ctx => ctx.tools.register({
              name: 'show', execute: () => `${ctx.fs.whose} ${ctx.sandboxPolicy.defaultMode}` })""",
    }
    car.load(car.package(files, **PATCHED))
    assert car.text("show") == "mine read-only"


@pytest.mark.parametrize(
    ("code", "keys", "cause"),
    [
        ("export const inject = ['tools', 'telescope']; export const apply = () => {}", {}, '"telescope"'),
        ("export const apply = () => { throw new Error('no luck') }", {}, "no luck"),
        ("export const apply = (", {}, "Unexpected end"),
        ("import 'left-out'", {}, 'cannot find "left-out".*dependencies'),
        ("import '@deepseek-ai/dsh-future'", {}, 'dsh-future".*`with`'),
        (SHOW_CONFIG, {"rows": {"nope": {"disabled": True}}}, '"nope".*fixture'),
        ("export const apply = ctx => ctx.tools.register({ name: 'idle' })", {}, '"idle".*`execute`'),
        (
            "import z from '@deepseek-ai/schemastery'; export const Config = z.object({ n: z.number() })\n"
            + SHOW_CONFIG,
            {"config": {"n": "x"}},
            "expected number",
        ),
    ],
)
def test_a_failed_load_names_its_cause(car, code, keys, cause):
    with pytest.raises(car.Error, match=cause) as failure:
        car.load_module(code, **keys)
    assert failure.value.code == -32000


@pytest.mark.parametrize(
    "code",
    [
        "export const pad = text => text",
        "export default text => String(typeof text)",
        "export default text => text.trim()",
    ],
)
def test_a_plain_library_is_told_apart(car, code):
    with pytest.raises(car.Error, match="not a dsh plugin") as failure:
        car.load_module(code)
    assert failure.value.code == -32001


def test_a_package_that_was_never_built_says_so(car):
    with pytest.raises(car.Error, match=r"lib/index\.js.*built"):
        car.load(car.package({}, main="lib/index.js"))


def test_notes_say_what_is_ignored_and_why_there_is_no_tool(car):
    dsh = {"client": {"platform": "web"}, "compatibility": {"dsh": ">=9"}}
    notes = " ".join(car.load(car.package({"index.js": "export const apply = () => {}"}, dsh=dsh))["notes"])
    assert all(words in notes for words in ("client half", ">=9", "registers no tool"))


def test_one_framework_whatever_the_plugin_brings(car):
    def brought(name, code):
        folder = f"node_modules/{name}"
        return {f"{folder}/package.json": '{"type": "module"}', f"{folder}/index.js": code}

    files = {
        "index.js": """import { Context } from '@deepseek-ai/cordis'
            import { word } from '@deepseek-ai/community-helper'
            import { z } from 'zod'
            import { parse } from 'yaml'
            import { SettingsProvider } from '@deepseek-ai/dsh-settings'
            export const apply = ctx => ctx.tools.register({ name: 'show', execute: () => [
              Context.is(ctx), word, z, parse('1'), ctx.get('settings') instanceof SettingsProvider,
            ].join() })""",
        **brought("@deepseek-ai/cordis", "throw new Error('a second copy')"),
        **brought("@deepseek-ai/community-helper", "export const word = 'helper'"),
        **brought("zod", "export const z = 'its own zod'"),
    }
    car.load(car.package(files))
    assert car.text("show") == "true,helper,its own zod,1,true"


def test_an_export_of_another_release_fails_only_where_it_is_used(car):
    manifest = car.load_module("""
        import { defineTool, futureHelper as helper } from '@deepseek-ai/dsh-tools'
        export const apply = ctx => {
          ctx.tools.register(defineTool({ name: 'old', execute: () => 'works' }))
          ctx.tools.register(defineTool({ name: 'new', execute: () => helper() }))
        }""")
    assert "futureHelper" in manifest["notes"][0]
    assert car.text("old") == "works"
    assert 'no export "futureHelper"' in car.failure("new")


def test_packages_in_one_sandbox_serve_each_other(car):
    user = """import { unit } from 'provider'
        export const inject = ['tools', 'scale']
        export const apply = ctx => ctx.tools.register({
          name: 'weigh', execute: () => ctx.scale.weight + unit })"""
    provider = "export const unit = 'kg'; export const apply = ctx => ctx.provide('scale', { weight: 3 })"
    packages = [car.package({"index.js": user}), car.package({"index.js": provider}, name="provider")]
    manifest = car.load(*packages, {"builtin": "dsh-tool-todo"})
    assert {tool["name"] for tool in manifest["tools"]} == {"weigh", "todo_write"}
    assert car.text("weigh") == "3kg"


def test_skills_by_code_and_by_file(car):
    by_code = """export const inject = ['skills']
        export const apply = ctx => ctx.skills.register({
          name: 'coded', description: 'C', content: 'Do.' })"""
    folder = car.site.root / "only skill"
    folder.mkdir()
    (folder / "SKILL.md").write_bytes(
        "\ufeff---\r\nname: My Skill\r\ndescription: 技能\r\n---\r\nStep.\r\n".encode()
    )
    manifest = car.load({"name": "only", "root": folder}, car.package({"index.js": by_code}))
    assert manifest["skills"] == [
        {"name": "coded", "description": "C", "content": "Do."},
        {"name": "my-skill", "description": "技能", "content": "Step."},
    ]


DYNAMIC = """return { inject: ['tools'], apply(ctx) {
  harness.registerTool(ctx, harness.defineTool({
    name: 'twice', description: 'Double n', parameters: { n: { type: 'number', required: true } },
    output: { schema: { type: 'number' }, render: (_, v) => [{ type: 'text', text: String(v) }] },
    execute: async ({ n }) => n * 2 }))
} }"""


def test_a_dynamic_plugin_runs(car):
    assert car.load({"code": DYNAMIC})["tools"][0]["name"] == "twice"
    assert car.text("twice", n=4) == "8"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("return { apply() {\n\n  throw new Error('boom') } }", r"(?s)boom\n.*plugin\.js:3:9"),
        ("await null\nmissing()", r"(?s)missing is not defined\n.*plugin\.js:2:1"),
        ("const forgot = {}", "must `return` a plugin"),
    ],
)
def test_a_dynamic_plugins_failure_carries_its_own_lines(car, code, cause):
    with pytest.raises(car.Error, match=cause):
        car.load({"code": code})


def test_syntax_is_checked_without_running_anything(car):
    assert car.request("syntax", code="await 1; process.exit(3)") == {}
    with pytest.raises(car.Error, match=r"(?s)plugin\.js:2.*\^.*SyntaxError"):
        car.request("syntax", code="let a\nlet b: number")
    with pytest.raises(car.Error, match="SyntaxError"):
        car.request("syntax", code="}); process.exit(3); (function () {")
