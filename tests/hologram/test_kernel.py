"""The test kernel catches what it claims to: each breach is made by a small plugin of the test's own."""

import json
import zipfile

import pytest

from tests.hologram.kernel import Kernel, Refusal, Violation
from tests.support.jail import PYTHON
from tests.support.site import eventually

PLUGIN = """#!{python} -I
import json, mmap, os, subprocess, sys
def send(**frame): print(json.dumps(frame), flush=True)
def ask(method, **params):
    send(id=1, method=method, params=params)
    return json.loads(input())
def register(name, inner=None):
    definition = dict(name=inner or name, parameters=dict(type="object"))
    return ask("tool.register", name=name, **{{"def": definition}})
memory = mmap.mmap(3, 0)
for line in sys.stdin:
    frame = json.loads(line)
    method, params, result = frame["method"], frame.get("params"), None
    if method == "handshake": result = {{"sdk_version": {version!r}, "arena_version": 3}}
    if method == {method!r}:
        {act}
    if "id" in frame: send(id=frame["id"], result=result)
    if method == "plugin.stop": break
"""


def package(folder, act="pass", method="plugin.start", version="v1.0", files=None):
    manifest = {"name": "rogue", "version": "1", "entry": "plugin.bin", "capabilities": ["core"]}
    with zipfile.ZipFile(folder / "rogue.hmap", "w") as archive:
        archive.writestr("plugin.json", json.dumps(manifest))
        archive.writestr("plugin.bin", PLUGIN.format(python=PYTHON, act=act, method=method, version=version))
        for name, text in (files or {}).items():
            archive.writestr(name, text)
    return folder / "rogue.hmap"


@pytest.mark.parametrize(
    ("act", "complaint"),
    [
        ("print('hello', flush=True)", "stray stdout"),
        ("send(id=9, error={'code': 1})", "no text"),
        ("send(result=1)", "answer to a notification"),
        ("send(id=2)", "second answer"),
        ("send(method='x', params='y' * 2**20)", "a line of"),
        ("register('has space')", "tool name"),
        ("register('a', 'b')", "is defined as"),
        ("ask('arena.alloc', size=10)", "leaked a block"),
        ("ask('arena.free', ref={'handle': 3, 'length': 1})", "no live block"),
        ("memory[64 + 217] = 1", "without the lock"),
    ],
)
def test_a_breach_fails_the_test(tmp_path, act, complaint):
    with pytest.raises(Violation, match=complaint), Kernel(tmp_path) as ha:
        ha.install(package(tmp_path, act))
        ha.start()


@pytest.mark.parametrize(
    ("act", "complaint"),
    [
        ("result = {'result': 'inline'}", "not by reference"),
        ("result = {'result_ref': params['frame'] | {'length': 10**6}}", "beyond its block"),
        ("result = {'result_ref': params['frame'] | {'flags': 3}}", "with flags 3"),
    ],
)
def test_a_result_must_lie_in_its_own_frame(tmp_path, act, complaint):
    with Kernel(tmp_path) as ha:
        ha.install(package(tmp_path, act, "tool.invoke"))
        ha.start()
        with pytest.raises(Violation, match=complaint):
            ha.invoke("any", {})


def test_a_write_after_a_cancel_and_a_surviving_child_are_caught(tmp_path):
    act = "input(); memory[params['frame']['Offset']] = 0; subprocess.Popen(['sleep', '60'], stdout=2)"
    with pytest.raises(Violation, match=r"outlived.*written after"), Kernel(tmp_path, generation=2) as ha:
        ha.install(package(tmp_path, act, "tool.invoke"))
        ha.start()
        ha.begin("any", {}).cancel()
        ha.offspring = ha.process.descendants()
        ha.check_offspring(patience=0)


def test_capabilities_names_and_settings_are_enforced(tmp_path):
    refused = [
        "ask('plugin.reloadOne', name='rogue')",
        "ask('no.such')",
        "ask('stage.lock')",
        "ask('settings.set', key='k', value=1)",
        "register('twice') and register('twice')",
        "ask('settings.registerDef', **{'def': {'key': 'k'}}) and ask('settings.get', key='missing')",
    ]
    act = (
        "; ".join(f"assert ({each})['error']" for each in refused)
        + "; ask('settings.set', key='k', value=True)"
    )
    with Kernel(tmp_path) as ha:
        ha.install(package(tmp_path, act))
        ha.start()
        assert ha.settings == {"k": "true"}


def test_another_major_version_disables_the_plugin(tmp_path):
    with Kernel(tmp_path) as ha:
        ha.install(package(tmp_path, version="2.0"))
        for reason in ("主版本不匹配", "disabled"):
            with pytest.raises(Refusal, match=reason):
                ha.start()


@pytest.mark.parametrize(("status", "starts"), [(0, 1), (1, 4)])
def test_only_a_crash_is_restarted_and_only_three_times(tmp_path, status, starts):
    with Kernel(tmp_path) as ha:
        ha.restart_delays = (0, 0, 0)
        ha.install(package(tmp_path, f"os._exit({status})", "tool.invoke"))
        ha.start()
        for count in range(1, starts + 1):
            eventually(lambda count=count: ha.starts == count)
            with pytest.raises(Refusal, match="exited"):
                ha.invoke("any", {})
        assert len(ha.background) == starts - 1


def test_unsafe_entries_and_duplicate_skills_are_fatal(tmp_path):
    with Kernel(tmp_path) as ha:
        with pytest.raises(Refusal, match="unsafe"):
            ha.install(package(tmp_path, files={"a..b": ""}))
        with pytest.raises(Violation, match="two paths"):
            ha.install(package(tmp_path, files={f"skill/{n}/skill.json": '{"name": "same"}' for n in "ab"}))
