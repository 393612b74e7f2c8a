"""The egress process: when it starts, what it holds, what it records and how it ends."""

import asyncio
import json
import os
import signal
import subprocess
from pathlib import Path

from dshgate.gateway.trust.audit import read_records
from tests.egress import world as fixtures
from tests.egress.world import egress_processes
from tests.support.site import COMMAND, eventually

internet, world = fixtures.internet, fixtures.world


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


async def test_it_starts_only_when_a_plugin_without_grants_tries_the_network(world):
    async with world.probe() as probe:
        await probe.refusals("'failed'")
        assert egress_processes() == []
        assert await probe.refused("get('https://api.test/')") == "api.test:443"
        [pid] = egress_processes()
    assert has_ended(pid)


async def test_it_holds_nothing_of_the_gateways(world, monkeypatch, tmp_path):
    monkeypatch.setenv("HOST_KEY", "the host's own")
    with open(tmp_path / "open", "w") as file:
        os.set_inheritable(file.fileno(), True)
        async with world.probe("api.test") as probe:
            await probe.value("get('http://api.test/')")
            [pid] = egress_processes()
            assert b"HOST_KEY" not in Path(f"/proc/{pid}/environ").read_bytes()
            assert not [path for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_file()]


async def test_it_is_started_again_after_a_crash(world):
    async with world.probe("*.wild.test") as probe:
        for _ in range(2):
            assert await probe.value("talk('a.wild.test', 80, 'GET / HTTP/1.0\\r\\n\\r\\n')") != "failed"
            [pid] = egress_processes()
            os.kill(pid, signal.SIGKILL)
            await asyncio.to_thread(eventually, lambda pid=pid: has_ended(pid))
    assert world.hosts_served() == ["a.wild.test:80"] * 2


def test_it_ends_when_the_gateway_is_killed(world):
    world.grant("api.test")
    code = json.dumps({"code": "await get('http://api.test/'); await sleep(60000)"})
    with subprocess.Popen(
        [*COMMAND, "call", "js", code], cwd=world.site.folder, env=world.site.environment()
    ) as gateway:
        try:
            eventually(lambda: world.requests)
            [pid] = egress_processes(gateway.pid)
        finally:
            gateway.kill()
    eventually(lambda: has_ended(pid))


async def test_connections_and_refusals_are_audited(world):
    before = len(list(read_records(world.site.state)))
    async with world.probe("api.test", "missing.test") as probe:
        await probe.run("""
            for (const host of ['api.test', 'api.test', 'missing.test', 'other.test'])
              await talk(host, 80, 'GET / HTTP/1.0\\r\\n\\r\\n')""")
    records = list(read_records(world.site.state))[before:]
    connections = [record for record in records if record["event"] == "connection"]
    assert (
        sum(r["count"] for r in connections if (r["target"], r["status"]) == ("api.test:80", "opened")) == 2
    )
    assert [r["target"] for r in connections if r["status"].startswith("failed")] == ["missing.test:80"]
    denial = next(record for record in records if record["event"] == "denial")
    assert (denial["plugin"], denial["target"]) == ("probe", "other.test:80")
    assert "other.test" in denial["grant"]


async def test_a_flood_of_refusals_does_not_flood_the_gateway(world):
    reported = []
    async with world.probe("api.test") as probe:
        await probe.run("")
        [link] = probe.gateway.facilities.egress.links.values()
        link.denied = lambda _, target: reported.append(target)
        # The requests between them keep the process reading, or the kernel would drop most refusals.
        await probe.run("""
            for (let port = 10000; port < 12000; port++) {
              if (port % 100 === 0) await get('http://api.test/')
              await talk('api.test', port)
            }""")
    assert reported[0] == "api.test:10000"
    assert len(reported) < 1000


async def test_a_child_programs_refusal_is_reported_with_its_port(world):
    async with world.probe(exec=["curl"]) as probe:
        assert await probe.refused("run('curl', 'telnet://api.test:5432')") == "api.test:5432"
