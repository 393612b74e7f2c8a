"""Starting, idling, and edits to a running gateway's policy."""

import asyncio

import pytest

from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.runtime.messages import Caller
from dshgate.gateway.trust.audit import read_records
from tests.support.jail import CALLER, EVALUATE, deploy_js, is_alive, js, regrant, until


def serving(site):
    return Gateway(site.policy, site.state, serving=True)


def names(gateway):
    return [tool.name for tool in gateway.tools() if tool.plugin]


async def test_concurrent_first_calls_share_one_start(site):
    deploy_js(site)
    async with site.gateway() as gateway:
        assert gateway.statuses()[0].state == "ready"
        calls = [asyncio.create_task(js(gateway, f"return {n}")) for n in range(50)]
        await asyncio.sleep(0)
        calls.pop(0).cancel()
        assert [result.text for result in await asyncio.gather(*calls)] == [str(n) for n in range(1, 50)]
        assert gateway.statuses()[0].state == "running"
        pid = gateway.plugins["p"].pid
    assert not is_alive(pid)
    assert sum(record["event"] == "launch" for record in read_records(site.state)) == 1


async def test_an_idle_sandbox_stops_but_not_during_a_call(site):
    deploy_js(site, limits={"idle": "0.2s"})
    async with site.gateway() as gateway:
        assert (await js(gateway, "globalThis.kept = 1; await sleep(600); return kept")).text == "1"
        pid = gateway.plugins["p"].pid
        await until(lambda: not is_alive(pid))
        assert (await js(gateway, "return typeof kept")).text == "undefined"
        assert gateway.plugins["p"].trouble == ""


async def test_a_disposer_that_hangs_is_cut_off(site):
    site.deploy(
        {"p": site.plugin("p", f"{EVALUATE}; if (process.env.HANG) ctx.effect(() => () => sleep(6e5))")}
    )
    site.policy.write_text(site.policy.read_text() + "    env: {HANG: '1'}\n")
    async with site.gateway() as gateway:
        assert (await js(gateway, "return process.env.HANG")).text == "1"
        pid = gateway.plugins["p"].pid
    assert not is_alive(pid)


async def test_an_eager_plugin_starts_with_the_host_and_again_after_a_crash(site):
    deploy_js(site, start="eager")
    async with serving(site) as gateway:
        pid = await until(lambda: gateway.plugins["p"].pid)
        await js(gateway, "process.exit(1)")
        await until(lambda: gateway.plugins["p"].pid not in (None, pid))


async def test_only_the_changed_plugin_restarts(site):
    plugins = {name: site.plugin(name, EVALUATE, prefix=f"{name}_") for name in "abc"}
    site.deploy(plugins)
    async with serving(site) as gateway:
        for name in "abc":
            assert (await js(gateway, "globalThis.kept = 1", f"{name}_js")).ok
        plugins["b"]["env"] = {"NEW": "value"}
        plugins["c"] |= {"tools": {"js": {"rate": "9/min"}}, "limits": {"timeout": 9}}
        site.write_policy(plugins)
        kept = [
            (await js(gateway, "return globalThis.kept ?? process.env.NEW", f"{n}_js")).text for n in "abc"
        ]
        assert kept == ["1", "value", "1"]


async def test_a_withdrawn_grant_ends_at_once_and_no_disposer_uses_it(site):
    body = f"{EVALUATE}; ctx.effect(() => () => fs.writeFileSync('disposed', ''))"
    entry = site.plugin("p", body, files={"write": ["./workspace"]})
    site.deploy({"p": entry})
    async with serving(site) as gateway:
        running = asyncio.create_task(js(gateway, "fs.writeFileSync('began', ''); await sleep(40000)"))
        await until((site.workspace / "began").exists)
        site.write_policy({"p": entry | {"files": {"read": ["./workspace"]}}})
        assert "withdrew a grant" in (await running).text
        assert "EROFS" in (await js(gateway, "fs.writeFileSync('again', '')")).text
        assert not (site.workspace / "disposed").exists()
        site.write_policy({"p": entry})
        assert (await js(gateway, "return 1")).ok
    assert (site.workspace / "disposed").exists()


async def test_a_withdrawn_tool_ends_its_calls_and_the_host_is_told(site):
    deploy_js(site)
    async with serving(site) as gateway:
        await gateway.plugins["p"].start()
        told = []
        gateway.on_change(lambda: told.append(names(gateway)))
        running = asyncio.create_task(js(gateway, "await new Promise(done => exec.signal.onabort = done)"))
        await asyncio.sleep(0)
        regrant(site, tools={"js": "deny"})
        assert (await running).status == 3 and (await js(gateway, "return 1")).status == 3
        assert told == [[]]


@pytest.mark.parametrize("file", ["policy", "lock"])
async def test_a_broken_edit_keeps_the_last_good_policy_and_says_so(site, file):
    deploy_js(site)
    path = getattr(site, file)
    good = path.read_text()
    async with serving(site) as gateway:
        path.write_text("{oops")
        assert (await js(gateway, "return 1")).ok
        report = (await gateway.call("dshgate_status", {}, CALLER)).text
        assert "was not taken" in report and path.name in report
        path.write_text(good)
        assert "was not taken" not in (await gateway.call("dshgate_status", {}, CALLER)).text


async def test_a_plugin_added_or_updated_meanwhile_is_served(site):
    site.deploy({})
    async with serving(site) as gateway:
        await asyncio.to_thread(site.run, "add", site.plugin("p", "tool('say', () => 1)")["source"], status=0)
        await until(lambda: names(gateway) == ["say"])
        assert (await gateway.call("say", {}, CALLER)).text == "1"
        site.plugin("p", "tool('say', () => 2)")
        await asyncio.to_thread(site.run, "update", "p", status=0)
        assert (await gateway.call("say", {}, CALLER)).text == "2"


def test_a_slash_command_is_listed_and_run_under_the_policy(site):
    body = """ctx.commands.register({ name: 'greet', description: 'Greets.',
        handler: ({ rawInput }) => ({ kind: 'success', text: `hello ${rawInput.trim()}` }) })"""
    entry = site.plugin("p", body, inject=["commands"], tools={"/greet": "allow"})
    site.deploy({"p": entry})
    assert site.run("command").stdout == "/greet (p): Greets.\n"
    assert site.run("command", "/greet", "the", "world", status=0).stdout == "hello the world\n"
    site.write_policy({"p": entry | {"tools": None}})
    assert "/greet: allow" in site.run("command", "greet", status=3).stderr.replace('"', "").replace("'", "")


async def test_a_secret_of_several_lines_is_scrubbed_from_the_log(site):
    key = site.root / "key"
    key.touch(0o600)
    key.write_text("BEGIN\nmiddle-of-the-key\nEND")
    deploy_js(site, secrets={"KEY": {"from_file": key, "reveal": True}})
    async with site.gateway() as gateway:
        code = "for (const line of process.env.KEY.split('\\n')) { console.log(line); await sleep(50) }"
        assert (await js(gateway, code)).ok
    assert site.state.log(site.policy, "p").read_text().endswith(" [secret KEY]\n")


async def test_a_call_that_waits_for_a_start_is_withdrawn_too(site):
    deploy_js(site)
    async with serving(site) as gateway:
        waiting = asyncio.create_task(js(gateway, "return 1"))
        await asyncio.sleep(0)
        regrant(site, tools={"js": "deny"})
        gateway.follow_edits()
        assert (await waiting).status == 3


async def test_an_eager_plugin_is_tried_again_after_a_failed_start(site):
    deploy_js(site, start="eager", files={"read": "./later"})
    async with serving(site) as gateway:
        await until(lambda: "does not exist" in gateway.plugins["p"].trouble)
        (site.folder / "later").mkdir()
        await until(lambda: gateway.plugins["p"].running)


async def test_a_state_folder_that_cannot_be_written_fails_the_call_by_name(site):
    deploy_js(site)
    (site.state.of_policy(site.policy) / "logs").touch()
    async with site.gateway() as gateway:
        result = await js(gateway, "return 1")
    assert result.status == 4 and "logs" in result.text


async def test_a_vault_value_stays_out_of_the_log_and_the_denials(site):
    deploy_js(site, host=["vault"])
    code = "console.log('got hunter2-value'); fs.readFileSync('/srv/hunter2-value')"
    async with site.gateway() as gateway:
        result = await gateway.call("js", {"code": code}, Caller("test", vault={"@{pw}": "hunter2-value"}))
    assert [denial.target for denial in result.denials] == ["/srv/@{pw}"]
    assert site.state.log(site.policy, "p").read_text().endswith(" got @{pw}\n")


def test_hooks_takes_a_sandboxed_tool_under_hologramagents_name(site):
    guard = site.plugin("guard", "ctx.tools.guard(() => 'no')", hooks={"tools": ["js"], "may": ["deny"]})
    site.deploy({"guard": guard, "p": site.plugin("p", EVALUATE)})
    assert site.run("hooks", "dsh_js").stdout.startswith("deny")


def test_a_weak_password_does_not_garble_the_frame(site):
    deploy_js(site, secrets={"KEY": {"from_env": "KEY", "reveal": True}})
    result = site.call("js", {"code": "return `is ${process.env.KEY}`"}, env={"KEY": "tex"}, status=0)
    assert result["content"] == [{"type": "text", "text": "is [secret KEY]"}]
