"""Whenever the gateway dies, nothing of it is left; and a long run of crashes leaks nothing."""

import asyncio
import gc
import os
import random
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from dshgate.gateway.runtime import supervisor
from dshgate.sandbox_node.jail import process
from dshgate.sandbox_node.jail.client import Jail
from tests.support.jail import CALLER, EVALUATE, deploy_js, js, js_once, until
from tests.support.site import eventually

# Serves, starts a child, reloads, and kills itself once the named function has run the given number of times.
DOOMED = """
import asyncio, inspect, os, pkgutil, resource, sys
from pathlib import Path
from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.runtime.messages import Caller
from dshgate.gateway.state import State

owner, name, count, mark = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
resource.setrlimit(resource.RLIMIT_RTTIME, (mark, mark))
owner = pkgutil.resolve_name(owner)
real = getattr(owner, name)

def step(value):
    global count
    count -= 1
    return value if count else os.kill(os.getpid(), 9)

async def awaited(*args, **options):
    return step(await real(*args, **options))

setattr(owner, name, awaited if inspect.iscoroutinefunction(real) else lambda *a, **k: step(real(*a, **k)))

async def main():
    policy = Path("dshgate.yaml").resolve()
    code = "require('child_process').spawn('sleep', ['60'], { detached: true }); return 1"
    async with Gateway(policy, State.from_environment(), serving=True) as gateway:
        await gateway.call("js", {"code": code}, Caller("test"))
        policy.write_text(policy.read_text().replace("BEFORE", "AFTER"))
        await gateway.call("js", {"code": code}, Caller("test"))

asyncio.run(main())
"""
RUNTIME = "dshgate.gateway.runtime"


def marked(mark):
    """Every descendant inherits a resource limit, whatever namespace it is in."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (
                f" {mark} " in (folder / "limits").read_text()
                and "\nState:\tZ" not in (folder / "status").read_text()
            ):
                found.append(folder.name)
    return found


@pytest.mark.parametrize(
    ("owner", "name", "count"),
    [
        ("dshgate.sandbox_node.jail.process", "launcher", 1),
        ("socket", "send_fds", 1),
        ("dshgate.sandbox_node.jail.client:Jail", "_receive", 1),
        (f"{RUNTIME}.sandbox:Sandbox", "_enter_jail", 1),
        (f"{RUNTIME}.session:Session", "request", 1),
        (f"{RUNTIME}.sandbox:Sandbox", "load", 1),
        (f"{RUNTIME}.gateway:Gateway", "call", 1),
        (f"{RUNTIME}.supervisor:Plugin", "retire", 1),
        (f"{RUNTIME}.session:Session", "request", 3),
        (f"{RUNTIME}.sandbox:Sandbox", "load", 2),
        (f"{RUNTIME}.gateway:Gateway", "call", 2),
    ],
)
def test_no_sandbox_outlives_a_killed_gateway(site, owner, name, count):
    # The plugin stays up when its channel closes, so only the jail can end it. It gives up after a minute.
    stubborn = "process.exit = process.reallyExit = () => {}; setTimeout(() => process.kill(0, 9), 60000)"
    keys = {"exec": ["sleep"], "env": {"WHEN": "BEFORE"}, "network": ["example.test"]}
    site.deploy({"p": site.plugin("p", f"{EVALUATE}; if (process.env.STAY) {{ {stubborn} }}", **keys)})
    site.policy.write_text(site.policy.read_text().replace("WHEN", "STAY"))
    mark = 9_000_000_000 + os.getpid() * 1000 + random.randrange(1000)
    command = [sys.executable, "-c", DOOMED, owner, name, str(count), str(mark)]
    assert subprocess.call(command, cwd=site.folder, env=site.environment()) == -signal.SIGKILL
    eventually(lambda: not marked(mark), 15)
    assert str(site.root) not in Path("/proc/self/mounts").read_text()
    assert site.call("js", {"code": "return 1"})["ok"]
    site.run("audit", "--verify", status=0)


async def test_a_dead_launcher_is_replaced_and_its_jails_live_on(site):
    deploy_js(site)
    async with site.gateway() as gateway:
        assert (await js(gateway, "globalThis.kept = 1")).ok
        process._running[0].kill()
        process._running[0].wait()
        assert (await js(gateway, "return kept")).text == "1"
        await js(gateway, "process.exit()")
        assert (await js(gateway, "return 2")).text == "2"


async def test_a_start_cut_short_at_any_moment_leaks_nothing(site):
    deploy_js(site)

    async def cut_short(turns):
        async with site.gateway() as gateway:
            gateway.plugins["p"].start_soon()
            for _ in range(turns):
                await asyncio.sleep(0.0005 if turns > 8 else 0)

    await cut_short(100)
    before = footprint()[0]
    for turns in range(40):
        await cut_short(turns)
    await until(lambda: footprint()[0] <= before, 5)


async def test_a_gateway_without_room_for_a_jails_descriptors_says_so(site, monkeypatch):
    deploy_js(site)
    receive, limits = Jail._receive, resource.getrlimit(resource.RLIMIT_NOFILE)

    def without_room(jail):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            receive(jail)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(Jail, "_receive", without_room)
        failed = await js_once(site, "return 1", limits={"timeout": 10})
    assert failed.status == 4 and "ulimit -n" in failed.text
    assert (await js_once(site, "return 1")).ok


def footprint():
    """Descriptors, here and in the launcher, and resident bytes."""
    gc.collect()
    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in ("self", process._running[0].pid))
    return descriptors, int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.timeout(900)
async def test_a_soak_with_crashes_answers_every_call_and_stays_flat(site, monkeypatch):
    monkeypatch.setattr(supervisor, "RESTART_WINDOW", 0)  # else the back-off would be all that it measured
    entry = site.plugin("echo", "tool('echo', ({ n, crash }) => crash ? process.exit(1) : n)")
    site.deploy({f"p{index}": entry | {"prefix": f"p{index}_"} for index in range(20)})
    crashes = set(random.Random(1).sample(range(100_000), 200))
    answered = []

    async def drive(gateway, index, numbers):
        for n in numbers[index::20]:
            result = await gateway.call(f"p{index}_echo", {"n": n, "crash": n in crashes}, CALLER)
            assert result.text == (f"the plugin p{index} exited with status 1" if n in crashes else str(n))
        answered.append(len(numbers[index::20]))
        await gateway.plugins[f"p{index}"].start()

    async with site.gateway() as gateway:
        footprints = []
        for numbers in (range(20_000), range(20_000, 100_000)):
            await asyncio.gather(*(drive(gateway, index, numbers) for index in range(20)))
            footprints.append(footprint())
    assert sum(answered) == 100_000
    assert abs(footprints[1][0] - footprints[0][0]) <= 2  # the watchdog may have a file open
    assert footprints[1][1] - footprints[0][1] < 8 << 20
