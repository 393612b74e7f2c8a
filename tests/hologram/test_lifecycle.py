"""Handshake, start, stop, and what becomes of a policy that is bad or that changes."""

import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.hologram.kernel import Refusal
from tests.hologram.kernel.lifecycle import CANARY
from tests.hologram.support import ECHO, GATE, ask, bundle, failure, installed, running
from tests.support.site import REPOSITORY, eventually


def test_an_unknown_protocol_is_refused_without_disabling_the_plugin(site):
    site.deploy({})
    with installed(site) as ha:
        ha.restart_delays = ()
        legacy = {"field_count": None, "arena_version": None, "protocol": 1, "shm_version": 1}
        for offer in (legacy, {"arena_version": 4}, {"field_count": 20}):
            with pytest.raises(Refusal, match="protocols v2 and v3"):
                ha.start(**offer)
        with pytest.raises(Refusal, match="no arena of version 2"):
            ha.start(arena_version=None)
        ha.start(core_version="2.1.0")
        assert "dshgate_status" in ha.tools


def test_the_launcher_run_by_hand_says_what_it_is(site):
    site.deploy({})
    with installed(site) as ha:
        done = subprocess.run([ha.folder / "plugin.bin"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and "only its kernel can start it" in done.stderr


def test_a_stop_ends_the_calls_in_flight_and_disposes_the_plugin(site):
    mark = site.workspace / "disposed"
    body = GATE + f"ctx.effect(() => () => fs.writeFileSync({json.dumps(str(mark))}, ''))"
    site.deploy({"p": site.plugin("p", body, files={"write": [site.workspace]})})
    with running(site) as ha:
        call = ha.begin("dsh_hold", {})
        eventually(lambda: ha.invoke("dsh_holding", {}) == "1")
        assert not mark.exists()
        ha.stop()
        assert "stopping" in str(call.reply.exception()) and mark.exists()


def test_no_sandbox_outlives_a_crash_or_a_closed_pipe(site):
    site.deploy({"p": site.plugin("p", ECHO)})
    with running(site) as ha:
        ha.restart_delays = (0,)
        assert ha.invoke("dsh_echo", {"text": "one"}) == "one"
        ha.kill()
        assert ha.offspring
        ha.check_offspring()
        eventually(lambda: ha.starts == 2)
        assert ha.invoke("dsh_echo", {"text": "two"}) == "two"
        ha.offspring = ha.process.descendants()
        ha.process.close_input()
        assert ha.process.gone.wait(30) and ha.process.status == 0


def test_nothing_of_the_kernels_reaches_the_launcher_or_a_sandbox(site):
    secrets = {"TOKEN": {"from_env": "GIVEN", "reveal": True}}
    master = {"KEY": {"from_env": "HOMED_SECURITY_KEY", "reveal": True}}
    body = "tool('env', () => ({all: process.env, given: process.env.TOKEN?.length}))"
    site.deploy({"p": site.plugin("p", body, secrets=secrets), "q": site.plugin("q", ECHO, secrets=master)})
    with running(site, env={"GIVEN": "granted-value", "HOMED_SECURITY_KEY": "master-key-value"}) as ha:
        seen = ask(ha, "dsh_env")
        assert seen["given"] == len("granted-value")
        assert not {"HA_PLUGIN_DIR", "GIVEN", *CANARY} & seen["all"].keys()
        assert "HOMED_SECURITY_KEY" in failure(ha.invoke("dsh_echo", {"text": "x"}))

        gateway = Path(f"/proc/{ha.process.pid}")
        assert "hologram-region" in (gateway / "maps").read_text()
        pipes = {
            f"pipe:[{os.fstat(pipe.fileno()).st_ino}]"
            for pipe in (ha.process.child.stdin, ha.process.child.stdout)
        }
        inspected = 0
        for pid in ha.process.descendants():
            with suppress(PermissionError):  # a jail's pid 1 is closed to an ordinary user
                child = Path(f"/proc/{pid}")
                held = {os.readlink(fd) for fd in (child / "fd").iterdir()}
                assert not held & pipes and not any("hologram-region" in target for target in held)
                assert str(ha.data / "stderr.log") not in held
                assert "hologram-region" not in (child / "maps").read_text()
                assert CANARY["HOLOGRAM_CANARY"].encode() not in (child / "environ").read_bytes()
                inspected += 1
        assert inspected
        # Not even a child that closed nothing would inherit them.
        for fd in (gateway / "fd").iterdir():
            if (target := os.readlink(fd)) in pipes or "hologram-region" in target or "eventfd" in target:
                flags = re.search(r"flags:\s*(\d+)", (gateway / "fdinfo" / fd.name).read_text())
                assert int(flags[1], 8) & os.O_CLOEXEC, target


def test_no_grant_reaches_the_kernels_own_folders(site):
    data = site.root / "hologram"
    places = {"plugins": "plugins", "skills": "skills", "graph": "memory", "db": "usage.db"}
    places |= {"other": "plugin_data/qq", "ours": "shared"}
    for place in places.values():
        (data / place).mkdir(parents=True)
    source = site.plugin("p", "tool('list', args => fs.readdirSync(args.path))")
    plugins = {n: source | {"prefix": f"{n}_", "files": {"read": [data / p]}} for n, p in places.items()}
    site.deploy(plugins)
    with running(site) as ha:
        assert ask(ha, "dsh_ours_list", path=str(data / "shared")) == []
        assert [name for name in ha.tools if name.startswith("dsh_")] == ["dsh_ours_list"]
        status = ha.invoke("dshgate_status", {})
        assert all(str(data / place) in status for place in places.values() if place != "shared")


def test_one_bad_plugin_costs_only_its_own_tools(site):
    names = ["taken", "has space", "x" * 62, "fine"]
    plugins = {
        "odd": site.plugin("odd", f"for (const n of {names}) tool(n, () => n)"),
        "p": site.plugin("p", ECHO),
    }
    site.deploy(plugins)
    site.write_policy(plugins | {"new": site.plugin("new", "tool('unpinned', () => 1)")})
    assert "new will offer no tools" in site.run("bundle", status=3).stderr
    with installed(site, site.folder / "dshplgadapter_bundle.hmap") as ha:
        ha.builtin["dsh_taken"] = lambda _: "another plugin's"
        ha.start()
        assert {name for name in ha.tools if name.startswith("dsh_")} == {"dsh_fine", "dsh_echo"}
        assert ha.invoke("dsh_fine", {}) == "fine"
        status = ha.invoke("dshgate_status", {})
        assert "not pinned" in status and "did not accept the tool dsh_taken" in status


def test_a_bad_policy_leaves_the_status_tool_to_say_why_until_it_is_mended(site):
    site.deploy({"p": site.plugin("p", ECHO)})
    hmap, good = bundle(site), site.policy.read_text()
    site.policy.write_text(good.replace("tools:", "tols:"))
    with running(site, hmap) as ha:
        assert (list(ha.tools), ha.stages) == (["dshgate_status"], [])
        assert re.search(r"dshgate\.yaml:\d+.*tols", ha.invoke("dshgate_status", {}))
        site.policy.write_text(good)
        eventually(lambda: "dsh_echo" in ha.tools)
        assert ha.invoke("dsh_echo", {"text": "back"}) == "back"
        assert "not running" not in ha.invoke("dshgate_status", {})
        assert "plugin.reloadOne" not in ha.requests


def test_the_bundle_carries_the_trusted_key_and_the_home(site):
    (site.home / "notes").mkdir()
    site.deploy(
        {"p": site.plugin("p", "tool('list', a => fs.readdirSync(a.path))", files={"read": ["~/notes"]})}
    )
    key = site.root / "key"
    site.run("keygen", key, status=0)
    trust = {"DSHGATE_TRUST": f"{key}.pub"}
    site.run("bundle", env=trust, status=3)
    site.run("sign", "--key", key, env=trust, status=0)
    with running(
        site, bundle(site, env=trust), env={"DSHGATE_HOME": "/nowhere", "PYTHONPATH": "/nowhere"}
    ) as ha:
        assert ask(ha, "dsh_list", path=str(site.home / "notes")) == []
        site.policy.write_text(site.policy.read_text() + "# edited by the model\n")
        ha.reload()
        assert list(ha.tools) == ["dshgate_status"] and "sign" in ha.invoke("dshgate_status", {})


def test_edits_add_and_withdraw_tools_without_a_reload(site):
    plugin = site.plugin("p", ECHO + "; tool('later', () => 'later')")
    site.deploy({"p": plugin | {"tools": {"echo": "allow"}}})
    with running(site) as ha:
        assert "dsh_later" not in ha.tools
        site.write_policy({"p": plugin | {"tools": {"later": "allow"}}})
        eventually(lambda: "dsh_later" in ha.tools)
        assert ha.invoke("dsh_later", {}) == "later"
        assert "echo" in failure(ha.invoke("dsh_echo", {"text": "withdrawn"}))
        site.write_policy({"p": plugin})
        eventually(lambda: ha.invoke("dsh_echo", {"text": "again"}) == "again")
        assert "plugin.reloadOne" not in ha.requests


def test_a_changed_definition_reloads_the_plugin_once_no_call_is_in_flight(site):
    site.deploy({"gate": site.plugin("gate", GATE), "p": site.plugin("p", ECHO)})
    with running(site) as ha:
        call = ha.begin("dsh_hold", {"text": "finished"})
        site.plugin("p", ECHO.replace("text", "words") + "; tool('sign', () => 1)")
        site.run("update", "p", status=0)
        eventually(lambda: "dsh_sign" in ha.tools)
        assert not ha.process.gone.wait(1)
        ha.invoke("dsh_release", {})
        assert call.result() == "finished"
        eventually(lambda: ha.starts == 2)
        assert list(ha.tools["dsh_echo"]["parameters"]["properties"]) == ["words"]
        assert ha.invoke("dsh_echo", {"words": "new"}) == "new"


def test_hundreds_of_plugins_are_all_registered(site):
    plugin = site.plugin("p", "for (let n = 0; n < 10; n++) tool('t' + n, () => 'tool ' + n)")
    site.deploy({"p": plugin})
    lock = json.loads(site.lock.read_text())
    site.lock.write_text(json.dumps(lock | {"plugins": {f"p{n}": lock["plugins"]["p"] for n in range(300)}}))
    site.write_policy({f"p{n}": plugin | {"prefix": f"p{n}_"} for n in range(300)})
    with running(site) as ha:
        assert sum(name.startswith("dsh_") for name in ha.tools) == 3000
        assert ha.invoke("dsh_p299_t9", {}) == "tool 9"


def test_the_skills_own_example_is_defined_approved_updated_and_rolled_back(site):
    code = re.search(r"```js\n(.*?)```", (REPOSITORY / "dshgate/skill/SKILL.md").read_text(), re.S)[1]
    site.deploy({}, dynamic={"enabled": True})
    with running(site) as ha:

        def define(plugin, host):
            return ask(
                ha, "cordis_define", plugin=plugin, name="Words", purpose="Count.", code={"host": host}
            )

        def run(package, mode):
            return ha.run_tool(
                "cordis_run", {key: package[key] for key in ("pluginId", "packageId")} | {"mode": mode}
            )

        first = define({"kind": "new", "idPrefix": "words"}, code)
        assert "dshgate approve" in run(first, "run") and "dsh_word_count" not in ha.tools
        site.run("approve", first["packageId"], "--always", status=0)
        eventually(lambda: "dsh_word_count" in ha.tools)
        assert ha.invoke("dsh_word_count", {"text": "one two"}) == "2"

        existing = {"kind": "existing", "pluginId": first["pluginId"]}
        assert "bad update" in run(define(existing, "throw new Error('bad update')"), "update")
        failure(ha.invoke("dsh_word_count", {"text": "one"}))
        assert "running" in run(first, "run")
        assert ha.invoke("dsh_word_count", {"text": "a b c"}) == "3"

        assert "running" in run(define(existing, code.replace("Count the words", "Tally words")), "update")
        eventually(lambda: ha.starts == 2 and "dsh_word_count" in ha.tools)
        assert ha.tools["dsh_word_count"]["description"].startswith("Tally")
        assert ha.invoke("dsh_word_count", {"text": "a b c d"}) == "4"
        assert first["packageId"] in ha.run_tool("cordis_inspect_self", {"pluginId": first["pluginId"]})
