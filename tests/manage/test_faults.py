"""Kills, full disks and rivals during a change."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.manage.change import changing
from tests.support.site import COMMAND

# Every step that another process can see is a rename.
KILLED_AT_A_RENAME = """
import itertools, os, signal, sys
from dshgate.gateway.cli.main import run
count, step = itertools.count(), int(sys.argv[1])
def hook(event, _):
    if event == "os.rename" and next(count) == step:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
sys.exit(run(sys.argv[2:]))
"""

# Moves a folder onto a small disk of its own, and adds a plugin with so many pages of it free.
ON_A_FULL_DISK = """
import ctypes, json, os, shutil, subprocess, sys
from pathlib import Path
from tests.support.isolation import CLONE_NEWNS, unshare
folder, pages = Path(sys.argv[1]), int(sys.argv[2])
saved = shutil.copytree(folder, f"{folder}.{pages}")
unshare(CLONE_NEWNS)
mount = ctypes.CDLL(None).mount
assert mount(None, b"/", None, ctypes.c_ulong(0x44000), None) == 0
assert mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), b"size=2m,mode=700") == 0
shutil.copytree(saved, folder, dirs_exist_ok=True)
os.chdir(os.getcwd())
free = os.statvfs(folder)
(folder / "filler").write_bytes(b"x" * (free.f_bavail - pages) * free.f_bsize)
def contents():
    kept = [*Path().glob("*dshgate.*"), *Path(os.environ["DSHGATE_HOME"]).glob("st*/*")]
    return {str(path): path.is_file() and path.read_text() for path in kept}
before = contents()
add = [sys.executable, "-m", "dshgate", "add", "./plugins/q"]
full = subprocess.run(add, capture_output=True, text=True)
same = contents() == before
(folder / "filler").unlink()
print(json.dumps([full.returncode, full.stderr, same, subprocess.run(add, capture_output=True).returncode]))
"""


def script(site, code, *args):
    command = [sys.executable, "-B", "-c", code, *map(str, args)]
    return subprocess.run(command, cwd=site.folder, env=site.environment(), capture_output=True, text=True)


def source(site, name):
    return site.plugin(name, f"tool('{name}_say', () => 'hi')")["source"]


@pytest.mark.parametrize("command", ["add", "remove", "update"])
def test_a_kill_at_any_step_leaves_every_entry_with_its_pin(empty, command):
    empty.run("add", source(empty, "p"), status=0)
    other = source(empty, "q")
    words = [command, *{"add": [other], "remove": ["p"], "update": ["p", other]}[command]]
    before = {path: path.read_bytes() for path in (empty.policy, empty.lock)}
    for step in range(20):
        status = script(empty, KILLED_AT_A_RENAME, step, *words).returncode
        empty.run("check", status=0)
        if status != -signal.SIGKILL:
            break
        for path, data in before.items():
            path.write_bytes(data)
    assert status == 0 and step >= 2
    assert not [path for path in empty.folder.iterdir() if path.name.startswith(".")]
    assert "(next)" not in empty.lock.read_text()


def test_ctrl_c_at_any_write_of_an_update_changes_nothing(empty, snapshot):
    empty.run("add", source(empty, "p"), status=0)
    empty.run("update", "p", source(empty, "q"), status=0)
    newest, before = source(empty, "r"), snapshot()
    interrupted = KILLED_AT_A_RENAME.replace(
        "os.kill(os.getpid(), signal.SIGKILL)", "raise KeyboardInterrupt"
    )
    for step in range(20):
        if not script(empty, interrupted, step, "update", "p", newest).returncode:
            break
        assert snapshot() == before
        assert "added tool p_say" in empty.run("update", "p", "--rollback", "--dry-run", status=0).stdout
    assert 4 <= step < 19


@pytest.mark.parametrize(("disk", "pages"), [("policy", 0), ("policy", 1), ("state", 1)])
def test_a_full_disk_changes_nothing(empty, disk, pages):
    # With one page free the lock fits, and then the policy, of several pages, does not.
    empty.policy.write_text("#" * 200_000 + "\n" + empty.policy.read_text())
    empty.run("add", source(empty, "p"), status=0)
    source(empty, "q")
    done = script(empty, ON_A_FULL_DISK, empty.folder if disk == "policy" else empty.state.root, pages)
    assert done.returncode == 0, done.stderr
    status, errors, unchanged, status_with_room = json.loads(done.stdout)
    assert status and "No space left" in errors and "Traceback" not in errors
    assert unchanged and status_with_room == 0


def test_changes_at_once_all_take_effect(empty, pins):
    commands = [("add", source(empty, name)) for name in "abc"] + [("pin",), ("pin",), ("gc",)]
    with ThreadPoolExecutor(len(commands)) as pool:
        list(pool.map(lambda words: empty.run(*words, status=0), commands))
    assert sorted(pins()) == sorted(yaml.safe_load(empty.policy.read_text())["plugins"]) == ["a", "b", "c"]
    empty.run("check", status=0)


def test_a_reader_that_leaves_does_not_cost_the_store_what_was_pinned(empty):
    closed, pipe = os.pipe()
    os.close(closed)
    command, env = [*COMMAND, "add", source(empty, "p")], empty.environment(PYTHONUNBUFFERED="1")
    assert subprocess.run(command, cwd=empty.folder, env=env, stdout=pipe).returncode == 141
    os.close(pipe)
    assert empty.call("p_say")["text"] == "hi"


def test_an_edit_made_meanwhile_is_not_overwritten(empty):
    with changing(empty.policy, empty.state) as change:
        with change.editing() as text:
            text.put(("workspace",), "./other")
        empty.policy.write_text("version: 1 # by hand\n")
        with pytest.raises(BadUsage, match="edited meanwhile"):
            change.commit()
    assert empty.policy.read_text() == "version: 1 # by hand\n"
