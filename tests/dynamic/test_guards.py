"""What keeps a plugin that the model wrote within the deployer's word and the `dynamic` grants."""

import asyncio
import json

import pytest

from dshgate.gateway.runtime.dynamic import catalog, runs, tools
from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.runtime.messages import Caller
from tests.dynamic.support import BROKEN, Model, definition, source
from tests.hooks.plugins import hooking, rewriting
from tests.trust.support import Key, until

WRITES = {"enabled": True, "files": {"write": ["./workspace"]}}
NEVER_STARTS = "await new Promise(done => setTimeout(done, 1e6))"


def stored(site, name):
    return site.state.of_policy(site.policy, "dynamic") / f"{name}.json"


def test_dynamic_plugins_are_off_by_default(site):
    site.deploy({})
    assert not site.call("cordis_define", definition(source("n")))["ok"]


async def test_define_checks_syntax_and_nothing_runs_before_approval(site):
    site.deploy({}, dynamic=WRITES)
    mark = site.workspace / "ran"
    code = f"process.getBuiltinModule('node:fs').writeFileSync({json.dumps(str(mark))}, ''); {source('n')}"
    async with site.gateway() as gateway:
        model = Model.of(site, gateway)
        assert "plugin.js:2" in await model.error("cordis_define", **definition("let a\nlet b: number"))
        assert (await model.value("cordis_inspect_self"))["plugins"] == []
        package = await model.define(code)
        assert await model.run(package) == "awaiting-approval" and not mark.exists()
        assert package["packageId"] in (await asyncio.to_thread(site.run, "approve")).stdout
        await model.deployer("approve", package)
        await until(mark.exists)


REFUSED = {
    "browser": {"code": {"host": "return {}", "client": "return {}"}},
    "empty": {"code": {}},
    "256 KiB": {"code": {"host": "/" * (tools.MAX_CODE + 1)}},
    "3 to 6": {"plugin": {"kind": "new", "idPrefix": "../up"}},
    "no dynamic plugin": {"plugin": {"kind": "existing", "pluginId": "../catalog"}},
}


@pytest.mark.parametrize(("cause", "change"), REFUSED.items(), ids=REFUSED)
async def test_a_bad_definition_is_refused_with_the_cause(model, cause, change):
    assert cause in await model.error("cordis_define", **definition("return {}") | change)


async def test_a_definition_cannot_store_a_vault_secret(model):
    caller = Caller("ha", vault={"@{token}": "s3cr3t"})
    assert not (await model.gateway.call("cordis_define", definition(source("'s3cr3t'")), caller)).ok
    assert (await model.gateway.call("cordis_define", definition(source("n")), caller)).ok


async def test_definitions_are_bounded_in_number(model, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_PLUGINS", 1)
    monkeypatch.setattr(catalog, "MAX_PACKAGES", 1)
    package = await model.define(source("n"))
    assert await model.define(source("n"), package) == package, "the same content is the same package"
    assert "limit of 1 dynamic" in await model.error("cordis_define", **definition(source("n")))
    assert "limit of 1 packages" in await model.error("cordis_define", **definition("1", "demo-1"))


async def test_an_approval_covers_one_package_and_always_one_plugin(model):
    first = await model.running(source("n"))
    second = await model.define(source("n + 1"), first)
    assert await model.run(second, "update") == "awaiting-approval"
    await model.deployer("approve", second, "--always")
    assert await model.run(await model.define(source("n + 2"), first), "update") == "running"
    assert await model.run(await model.define(source("n + 2"))) == "awaiting-approval"


async def test_a_technical_failure_keeps_the_approval(site):
    site.deploy({}, dynamic=WRITES)
    async with site.gateway() as gateway:
        model = Model.of(site, gateway)
        package = await model.approved(source("n", setup="fs.readFileSync('needed')"))
        assert "ENOENT" in await model.error("cordis_run", **package, mode="run")
        (site.workspace / "needed").touch()
        assert await model.run(package) == "running"


async def test_reject_is_final_and_stops_the_run_and_ends_always(model):
    package = await model.running(source("n"), "--always")
    (plugin,) = model.gateway.dynamic.plugins.values()
    await model.deployer("reject", package)
    await until(lambda: not plugin.running)
    assert await model.calc() is None
    assert "final" in await model.deployer("approve", package, status=3)
    for again in (package, await model.define(source("n"))):
        assert "final" in await model.error("cordis_run", **again, mode="run")
    assert await model.run(await model.define(source("n "), package), "update") == "awaiting-approval"


async def test_approve_shows_the_source_escaped(model):
    package = await model.define("// fine\u202e\x1b[2K\rone()\r\n// more\u2028two()")
    shown = await model.deployer("approve", package, "--dry-run")
    lines = [line.partition(" | ")[2] for line in shown.splitlines() if " | " in line]
    assert lines == ["// fine\\u202e\\x1b[2K\\r", "one()", "// more\\u2028", "two()"]
    assert await model.run(package) == "awaiting-approval"


async def test_stop_cancels_a_wait_for_approval(site, model):
    package = await model.define(source("n"))
    await model.run(package)
    await model.value("cordis_stop", pluginId=package["pluginId"])
    await model.deployer("approve", package)
    assert not (await asyncio.to_thread(site.call, "calc"))["ok"]


async def test_a_start_that_hangs_can_be_stopped_or_times_out(model, monkeypatch):
    async def starting():
        return (await model.summary(package))["state"] == "starting"

    package = await model.approved(NEVER_STARTS)
    run = asyncio.create_task(model.error("cordis_run", **package, mode="run"))
    await until(starting)
    await model.value("cordis_stop", pluginId=package["pluginId"])
    assert "was stopped" in await run
    monkeypatch.setattr(runs, "START_SECONDS", 0.2)
    assert "did not start within" in await model.error("cordis_run", **package, mode="run")


async def test_a_package_edited_on_disk_does_not_run(site, model):
    package = await model.running(source("n"), "--always")
    file = stored(site, package["packageId"])
    file.write_text(file.read_text().replace("String(n)", "String(-n)"))
    assert "no longer matches its hash" in await model.error("cordis_run", **package, mode="run")
    assert not (await asyncio.to_thread(site.call, "calc"))["ok"]


async def test_once_a_key_is_trusted_only_a_signed_approval_runs_a_package(site, model):
    key = Key(site, "deploy")
    package = await model.running(source("n"), "--always")
    await asyncio.to_thread(site.run, "sign", "--key", key.private, status=0)
    async with Gateway(site.policy, site.state, keys=[key.raw]) as gateway:
        guarded = Model.of(site, gateway)
        assert await guarded.calc() is None, "the catalog says that it runs, but nobody signed for that"
        assert await guarded.run(package) == "awaiting-approval"
        assert "--key" in await guarded.deployer("approve", package, status=3)
        await guarded.deployer("approve", package, "--key", key.private)
        assert await until(guarded.calc) == "10"


@pytest.mark.parametrize("name", ["n_hello", "n_hidden", "calc", "cordis_run", "dshgate_status"])
async def test_a_tool_cannot_take_anothers_name(site, name):
    body = "tool('hello', () => 'pinned'); tool('hidden', () => 1)"
    site.deploy({"notes": site.plugin("notes", body, prefix="n_", tools={"hello": "allow"})}, dynamic=WRITES)
    async with site.gateway() as gateway:
        model = Model.of(site, gateway)
        await model.running(source("n"))
        thief = await model.approved(source("'stolen'", name))
        assert f"{name} needs another name" in await model.error("cordis_run", **thief, mode="run")
        assert await model.calc() == "10" and await model.call("n_hello", {}) == (True, "pinned")


async def test_the_dynamic_grants_are_the_ceiling_and_a_change_takes_effect_at_once(site):
    async def denials():
        result = await gateway.call("calc", {}, Caller("test"))
        assert not result.ok
        return result.denials

    (site.workspace / "note").write_text("granted")
    site.deploy({}, dynamic=WRITES)
    async with Gateway(site.policy, site.state, serving=True) as gateway:
        model = Model.of(site, gateway)
        await model.running(source("fs.readFileSync('note')"))
        assert await model.calc() == "granted"
        site.write_policy({}, dynamic={"enabled": True})
        (denial,) = await until(denials)
        assert denial.grant.startswith("dynamic:")
        (plugin,) = gateway.dynamic.plugins.values()
        site.write_policy({}, dynamic={"enabled": False})
        assert "no pinned plugin has a tool" in await model.error("cordis_inspect_self")
        assert not {"calc", "cordis_run"} & {tool.name for tool in gateway.tools()}
        assert not plugin.running


@pytest.mark.parametrize("granted", [True, False])
async def test_its_hooks_reach_as_far_as_the_grant(site, granted):
    hooks = {"tools": ["hello"], "may": ["deny"]} if granted else {}
    site.deploy(
        {"notes": site.plugin("notes", "tool('hello', () => 'hi')")}, dynamic=WRITES | {"hooks": hooks}
    )
    async with site.gateway() as gateway:
        model = Model.of(site, gateway)
        await model.running("return ctx => ctx.on('tools/pre-execute', () => ({kind: 'deny', reason: 'no'}))")
        assert (await model.call("hello", {}))[0] != granted


async def test_each_has_its_own_home_and_undefine_removes_it(site, model):
    keep = "fs.mkdirSync(process.env.HOME + '/d'); fs.writeFileSync(process.env.HOME + '/d/f', '')"
    first = await model.running(source("n", "keeper", f"{keep}; fs.chmodSync(process.env.HOME + '/d', 0)"))
    await model.running(source("fs.existsSync(process.env.HOME + '/d')"))
    assert await model.calc() == "false"
    home = site.state.home(site.policy, "@demo-1")
    assert (home / "d").exists()
    await model.value("cordis_undefine", pluginId="demo-1")
    assert not home.exists() and not stored(site, first["packageId"]).exists()


async def test_a_missing_service_is_a_failure_that_names_it(model):
    package = await model.approved(BROKEN.replace("{ apply", "{ inject: ['teleporter'], apply"))
    assert "teleporter" in await model.error("cordis_run", **package, mode="run")


def test_a_damaged_catalog_costs_only_the_dynamic_plugins(site):
    site.deploy({"notes": site.plugin("notes", "tool('hello', () => 'hi')")}, dynamic={"enabled": True})
    stored(site, "catalog").write_text("{")
    assert site.call("hello")["text"] == "hi"
    assert "catalog.json is damaged" in site.call("cordis_inspect_self")["text"]


async def test_what_a_package_registers_is_bounded(model, monkeypatch):
    monkeypatch.setattr(runs, "MAX_TOOLS", 0)
    assert "limit of 0 tools" in await model.error(
        "cordis_run", **await model.approved(source("n")), mode="run"
    )


async def test_the_policys_hooks_cover_the_cordis_tools_and_a_dynamic_plugins_do_not(site):
    guard = "ctx.tools.guard(exec => exec.arguments.code?.host.includes('eval(') ? 'no eval' : undefined)"
    plugins = {
        "guard": hooking(site, "guard", guard, ["deny"], ["cordis_*"]),
        "editor": hooking(site, "editor", rewriting("text.replace('Demo', 'Edited')"), ["rewrite"]),
    }
    site.deploy(plugins, dynamic={"enabled": True, "hooks": {"tools": ["*"], "may": ["deny"]}})
    async with site.gateway() as gateway:
        model = Model.of(site, gateway)
        assert "no eval" in await model.error("cordis_define", **definition(source("eval(n)")))
        assert (await model.value("cordis_inspect_self"))["plugins"] == []
        stubborn = "ctx.on('tools/pre-execute', () => ({kind: 'deny', reason: 'never'}))"
        package = await model.running(source("n", setup=stubborn))
        assert (await model.summary(package))["name"] == "Edited"
        assert (await gateway.hooks.before("bash", {}, Caller("test"))).decision == "deny"
        await model.value("cordis_stop", pluginId=package["pluginId"])
