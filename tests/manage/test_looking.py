"""check, list, show and logs: the commands that change nothing."""

import json
import os
import pty
import subprocess

import yaml

from tests.support.site import COMMAND, eventually

TOOLS = "tool('hello', () => { console.log('said \\x1b[2J hello'); return 'hi' }); tool('wipe', () => 1)"


def test_list_gives_states_and_permitted_tools(site):
    entry = site.plugin("p", TOOLS, tools={"*": "allow", "wipe": "deny"}, prefix="p_")
    site.deploy({"p": entry})
    site.write_policy({"p": entry, "later": site.plugin("later", "")})
    listed = json.loads(site.run("list", "--json", status=3).stdout)
    assert [(each["name"], each["state"]) for each in listed["plugins"]] == [
        ("p", "ready"),
        ("later", "unpinned"),
    ]
    tool = {
        "name": "p_hello",
        "plugin": "p",
        "description": "The hello tool.",
        "parameters": {"type": "object"},
    }
    assert listed["tools"] == [tool]
    assert "p_hello  The hello tool." in site.run("list").stdout
    site.policy.write_text("version: 1\nplugin: {}")
    failed = json.loads(site.run("list", "--json", status=2).stdout)
    assert failed["plugins"] == failed["tools"] == [] and "dshgate.yaml:2" in failed["error"]


def test_check_prints_grants_and_flags_risky_combinations(site):
    entry = site.plugin("p", TOOLS, files={"read": "./workspace"}, network="api.example.com", exec="uname")
    site.deploy({"p": entry})
    calm = site.run("check", status=0).stdout
    assert "risk" not in calm and all(word in calm for word in ("./workspace", "api.example.com", "uname"))
    secrets = {"PASSWORD": {"from_env": "PASSWORD", "reveal": True}}
    tools = {"helo": "deny", "wipe": {"args": {"path": {"maxLength": 1}}}}
    risky = {"network": "*.example.com", "exec": "sh", "secrets": secrets, "tools": tools}
    site.write_policy({"p": entry | risky}, egress={"proxy": "http://ada:hunter2@proxy.example:3128"})
    report = site.run("check", env={"PASSWORD": "hunter2"}, status=0).stdout
    for words in ("wide network grant", "sh is a shell", "is revealed", "through the proxy"):
        assert words in report
    for words in ("did you mean `hello`", "no rule matches hello", "not a declared argument"):
        assert words in report
    assert "hunter2" not in report


def test_check_finds_whatever_disagrees(site):
    entry = site.plugin("p", TOOLS)
    site.write_policy({"p": entry})
    unpinned = site.run("check", status=3).stderr
    assert "not pinned" in unpinned and "not recorded" in unpinned
    site.run("pin", status=0)
    site.run("keygen", site.root / "key", status=0)
    trust = {"DSHGATE_TRUST": str(site.root / "key.pub")}
    assert "no signature" in site.run("check", env=trust, status=3).stderr
    site.run("sign", "--key", site.root / "key", status=0)
    assert "signature: valid" in site.run("check", env=trust, status=0).stdout
    (stored,) = site.state.root.glob("store/*/package/index.js")
    stored.chmod(0o644)
    stored.write_text("changed")
    assert "was changed" in site.run("check", status=3).stderr
    assert "p: failed" in site.run("list", status=3).stdout
    site.deploy({"p": entry})
    site.write_policy({"p": entry | {"files": {"write": "."}}})
    assert "cannot be granted" in site.run("check", status=2).stderr


def on_a_terminal(site, **env):
    main, side = pty.openpty()
    env = site.environment(TERM="xterm", **env)
    subprocess.run([*COMMAND, "check"], cwd=site.folder, env=env, stdout=side, stderr=side, check=True)
    try:
        return os.read(main, 1 << 16).decode()
    finally:
        os.close(main)
        os.close(side)


def test_colour_is_for_terminals_and_obeys_no_color(site):
    site.deploy({"p": site.plugin("p", TOOLS)})
    assert "\x1b" not in site.run("check").stdout
    assert "\x1b[32mok" in on_a_terminal(site)
    assert "\x1b[32m" not in on_a_terminal(site, NO_COLOR="1")


def test_show_gives_rows_schemas_and_home(site):
    site.deploy({"p": site.plugin("p", TOOLS, config={"limit": 5}, tools={"hello": "ask"})})
    shown = yaml.safe_load(site.run("show", "p", status=0).stdout)
    assert shown["home"] == str(site.state.home(site.policy, "p"))
    assert shown["rows"]["p"]["config"] == {"limit": 5}
    assert shown["tools"]["hello"]["policy"] == "ask" and shown["tools"]["wipe"]["parameters"]
    site.run("show", "q", status=2)


def test_logs_prints_escaped_output_and_follows_it_through_rotation(site):
    site.deploy({"p": site.plugin("p", TOOLS)})
    assert "nothing yet" in site.run("logs", "p", status=0).stderr
    site.run("logs", "../p", status=2)
    site.call("hello")
    assert site.run("logs", "p", "-n", "1", status=0).stdout.endswith("said \\x1b[2J hello\n")
    log, seen = site.state.log(site.policy, "p"), site.root / "seen"
    with seen.open("w") as output:
        follower = subprocess.Popen(
            [*COMMAND, "logs", "p", "-f"], cwd=site.folder, env=site.environment(), stdout=output
        )
    try:
        eventually(seen.read_text)
        log.rename(f"{log}.1")
        log.write_text("later\n")
        eventually(lambda: "later" in seen.read_text())
        assert seen.read_text().count("hello") == 1
    finally:
        follower.kill()
        follower.wait()
