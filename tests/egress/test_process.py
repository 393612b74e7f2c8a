"""The egress process: when it starts, what it holds, what it records and how it ends."""

import asyncio
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import h11
import pytest

from dshgate.gateway.egress import dial
from dshgate.gateway.egress.channel import Channel
from dshgate.gateway.egress.http1 import Peer
from dshgate.gateway.egress.rules import Destination, Rules
from dshgate.gateway.egress.turns import SLICE, Turns, own_turns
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


@pytest.mark.root  # nobody else may look into it
async def test_it_holds_nothing_of_the_gateways(world, monkeypatch, tmp_path):
    monkeypatch.setenv("HOST_KEY", "the host's own")
    with open(tmp_path / "open", "w") as file:
        os.set_inheritable(file.fileno(), True)
        async with world.probe("api.test") as probe:
            await probe.value("get('http://api.test/')")
            [pid] = egress_processes()
            assert b"HOST_KEY" not in Path(f"/proc/{pid}/environ").read_bytes()
            assert not [path for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_file()]


async def test_it_confines_itself(world):
    async with world.probe("api.test") as probe:
        assert await probe.value("get('http://api.test/')") == "hello"
        [pid] = egress_processes()
        assert "NoNewPrivs:\t1" in Path(f"/proc/{pid}/status").read_text()


@pytest.mark.parametrize(
    "deed",
    [
        "open('made', 'w')",
        "os.execv(sys.executable, [sys.executable, '-c', ''])",
        "assert ctypes.CDLL(None).prctl(3)",  # PR_GET_DUMPABLE
    ],
    ids=["write", "exec", "dump"],
)
def test_once_confined_it_cannot(deed, tmp_path):
    def output(first):
        start = "import ctypes, os, sys; from dshgate.gateway.egress.server import confine"
        code = f"{start}; {first}; print('ready', flush=True); {deed}"
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
        return done.stdout, done.returncode

    assert (output("confine()"), output("pass")) == ((b"ready\n", 1), (b"ready\n", 0))


async def test_a_sandbox_with_many_costly_connections_lets_its_neighbour_run():
    """Counted in pieces of work, each longer than a slice, and not by the clock."""
    done = []

    def work(name):
        time.sleep(2 * SLICE)
        done.append(name)

    async def connection(turns, name):
        own_turns.set(turns)
        peer = Peer(None, h11.SERVER)
        peer.http.receive_data(b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n")
        peer.http.receive_data(b"1\r\nx\r\n" * 4)
        for _ in range(5):
            await peer.next()
            work(name)

    busy = Turns()
    await asyncio.gather(*(connection(busy, "busy") for _ in range(20)), connection(Turns(), "neighbour"))
    assert (done[:15].count("neighbour"), done.count("busy")) == (5, 100)


async def test_lookups_that_nobody_waits_for_any_more_are_not_made(monkeypatch):
    asked, answering = [], threading.Event()

    def resolver(name, *_, **__):
        asked.append(name)
        answering.wait(60)
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    async def outcomes(*names):
        dials = (dialler.dial(Destination(name, 80)) for name in names)
        return {type(error) for error in await asyncio.gather(*dials, return_exceptions=True)}

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    monkeypatch.setattr(dial, "RESOLVERS", 1)
    dialler = dial.Dialler(Rules([]), None)
    with monkeypatch.context() as patch:
        patch.setattr(dial, "CONNECT_PATIENCE", 0.1)
        assert await outcomes(*(f"{number}.slow.test" for number in range(50))) == {TimeoutError}
    await asyncio.sleep(0.1)
    answering.set()
    assert await outcomes("wanted.test") == {socket.gaierror}
    dialler.close()
    assert set(asked) - {b"0.slow.test"} == {b"wanted.test"}


@pytest.mark.parametrize("room", [True, False])
async def test_an_order_that_arrives_without_its_sockets_is_not_obeyed(room):
    heard, limits = asyncio.Queue(), resource.getrlimit(resource.RLIMIT_NOFILE)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    channel = Channel(
        ours, lambda _, fds: heard.put_nowait([*map(os.close, fds)]), lambda: heard.put_nowait("lost")
    )
    with theirs, socket.socket() as passed:
        socket.send_fds(theirs, [b"{}"], [passed.fileno()])
        # Not 0, under which the servers' threads could not poll.
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[0] if room else 3, limits[1]))
        try:
            assert await heard.get() == ([None] if room else "lost")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            channel.close()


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
