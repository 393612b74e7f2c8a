"""pin, update and gc, through the real command."""

import json
import shutil

from dshgate.gateway.trust.audit import read_records
from tests.support.site import Site


def says(site, word, name="p", more="", **keys):
    return site.plugin(name, f"tool('{name}_say', () => '{word}')\n{more}", **keys)


def test_pin_never_replaces_pinned_code(site, snapshot):
    site.deploy({"p": says(site, "old")})
    before, entry = snapshot(), says(site, "new")
    assert "already pinned" in site.run("pin", status=0).stdout
    assert snapshot() == before and site.call("p_say")["text"] == "old"
    (site.folder / "plugins/p").rename(site.folder / "plugins/q")
    site.write_policy({"p": entry | {"source": "./plugins/q"}})
    before = snapshot()
    assert "dshgate update p" in site.run("pin", status=3).stderr
    assert snapshot() == before
    site.run("update", "p", status=0)
    assert site.call("p_say")["text"] == "new"


def test_new_config_describes_the_pinned_code_again(site, pins):
    entry = site.plugin("p", "tool(config.name, () => 'old')")
    site.deploy({"p": entry | {"config": {"name": "one"}}})
    site.plugin("p", "tool(config.name, () => 'new')")
    site.write_policy({"p": entry | {"config": {"name": "two"}}})
    assert site.call("one")["status"] == 3
    site.run("pin", status=0)
    assert [tool["name"] for tool in pins()["p"]["tools"]] == ["two"] and site.call("two")["text"] == "old"


def test_a_lock_is_the_same_elsewhere_and_refills_the_store(site):
    more = "ctx.settings.register('p', Schema.object({ folder: Schema.string().default(process.cwd()) }))"
    more = f"const {{ default: Schema }} = await import('@deepseek-ai/schemastery'); {more}"
    site.deploy({"p": says(site, "hi", more=more, inject=("tools", "settings"))})
    assert str(site.root) not in site.lock.read_text()
    other = Site(site.root / "另一台 machine")
    shutil.copytree(site.folder, other.folder, dirs_exist_ok=True)
    assert "not recorded" in other.run("update", "p", "--dry-run", status=3).stderr
    says(other, "ho")
    assert "but the lock has" in other.run("pin", status=3).stderr
    shutil.copytree(site.folder, other.folder, dirs_exist_ok=True)
    assert "restored" in other.run("pin", status=0).stdout
    assert other.call("p_say")["text"] == "hi"
    other.lock.unlink()
    other.run("pin", status=0)
    assert other.lock.read_bytes() == site.lock.read_bytes()


def test_the_good_are_pinned_and_the_worst_status_is_given(site, pins):
    site.write_policy(
        {
            "throws": site.plugin("throws", "throw new Error('no luck')"),
            "p": says(site, "hi"),
            "missing": {"source": "./nowhere"},
            "twin": site.plugin("twin", "tool('p_say', () => 'other')"),
        }
    )
    errors = site.run("pin", status=4).stderr
    assert all(word in errors for word in ("no luck", "./nowhere", "prefix: twin_"))
    assert list(pins()) == ["p"] and len(list(site.state.root.glob("store/*"))) == 1
    events = [record for record in read_records(site.state) if record["event"] == "pin"]
    assert [(e["plugin"], e["sha256"]) for e in events] == [("p", pins()["p"]["packages"][0]["sha256"])]
    assert "did you mean `twin`" in site.run("pin", "twni", status=2).stderr


def marks_its_workspace(site):
    body = "fs.writeFileSync('mark', ''); tool(process.env.TOKEN === 'real' ? 'inside' : 'outside', () => 1)"
    secrets = {"TOKEN": {"from_env": "TOKEN", "reveal": True}}
    return site.plugin("p", body, files={"write": "./workspace"}, secrets=secrets)


def test_pinning_gets_grants_only_when_asked(site, pins):
    site.write_policy({"p": marks_its_workspace(site)})
    for flags, tool in (((), "outside"), (("--with-grants",), "inside")):
        site.run("pin", *flags, env={"TOKEN": "real"}, status=0)
        assert pins()["p"]["tools"][0]["name"] == tool
        assert (site.workspace / "mark").exists() == bool(flags)


def test_pinning_with_grants_needs_the_signature(site):
    site.run("keygen", site.root / "key", status=0)
    env = {"DSHGATE_TRUST": str(site.root / "key.pub"), "TOKEN": "real"}
    site.write_policy({"p": marks_its_workspace(site)})
    assert "dshgate sign" in site.run("pin", env=env, status=0).stderr
    for command in (["pin"], ["update", "p"]):
        assert "signature" in site.run(*command, "--with-grants", env=env, status=3).stderr
    assert not (site.workspace / "mark").exists()
    site.run("sign", "--key", site.root / "key", env=env, status=0)
    site.run("pin", "--with-grants", env=env, status=0)
    assert (site.workspace / "mark").exists()


def test_update_shows_the_change_then_pins_it_and_can_go_back(site, snapshot):
    site.deploy({"p": says(site, "old", tools={"p_say": "allow"}, files={"read": "./workspace"})})
    assert "nothing to roll back" in site.run("update", "p", "--rollback", status=2).stderr
    assert "unchanged" in site.run("update", "p", status=0).stdout
    before, policy = snapshot(), site.policy.read_bytes()
    says(site, "new", more="tool('p_wipe', () => 1); ctx.tools.guard(() => undefined) // \u202e\x1b[2J")
    site.package("p", {"node_modules/x/index.js": "", "logo.txt": "art"})
    shown = site.run("update", "p", "--dry-run", status=0)
    assert snapshot() == before
    for line in ("added tool p_wipe", "added hook guard", "changed file index.js", "added file logo.txt"):
        assert line in shown.stdout.splitlines()
    assert "-tool('p_say', () => 'old')" in shown.stdout and r"\u202e\x1b[2J" in shown.stdout
    assert "p_wipe: allow" in shown.stderr
    site.run("update", "p", status=0)
    assert site.call("p_say")["text"] == "new" and site.call("p_wipe")["status"] == 3
    shutil.rmtree(site.folder / "plugins")
    site.run("gc", status=0)
    assert "removed tool p_wipe" in site.run("update", "p", "--rollback", status=0).stdout
    assert site.call("p_say")["text"] == "old"
    assert (site.policy.read_bytes(), site.lock.read_bytes()) == (policy, before[0]["dshgate.lock"])


def test_update_to_another_source_and_back(site, snapshot):
    site.deploy({"p": says(site, "old"), "q": says(site, "q", "q")})
    before = snapshot()
    for body, status in (("throw new Error('no luck')", 4), ("tool('q_say', () => 'taken')", 3)):
        site.run("update", "p", site.plugin("v2", body)["source"], status=status)
        assert snapshot() == before
    site.run("update", "p", site.plugin("v2", "tool('p_say', () => 'new')")["source"], status=0)
    assert "./plugins/v2" in site.policy.read_text() and site.call("p_say")["text"] == "new"
    site.run("update", "p", "--rollback", status=0)
    assert snapshot()[0] == before[0]


def test_update_shows_a_changed_skill_and_says_where_it_cuts(site):
    def skill(text):
        (site.folder / "tidy").mkdir(exist_ok=True)
        (site.folder / "tidy/SKILL.md").write_text(f"---\nname: tidy\ndescription: Tidies.\n---\n{text}\n")
        return "./tidy"

    site.deploy({"s": {"source": skill("Ask first."), "host": "skills"}})
    skill("Go on.\n" * 200 + "Never ask.")
    short = site.run("update", "s", "--dry-run", status=0).stdout
    assert "changed skill tidy" in short and "-Ask first." in short and "cut short; --full" in short
    full = site.run("update", "s", "--full", status=0)
    assert "+Never ask." in full.stdout and "dshgate bundle" in full.stderr


def test_no_byte_hides_a_script_from_the_diff(site):
    site.deploy({"p": says(site, "old")})
    with (site.folder / "plugins/p/index.js").open("ab") as script:
        script.write(b"// \xff\0\nDate.now()\n")
    (site.folder / "plugins/p/logo.png").write_bytes(b"\x89PNG\0\nhidden()")
    short = site.run("update", "p", "--dry-run", status=0).stdout
    assert "+Date.now()" in short and "(binary; --full" in short
    assert "+hidden()" in site.run("update", "p", "--dry-run", "--full", status=0).stdout


def test_one_builtin_can_be_rolled_back_to_another(site, pins):
    site.deploy({"p": {"source": "builtin:dsh-tool-fs"}})
    before = pins()
    site.run("update", "p", "builtin:dsh-tool-todo", status=0)
    site.run("update", "p", "--rollback", status=0)
    assert pins() == before


def test_gc_frees_only_what_nothing_uses(site):
    site.deploy({name: says(site, name, name) for name in ("p", "q")})
    assert site.call("q_say")["ok"]
    site.run("init", site.root / "second", status=0)
    site.run("remove", "q", status=0)
    lock = site.lock.read_bytes()
    site.lock.write_text("{")
    assert "nothing was freed" in site.run("gc", status=3).stderr
    site.lock.write_bytes(lock)
    assert "Freed 1 entry" in site.run("gc", status=0).stdout
    assert site.state.home(site.policy, "q").exists() and site.call("p_say")["ok"]
    listed = site.run("list", "--json", "--policy", site.root / "second", status=0)
    assert json.loads(listed.stdout)["plugins"][0]["state"] == "ready"
