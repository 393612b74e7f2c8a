"""Code under a real sandbox: JavaScript as a plugin, or Python in the sidecar's place, for native probes."""

import asyncio
import json
import os
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

from dshgate.gateway.runtime.deployment import read_deployment
from dshgate.gateway.runtime.messages import Caller
from dshgate.gateway.runtime.plan import Plan
from dshgate.sandbox_node.jail import process
from dshgate.sandbox_node.jail.client import Jail

PYTHON = os.path.realpath(sys.executable)
CALLER = Caller("test")
EVALUATE = "tool('js', (args, exec) => eval(`(async () => { ${args.code} })()`))"

PRELUDE = """
import ctypes, errno, json, os, sys
libc = ctypes.CDLL(None, use_errno=True)
def syscall(*args):
    failed = libc.syscall(*[ctypes.c_long(a) if isinstance(a, int) else a for a in args]) == -1
    return errno.errorcode[ctypes.get_errno()] if failed else "ok"
def attempt(action, *args, **options):
    try:
        action(*args, **options)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"
def report(value):
    print(json.dumps(value), flush=True)
"""


def deploy_js(site, **keys):
    """One plugin, `p`, whose tool `js` runs the body of an async function."""
    site.deploy({"p": site.plugin("p", EVALUATE, **keys)})


def regrant(site, **keys):
    site.write_policy({"p": site.plugin("p", EVALUATE, **keys)})


async def js(gateway, code, tool="js"):
    return await gateway.call(tool, {"code": code}, CALLER)


async def js_once(site, code, **keys):
    """Under these grants, in a gateway of its own."""
    regrant(site, **keys)
    async with site.gateway() as gateway:
        return await js(gateway, code)


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


def python_spec(site, code, *, may_spawn=False, **keys):
    regrant(site, exec=[PYTHON], **keys)
    deployment = read_deployment(site.policy, site.state)
    home = site.state.home(site.policy, "p")
    home.mkdir(exist_ok=True)
    spec = Plan(deployment, deployment.policy.plugins["p"], home, {}, rehearsal=False).spec({}, {}, {})
    return spec | {"argv": [PYTHON, "-S", "-c", PRELUDE + textwrap.dedent(code)], "may_spawn": may_spawn}


async def run_spec(spec):
    """The exit status and the output."""
    jail = await Jail.launch(spec)
    with jail.channel, open(jail.output) as output:
        try:
            text = await asyncio.wait_for(asyncio.to_thread(output.read), 60)
        finally:
            asyncio.get_running_loop().call_later(1, jail.kill)
        return await jail.ended, text


async def python(site, code, **options):
    """What the code passes to `report`."""
    status, text = await run_spec(python_spec(site, code, **options))
    assert status == 0, text
    return json.loads(text)


WITHOUT = {
    "landlock": "landlock.restrict_self = lambda spec: None",
    "seccomp": "kernel.load_filter = lambda program: None",
}


@contextmanager
def altered_launcher(*statements):
    """Jails come from a launcher that has first run these statements: the tests' way to turn a layer off."""
    imports = "from dshgate.sandbox_node.jail import identity, init, kernel, landlock, mounts, seccomp"
    saved = process._BOOT, process._running
    first, _, last = process._BOOT.partition("; from")
    process._BOOT = "\n".join([first, imports, *map(textwrap.dedent, statements), f"from{last}"])
    process._running = None
    try:
        yield
    finally:
        if process._running:
            process._running[1].close()
            process._running[0].wait()
        process._BOOT, process._running = saved


def is_alive(pid):
    with suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False
