"""Define, approve, run, a failed update and the rollback, through each way to reach the gateway."""

import asyncio
import json
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from dshgate.gateway.runtime.dynamic.providers import EXAMPLE
from tests.dynamic.support import BROKEN, Model, source
from tests.trust.support import until


async def whole_story(model):
    first = await model.define(source("n * 2"))
    waiting = await model.value("cordis_run", **first, mode="run")
    assert waiting["status"] == "awaiting-approval" and await model.calc() is None
    assert f"dshgate approve {first['packageId']}" in waiting["message"]
    assert "n * 2" in await model.deployer("approve", first)
    assert await until(model.calc) == "20"

    broken = await model.define(BROKEN, first)
    assert await model.run(broken, "update") == "awaiting-approval"
    assert await model.calc() == "20", "the old run goes on while the new one waits"
    await model.deployer("approve", broken)
    assert "no luck" in await model.error("cordis_run", **broken, mode="update")
    assert await model.calc() is None, "nothing restarts by itself"
    seen = await model.value("cordis_inspect_self", **broken)
    assert seen["code"] == {"host": BROKEN} and seen["runtime"]["state"] == "failed"
    assert "no luck" in seen["runtime"]["host"]["error"] and "plugin.js:2" in seen["runtime"]["host"]["stack"]
    pointers = seen["plugin"]["currentPackageId"], seen["plugin"]["nextPackageId"]
    assert pointers == (first["packageId"], broken["packageId"])

    assert await model.run(first) == "running" and await model.calc() == "20"
    assert "nextPackageId" not in await model.summary(first)


async def test_through_the_gateway(site):
    site.deploy({}, dynamic={"enabled": True})
    async with site.gateway() as gateway:
        await whole_story(Model.of(site, gateway))


async def test_with_a_restart_before_every_step(site):
    async def call(tool, arguments):
        done = await asyncio.to_thread(site.call, tool, arguments)
        return done["ok"], done["text"]

    site.deploy({}, dynamic={"enabled": True})
    await whole_story(Model(site, call))


async def test_through_mcp(site):
    async def call(tool, arguments):
        if tool not in [each.name for each in (await session.list_tools()).tools]:
            return False, "not listed"
        result = (await session.call_tool(tool, arguments)).model_dump(by_alias=True)
        return not result["isError"], result["content"][0]["text"]

    async def note(message):
        notices.append(message.model_dump().get("method"))

    notices = []
    site.deploy({}, dynamic={"enabled": True})
    server = StdioServerParameters(
        command=sys.executable, args=["-m", "dshgate", "serve"], env=site.environment(), cwd=site.folder
    )
    async with stdio_client(server) as pipes, ClientSession(*pipes, message_handler=note) as session:
        await session.initialize()
        await whole_story(Model(site, call))
    assert "notifications/tools/list_changed" in notices


async def test_values_have_the_shapes_of_dsh(model):
    package = await model.approved(source("n", setup="ctx.provide('sums', {})"))
    plugin_id, package_id = package.values()
    assert plugin_id == "demo-1"
    assert await model.value("cordis_inspect_self") == {
        "mode": "plugins",
        "plugins": [{"pluginId": plugin_id, "name": "Demo", "packageCount": 1, "state": "defined"}],
    }
    assert await model.value("cordis_run", **package, mode="run") == package | {
        "status": "running",
        "pluginRunId": "run-1",
        "currentPackageId": package_id,
        "host": {"status": "running", "provides": ["sums"], "waitingFor": []},
        "client": {"status": "absent", "waitingFor": []},
        "tools": ["calc"],
    }
    summary = await model.summary(package)
    assert summary["activeRun"] == {"pluginRunId": "run-1", "packageId": package_id}
    assert [(row["packageId"], row["isCurrent"]) for row in summary["packages"]] == [(package_id, True)]
    for _ in range(2):
        assert await model.value("cordis_stop", pluginId=plugin_id) == {"pluginId": plugin_id}
    assert await model.calc() is None and (await model.summary(package))["state"] == "stopped"
    assert await model.run(package) == "running"
    assert await model.value("cordis_undefine", pluginId=plugin_id) == {
        "pluginId": plugin_id,
        "wasRunning": True,
    }
    assert await model.calc() is None
    assert "no dynamic plugin demo-1" in await model.error("cordis_run", **package, mode="run")


async def test_an_update_stops_the_old_run_first(site):
    site.deploy({}, dynamic={"enabled": True, "files": {"write": ["./workspace"]}})
    slow_end = (
        "async () => { await new Promise(done => setTimeout(done, 500)); fs.appendFileSync('log', 'end ') }"
    )
    async with site.gateway() as gateway:
        model = Model.of(site, gateway)
        old = await model.running(source("n", setup=f"ctx.effect(() => {slow_end})"), "--always")
        new = await model.define(source("n + 1", setup="fs.appendFileSync('log', 'start')"), old)
        assert 'use mode "update"' in await model.error("cordis_run", **new, mode="run")
        assert 'use mode "run"' in await model.error("cordis_run", **old, mode="update")
        for _ in range(2):
            assert await model.run(new, "update") == "running"
        assert (site.workspace / "log").read_text() == "end start" and await model.calc() == "11"


async def test_two_gateways_share_one_catalog(site, model):
    async with site.gateway() as other_gateway:
        other = Model.of(site, other_gateway)
        package = await model.running(source("n"))
        assert await until(other.calc) == "10"
        await other.value("cordis_stop", pluginId=package["pluginId"])
        await until(lambda: not model.gateway.dynamic.plugins)


async def test_every_listed_query_answers_and_what_it_teaches_runs(model):
    async def query(provider, method, **more):
        arguments = {"platform": "host", "provider": provider, "method": method} | more
        return (await model.value("cordis_inspect_query", **arguments))["data"]

    listed = (await model.value("cordis_inspect_list"))["providers"]
    data = {each["id"]: await query(each["id"], each["methods"][0]["name"]) for each in listed}
    services = [service["key"] for service in data["Service"]["services"]]
    assert data["Builtin"]["example"] == EXAMPLE and data["Grant"]["network"] == []
    await model.running(EXAMPLE.replace("['tools']", json.dumps(services)))
    assert await model.call("shout", {"text": "hi"}) == (True, "HI")
    assert "shout" in [tool["name"] for tool in (await query("Tool", "listTools"))["tools"]]
    assert (await query("Service", "listService", input={"service": "tools"}))["service"]["key"] == "tools"
    wrong = await model.error("cordis_inspect_query", platform="client", provider="Tool", method="listTools")
    assert "Tool.listTools" in wrong
