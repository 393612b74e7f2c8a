"""The jail alone, from the request to the end of its last process, around a program that does nothing."""

import os
import shutil
import subprocess
import sys
from functools import partial
from statistics import median

import uvloop

from bench.contenders import PROGRAMS, need_programs
from bench.figures import Comparison, expect, in_turns, milliseconds
from dshgate.gateway.runtime.deployment import read_deployment
from dshgate.gateway.runtime.plan import Plan
from dshgate.sandbox_node.jail.client import Jail
from dshgate.sandbox_node.jail.kernel import memfd_create
from dshgate.sandbox_node.jail.seccomp import compile_filter

_BIND_OPTIONS = {"write": "--bind", "home": "--bind", "device": "--dev-bind"}


def _spec(stage, grants):
    """A plugin's real jail, with `true` in the sidecar's place."""
    folders = [stage.folder / f"granted-{number}" for number in range(grants)]
    for folder in folders:
        folder.mkdir(exist_ok=True)
    program = os.path.realpath(shutil.which("true"))
    stage.write_policy({"echo": stage.echo_entry() | {"files": {"write": folders}}})
    deployment = read_deployment(stage.policy, stage.state)
    home = stage.state.home(stage.policy, "echo")
    home.mkdir(parents=True, exist_ok=True)
    spec = Plan(deployment, deployment.policy.plugins["echo"], home, {}, rehearsal=False).spec({}, {}, {})
    spec["mounts"].append({"kind": "program", "source": program, "target": program})
    return spec | {"argv": [program]}


def _bubblewrap(spec):
    """The same namespaces, mounts and links. It has no Landlock."""
    argv = [shutil.which("bwrap"), "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
    argv += ["--cap-drop", "ALL", "--clearenv", "--proc", "/proc"]
    for mount in sorted(spec["mounts"], key=lambda mount: mount["target"]):
        if mount["source"]:
            argv += [_BIND_OPTIONS.get(mount["kind"], "--ro-bind"), mount["source"], mount["target"]]
        else:
            argv += ["--tmpfs", mount["target"]]
    for path, target in spec["links"].items():
        argv += ["--symlink", target, path]
    return [*argv, "--chdir", spec["cwd"], *spec["argv"]]


async def _run(spec):
    jail = await Jail.launch(spec)
    expect(await jail.ended, 0)
    jail.channel.close()
    os.close(jail.output)


def _run_filtered(argv, program):
    """bubblewrap, loading the jail's own seccomp filter."""
    with open(memfd_create("filter"), "w+b", buffering=0) as file:
        file.write(program)
        file.seek(0)
        fd = file.fileno()
        subprocess.run([argv[0], "--seccomp", str(fd), *argv[1:]], pass_fds=[fd], check=True)


def _turn(action):
    return median(milliseconds(action) for _ in range(9))


def jail(stage):
    """Building a jail and running `true` in it."""
    need_programs("this row", bwrap="bubblewrap")
    stage.deploy({"echo": stage.echo_entry()})
    loop, program = uvloop.new_event_loop(), compile_filter(False, os.uname().machine)
    for label, grants in (("1 grant", 1), ("50 grants", 50)):
        spec = _spec(stage, grants)
        actions = {
            "ours": lambda spec=spec: loop.run_until_complete(_run(spec)),
            "bubblewrap": partial(_run_filtered, _bubblewrap(spec), program),
            "bubblewrap, no filter": partial(subprocess.run, _bubblewrap(spec), check=True),
        }
        times = in_turns({name: partial(_turn, action) for name, action in actions.items()}, 9)
        for peer, wanted in (("bubblewrap", 1), ("bubblewrap, no filter", None)):
            yield Comparison(f"Jail alone, {label}", times["ours"], peer, times[peer], wanted)
    yield _floor(stage)


def _floor(stage):
    true = shutil.which("true")
    argv = [sys.executable, "-S", PROGRAMS / "forks.py", true]
    with subprocess.Popen(argv, 0, None, subprocess.PIPE, subprocess.PIPE, env=stage.environment()) as server:

        def fork():
            server.stdin.write(b"\n")
            expect(server.stdout.read(16), b"0\n")

        actions = {"forks": fork, "direct": partial(subprocess.run, [true], check=True)}
        times = in_turns({name: partial(_turn, action) for name, action in actions.items()}, 9)
    return Comparison("Its floor: Python's two forks", times["forks"], "`true` alone", times["direct"])
