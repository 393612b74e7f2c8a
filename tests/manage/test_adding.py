"""init, add and remove, through the real command."""

import io
import json
import shlex
import tarfile

import pytest
import yaml

HELLO = "tool('hello', () => 'hi')"


def entry(site, name):
    return yaml.safe_load(site.policy.read_bytes())["plugins"][name]


def test_init_gives_one_call_that_works_and_one_that_is_stopped(site):
    site.run("init", status=0)
    assert site.call("example_read", {"path": "hello.txt"})["text"] == "Hello from the workspace.\n"
    stopped = site.call("example_read", {"path": "../dshgate.yaml"})
    assert stopped["status"] == 1 and stopped["denials"][0]["target"] == str(site.policy)
    assert "risk" not in site.run("check", status=0).stdout


def test_init_overwrites_nothing(site, snapshot):
    (site.workspace / "hello.txt").write_text("mine")
    site.package("example", {"index.js": "mine"})
    assert "overwrites nothing" in site.run("init", status=2).stderr
    assert (site.folder / "plugins/example/index.js").read_text() == "mine"
    (site.folder / "plugins/example").rename(site.folder / "plugins/moved")
    site.run("init", status=0)
    assert (site.workspace / "hello.txt").read_text() == "mine"
    site.policy.write_text("version: 1 # edited\n")
    before = snapshot()
    site.run("init", status=2)
    assert snapshot() == before


def test_init_turns_on_remote_sources_only_when_asked(site):
    for folder, options, said in (("off", [], "those are off"), ("on", ["--remote"], "cannot be downloaded")):
        site.run("init", folder, *options, status=0)
        assert said in site.run("--policy", folder, "add", "https://127.0.0.1:1/p.tgz").stderr


def test_init_makes_its_folder_in_any_script(site):
    site.run("init", "我的 agent/new", status=0)
    done = site.run("--policy", "我的 agent/new", "call", "example_read", '{"path": "hello.txt"}', status=0)
    assert done.stdout.startswith("Hello")


def test_add_allows_tools_by_name_and_grants_nothing_else(empty):
    body = f"""{HELLO}; tool('bye', () => 'bye')
      ctx.tools.guard(() => undefined)
      ctx.systemPrompt.section({{ name: 'mine', order: 1, text: 'Be kind.' }})"""
    source = empty.plugin("greeter", body, inject=("tools", "systemPrompt"))["source"]
    done = empty.run("add", source, status=0)
    assert entry(empty, "greeter") == {"source": source, "tools": {"bye": "allow", "hello": "allow"}}
    assert empty.call("hello")["text"] == "hi"
    for output in (done.stderr, empty.run("list").stderr, empty.run("check").stdout):
        assert "host: [prompt]" in output and 'tools: ["*"]' in output and "may: [deny]" in output


def test_add_and_remove_keep_comments_bom_and_crlf(site):
    original = "\ufeff# 我的\r\nversion: 1\r\nplugins:  # here\r\n\r\n# end\r\n".encode()
    site.policy.write_bytes(original)
    site.run("add", site.plugin("p", HELLO)["source"], "--name", "笔记", status=0)
    added = "  笔记:\r\n    source: ./plugins/p\r\n    tools:\r\n      hello: allow\r\n"
    assert site.policy.read_bytes() == original.replace(b"here\r\n", f"here\r\n{added}".encode())
    site.run("remove", "笔记", status=0)
    assert site.policy.read_bytes() == original


def test_a_plugin_that_needs_config_can_be_added(empty):
    body = "if (!config?.city) throw new Error('config.city is required'); tool('conf', () => config)"
    source = empty.plugin("weather", body)["source"]
    assert "--config" in empty.run("add", source, status=4).stderr
    config = {"city": "no", "zip": "010", "days": 3, "units": [{"a": None}], "note": "a: b\n# c"}
    empty.run("add", source, "--config", json.dumps(config), status=0)
    assert json.loads(empty.call("conf")["text"]) == config


def test_a_plugin_that_needs_a_grant_to_load_is_told_which_and_can_be_added(empty):
    (empty.workspace / "my 词.txt").write_text("word")
    (empty.home / ".ssh").mkdir()
    (empty.home / ".ssh/id").write_text("key")
    body = f"""try {{ fs.readFileSync('{empty.home}/.ssh/id') }} catch {{}}
      const word = fs.readFileSync('my 词.txt', 'utf8'); tool('word', () => word + process.env.END)"""
    source = empty.plugin("p", body)["source"]
    option = shlex.split(empty.run("add", source, status=4).stderr.partition("repeat this with: ")[2])
    empty.run("add", source, *option, "--grant", "env: {END: 010}", status=0)
    assert entry(empty, "p")["files"] == {"read": ["./workspace/my 词.txt"]}
    assert empty.call("word")["text"] == "word010"
    empty.write_policy({"q": {"source": source}})
    assert 'read: ["./workspace/my 词.txt"]' in empty.run("pin", status=4).stderr


def test_a_secret_granted_with_add_is_left_out_of_the_code(empty):
    source = empty.plugin("p", "tool('own', () => fs.readdirSync(import.meta.dirname).sort())")["source"]
    (token := empty.folder / source / "token").write_text("hunter2")
    token.chmod(0o600)
    empty.run("add", source, "--grant", f"secrets: {{T: {{from_file: {token}, hosts: a.test}}}}", status=0)
    assert empty.call("own")["text"] == '["index.js","package.json"]'


def test_add_puts_what_a_plugin_needs_beside_it(empty):
    body = "ctx.web.registerSearchProvider({ id: 's', available: () => true, search: async () => ({}) })"
    empty.run("add", empty.plugin("searcher", body, inject=("web",))["source"], status=0)
    added = entry(empty, "searcher")
    assert added["with"] == ["builtin:dsh-tool-web"] and added["tools"]["web_search"] == "allow"


def test_add_copies_a_profiles_config_to_the_policy(empty, pins):
    empty.plugin("noted", "tool('conf', () => config)")
    package, profile = empty.folder / "plugins/noted", empty.home / ".dsh/profiles/web"
    manifest = json.loads((package / "package.json").read_text()) | {"dsh": {"bundle": {"patch": "./p.yml"}}}
    (package / "package.json").write_text(json.dumps(manifest))
    (package / "p.yml").write_text("- insert: [{id: noted, name: noted}]")
    (profile / "node_modules").mkdir(parents=True)
    package.rename(profile / "node_modules/noted")
    listing = {"dependencies": {"noted": "1.0.0"}, "dsh": {"profile": {"bundles": ["noted"]}}}
    (profile / "package.json").write_text(json.dumps(listing))
    (profile / "cordis.patch.yml").write_text("- {id: noted, config: {limit: 7}}")
    assert "copied from the profile" in empty.run("add", "profile:web/noted", status=0).stderr
    assert json.loads(empty.call("conf")["text"]) == {"limit": 7}
    assert "rows" not in pins()["noted"]["packages"][0]["origin"]


def test_a_tool_cannot_take_the_name_of_anothers(empty, snapshot):
    empty.run("add", empty.plugin("first", HELLO)["source"], status=0)
    source, before = empty.plugin("second", "tool('hello', () => 'other')")["source"], snapshot()
    assert "--prefix second_" in empty.run("add", source, status=3).stderr
    assert snapshot() == before
    empty.run("add", source, "--prefix", "second_", status=0)
    assert (empty.call("hello")["text"], empty.call("second_hello")["text"]) == ("hi", "other")


def test_a_failed_add_leaves_policy_lock_and_store_as_they_were(empty, snapshot):
    good = empty.plugin("good", HELLO)["source"]
    empty.run("add", good, status=0)
    with tarfile.open(empty.root / "slip.tgz", "w:gz") as archive:
        for name in ("package/package.json", "package/../../outside"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    broken, before = empty.plugin("broken", "throw new Error('no luck')")["source"], snapshot()
    for words, status, message in [
        ([broken], 4, "no luck"),
        ([empty.root / "slip.tgz"], 3, "outside"),
        (["./missing"], 2, "./missing"),
        (["npm:thing@1.0.0"], 3, "remote"),
        ([good], 2, "dshgate update good"),
        ([broken, "--name", "../up"], 2, "a plugin's name"),
        ([broken, "--config", "[1"], 2, "--config"),
        ([broken, "--with", "npm:thing@1.0.0"], 3, "those are off"),
        ([broken, "--grant", "source: ./other"], 2, "with the keys files"),
        ([broken, "--grant", "exec: [git"], 2, "--grant"),
        ([broken, "--grant", "limits: {memory: much}"], 2, "limits.memory"),
        ([broken, "--grant", "files: {write: .}"], 2, "dshgate.yaml"),
        ([broken, "--sha256", "abc"], 2, "64 hexadecimal"),
    ]:
        assert message in empty.run("add", *words, status=status).stderr
        assert snapshot() == before, words


@pytest.mark.parametrize(
    "line", ["dsh plugin --profile web add {}", "dsh plugin add -w {}", "{} --profile web"]
)
def test_add_takes_a_line_from_a_readme(empty, line):
    source = empty.plugin("p", HELLO)["source"]
    empty.run("add", *line.format(source).split(), status=0)
    assert entry(empty, "p")["source"] == source


def test_remove_keeps_the_home_unless_purged(empty, pins):
    body = "tool('keep', () => { fs.mkdirSync(process.env.HOME + '/data', 0o500) })"
    empty.run("add", empty.plugin("p", body)["source"], status=0)
    assert empty.call("keep")["ok"]
    home = empty.state.home(empty.policy, "p")
    assert str(home) in empty.run("remove", "p", status=0).stderr
    assert (home / "data").exists() and pins() == {} and empty.call("keep")["status"] == 3
    assert "no plugin named" in empty.run("remove", "../logs", "--purge", status=2).stderr
    empty.run("remove", "p", status=2)
    empty.run("remove", "p", "--purge", status=0)
    assert not home.exists()
