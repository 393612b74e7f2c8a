"""A plugin cannot take the machine's memory, processes, disk or time. Every hog here stops by itself."""

import asyncio
import json
import os
import re

import pytest

from dshgate.gateway.runtime import logs, supervisor
from tests.support.jail import EVALUATE, PYTHON, deploy_js, is_alive, js, js_once, regrant, until

LINGER = "await sleep(8000); return 'survived'"
CHILD = "require('child_process').spawn({program}, ['-S', '-c', {code}])"
OUTLIVES_ITS_FIRST_THREAD = """
import ctypes, threading, time
def hog():
    time.sleep(0.5); kept = b'x' * (300 << 20); time.sleep(9)
threading.Thread(target=hog).start(); ctypes.CDLL(None).pthread_exit(None)"""

FILLS_SOCKET_PAIRS = """
import socket, time
kept = [end for _ in range(480) for end in socket.socketpair()]
for end in kept:
    end.send(bytes(1 << 20), socket.MSG_DONTWAIT)
time.sleep(9)"""


def child(code):
    return CHILD.format(program=json.dumps(PYTHON), code=json.dumps(code))


@pytest.fixture(autouse=True)
def deployed(site):
    deploy_js(site)


HOGS = {
    "buffers": "globalThis.kept = Array.from({ length: 30 }, () => Buffer.alloc(10 << 20, 1))",
    "heap": "globalThis.kept = Array.from({ length: 300 }, () => new Array(1 << 17).fill(0.5))",
    "tmp": "fs.writeFileSync('/tmp/a', Buffer.alloc(1 << 20)); for (let i = 0; i < 195; i++) "
    "fs.copyFileSync('/tmp/a', `/tmp/${i}`)",
    "children": "for (let i = 0; i < 3; i++) "
    + child("import time; kept = b'x' * (90 << 20); time.sleep(9)"),
    "orphan": child(
        "import os, time\nif not os.fork():\n os.setsid(); kept = b'x' * (300 << 20); time.sleep(9)"
    ),
    "tcp": """
        const net = require('net'), data = Buffer.alloc(8 << 20), kept = globalThis.kept = []
        const server = net.createServer({ pauseOnConnect: true }, each => kept.push(each)).listen(0)
        for (let i = 0; i < 100; i++) net.connect(server.address().port, '127.0.0.1').write(data)""",
    "socket pairs": child(FILLS_SOCKET_PAIRS),
    "headless": child(OUTLIVES_ITS_FIRST_THREAD),
}


@pytest.mark.parametrize("hog", HOGS)
async def test_memory_is_limited_over_the_whole_sandbox(site, hog):
    keys = {"exec": [PYTHON]} if "spawn" in HOGS[hog] else {}
    killed = await js_once(site, f"{HOGS[hog]}; {LINGER}", limits={"memory": "200MiB"}, **keys)
    assert killed.status == 1 and "200MiB" in killed.text and "limits.memory" in killed.text
    if hog != "heap":  # V8's own cap can come first
        assert int(re.search(r"reached (\d+)MiB", killed.text)[1]) >= 200
    assert (await js_once(site, f"{HOGS[hog]}; await sleep(900)", limits={"memory": "1GiB"}, **keys)).ok


async def test_pages_shared_after_a_fork_count_once(site):
    forks = "import os, time; kept = b'x' * (100 << 20); os.fork(); os.fork(); time.sleep(1)"
    code = f"return await new Promise(done => {child(forks)}.on('exit', done))"
    assert (await js_once(site, code, exec=[PYTHON], limits={"memory": "200MiB"})).text == "0"


async def test_processes_and_threads_are_limited(site):
    code = """
        const started = Array.from({ length: 40 }, () => require('child_process').spawn('sleep', ['9']))
        for (const each of started) each.on('error', () => {})
        return started.filter(each => each.pid).length"""
    assert int((await js_once(site, code, exec=["sleep"], limits={"processes": 30})).text) < 30
    assert (await js_once(site, code, exec=["sleep"], limits={"processes": 100})).text == "40"


async def test_open_files_are_limited(site):
    code = "for (let i = 0; i < 200; i++) fs.openSync('/dev/null')"
    assert "EMFILE" in (await js_once(site, code, limits={"open_files": 100})).text
    assert (await js_once(site, code, limits={"open_files": 300})).ok


FILLERS = {
    "files": "for (let i = 0; i < 8; i++) fs.writeFileSync(`${home}/${i}`, Buffer.alloc(1 << 20))",
    "empty files": "for (let i = 0; i < 2000; i++) fs.writeFileSync(`${home}/${i}`, '')",
    "deleted files": "for (let i = 0; i < 8; i++) { const fd = fs.openSync(`${home}/x`, 'w'); "
    "fs.unlinkSync(`${home}/x`); fs.writeSync(fd, Buffer.alloc(1 << 20)) }",
    "home and tmp": "for (const at of [home, '/tmp']) fs.writeFileSync(`${at}/x`, Buffer.alloc(3 << 20))",
}


@pytest.mark.parametrize("filler", FILLERS)
async def test_disk_is_limited(site, filler):
    code = f"const home = process.env.HOME; {FILLERS[filler]}; "
    killed = await js_once(site, code + LINGER, limits={"disk": "4MiB"})
    assert killed.status == 1 and "limits.disk" in killed.text
    assert (await js_once(site, code + "await sleep(300)", limits={"disk": "64MiB"})).ok


async def test_a_home_over_its_limit_does_not_start_again(site):
    assert (await js_once(site, f"const home = process.env.HOME; {FILLERS['files']}")).ok
    refused = await js_once(site, "return 1", limits={"disk": "4MiB"})
    assert refused.status == 4 and "limits.disk" in refused.text


async def test_each_file_in_a_write_grant_is_capped(site):
    code, files = "fs.writeFileSync('big', Buffer.alloc(5 << 20))", {"write": "./workspace"}
    assert "EFBIG" in (await js_once(site, code, files=files, limits={"disk": "4MiB"})).text
    assert (await js_once(site, code, files=files, limits={"disk": "6MiB"})).ok


async def test_a_result_is_limited(site):
    code = "return '好'.repeat(1000)"
    assert "limits.result" in (await js_once(site, code, limits={"result": "2KiB"})).text
    assert (await js_once(site, code, limits={"result": "3KiB"})).text == "好" * 1000


async def test_a_flood_of_output_is_dropped_and_the_call_still_answered(site):
    code = "console.log('first \\x1b[2J'); for (let i = 0; i < 2000; i++) console.log('x'.repeat(3000))"
    code += "; await new Promise(done => process.stdout.write('', done)); return 1"
    assert (await js_once(site, code)).text == "1"
    log = site.state.log(site.policy, "p")
    assert log.stat().st_size < logs.FILE_BYTES and not log.with_suffix(".log.1").exists()
    assert "first \\x1b[2J\n" in log.read_text() and "being dropped" in log.read_text()


async def test_at_the_deadline_a_call_is_cancelled_and_a_polite_plugin_lives(site):
    regrant(site, limits={"timeout": 2})
    async with site.gateway() as gateway:
        await gateway.plugins["p"].start()
        pid = gateway.plugins["p"].pid
        late = await js(gateway, "await new Promise(done => exec.signal.onabort = done); globalThis.told = 1")
        assert late.status == 1 and "within 2 s" in late.text
        await asyncio.sleep(2.3)
        assert (await js(gateway, "return told")).text == "1"
        assert gateway.plugins["p"].pid == pid


async def test_a_plugin_that_ignores_the_cancel_is_killed_and_started_again(site):
    regrant(site, limits={"timeout": 2})
    async with site.gateway() as gateway:
        await gateway.plugins["p"].start()
        pid = gateway.plugins["p"].pid
        assert (
            "within 2 s"
            in (await js(gateway, "const end = Date.now() + 40000; while (Date.now() < end);")).text
        )
        assert is_alive(pid)  # answered first, killed later
        await until(lambda: "ignored a cancelled call" in gateway.plugins["p"].trouble, 15)
        assert not is_alive(pid)
        assert (await js(gateway, "return 1")).ok


async def test_a_sandbox_yields_the_processor_and_is_first_for_the_oom_killer(site):
    code = "return [require('os').getPriority(), +fs.readFileSync('/proc/self/oom_score_adj')]"
    priority, score = json.loads((await js_once(site, code)).text)
    assert priority > os.getpriority(os.PRIO_PROCESS, 0) and score == 1000
    assert not (await js_once(site, "require('os').setPriority(0)")).ok
    assert (await js_once(site, "require('os').setPriority(19)")).ok


async def test_three_restarts_are_immediate_and_later_calls_wait(site, monkeypatch):
    assert [supervisor.back_off(deaths) for deaths in (1, 3, 4, 5, 6, 99)] == [0, 0, 1, 2, 4, 30]
    real = supervisor.back_off
    monkeypatch.setattr(supervisor, "back_off", lambda deaths: real(deaths) * 100)
    site.write_policy({"p": site.plugin("p", EVALUATE, limits={"timeout": 3})})
    async with site.gateway() as gateway:
        for _ in range(4):
            assert "exited with status 7" in (await js(gateway, "process.exit(7)")).text
        waited = await js(gateway, "return 1")
        assert "no answer within 3 s" in waited.text and "status 7" in waited.text
    monkeypatch.setattr(supervisor, "back_off", real)
    async with site.gateway() as gateway:
        for _ in range(4):
            await js(gateway, "process.exit(7)")
        assert (await js(gateway, "return 1")).ok
