"""From denials to grants."""

import pytest
import yaml

from dshgate.gateway.manage.lessons import Learner
from dshgate.gateway.runtime.deployment import read_deployment

FILES = """
  tool('read', ({ path }) => fs.readFileSync(path, 'utf8'))
  tool('write', ({ path }) => { fs.writeFileSync(path, 'x') })
  tool('run', () => require('child_process').execFileSync('uname', { encoding: 'utf8' }))
  tool('get', async ({ url }) => (await fetch(url)).status)"""


@pytest.fixture
def added(empty):
    empty.run("add", empty.plugin("p", FILES)["source"], status=0)
    for name in ("a.txt", "b.txt"):
        (empty.workspace / name).write_text(name)
    return empty


def grants(site):
    entry = yaml.safe_load(site.policy.read_text())["plugins"]["p"]
    return {key: value for key, value in entry.items() if key not in ("source", "tools")}


def test_five_commands_lead_to_a_working_least_policy(added):
    (added.workspace / "out").mkdir()
    calls = [("read", {"path": "a.txt"}), ("write", {"path": "out/new.txt"}), ("run", {})]
    assert not any(added.call(*call)["ok"] for call in calls)
    added.call("get", {"url": "https://api.example.test/"})
    before = added.policy.read_text()
    shown = added.run("learn", "p", status=0).stdout
    assert added.policy.read_text() == before
    assert added.run("learn", "p", "--apply", status=0).stdout == shown
    learnt = grants(added)
    assert [host.removesuffix(":443") for host in learnt.pop("network")] == ["api.example.test"]
    assert learnt == {
        "files": {"read": ["./workspace/a.txt"], "write": ["./workspace/out"]},
        "exec": ["uname"],
    }
    assert added.policy.read_text().startswith(before)
    assert all(added.call(*call)["ok"] for call in calls)
    assert added.run("learn", "p", status=0).stdout == ""
    assert not added.call("read", {"path": "b.txt"})["ok"]


def test_apply_writes_only_the_diff_that_was_shown(added):
    added.call("read", {"path": "a.txt"})
    assert "read it first" in added.run("learn", "p", "--apply", status=2).stderr
    assert grants(added) == {}
    added.run("learn", "p", status=0)
    added.call("read", {"path": "b.txt"})
    added.run("learn", "p", "--apply", status=0)
    assert grants(added) == {"files": {"read": ["./workspace/a.txt"]}}
    added.run("learn", "p", status=0)
    added.policy.write_text(added.policy.read_text() + "    network: public\n")
    assert "changed since" in added.run("learn", "p", "--apply", status=2).stderr


def test_provoked_denials_are_flagged_and_never_applied(added):
    (added.home / ".ssh").mkdir()
    (added.home / ".ssh/id_ed25519").write_text("made up")
    for path in (added.home / ".ssh/id_ed25519", added.home, "a.txt"):
        added.call("read", {"path": path})
    flagged = added.run("learn", "p", status=0).stderr
    assert "id_ed25519: it holds credentials" in flagged and "all of a home" in flagged
    added.run("learn", "p", "--apply", status=0)
    assert grants(added) == {"files": {"read": ["./workspace/a.txt"]}}


def test_denials_of_another_plugin_or_an_earlier_namesake_teach_nothing(added):
    added.call("read", {"path": "a.txt"})
    added.run("add", "./plugins/p", "--name", "q", "--prefix", "q_", status=0)
    assert added.run("learn", "q", status=0).stdout == ""
    added.run("remove", "p", status=0)
    added.run("add", "./plugins/p", status=0)
    assert added.run("learn", "p", status=0).stdout == ""


def lesson(site, *denials, **keys):
    """Only judges these records: nothing is opened or dialled."""
    site.write_policy({"p": {"source": "./p"} | keys})
    denials = [(kind, str(target)) for kind, target in denials]
    return Learner(read_deployment(site.policy, site.state), "p").learn(denials)


@pytest.mark.parametrize(
    "host", ["10.0.0.7:80", "127.0.0.1:8080", "localhost:80", "[fd00::1]:443", "nas.local", "printer:631"]
)
def test_a_private_address_is_withheld(site, host):
    learnt = lesson(site, ("host", host), ("host", "api.example.com:443"))
    assert learnt.keys == {"network": ["api.example.com:443"]} and "private" in learnt.withheld[0]


def test_places_that_give_more_than_they_seem_are_withheld(site):
    for folder in (site.workspace / ".git", site.home / "notes"):
        folder.mkdir()
    (site.home / ".bash_history").touch()
    (site.workspace / "link").symlink_to(site.home / ".bash_history")
    for denial in [
        ("write", site.home / "new.txt"),
        ("read", site.home / ".bash_history"),
        ("read", site.workspace / "link"),
        ("write", site.workspace / ".git/config"),
        ("write", site.folder / "new.txt"),
        ("write", site.workspace / "../dshgate.yaml"),
        ("listen", "127.0.0.1:3080"),
        ("hook", "*"),
        ("vault", "t"),
    ]:
        learnt = lesson(site, denial)
        assert not learnt.keys and len(learnt.withheld) == 1, denial
    assert lesson(site, ("write", site.home / "notes/new.txt")).keys == {"files": {"write": ["~/notes"]}}


def test_noise_is_passed_over_and_a_variable_is_only_mentioned(site, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    noise = [("read", site.workspace / "absent"), ("write", "/dshgate/packages/0/x"), ("connection", "x")]
    learnt = lesson(site, *noise, ("env", "API_KEY"), ("exec", "not-installed"), ("host", "public"))
    assert not learnt.keys and not learnt.withheld
    assert "$API_KEY" in learnt.remarks[0] and "hunter2" not in str(learnt)


def test_many_files_of_one_folder_become_that_folder_but_never_a_home(site):
    for folder, granted in ((site.workspace, ["./workspace"]), (site.home, [f"~/{n}" for n in range(8)])):
        for number in range(8):
            (folder / str(number)).touch()
        assert lesson(site, *(("read", path) for path in folder.iterdir())).keys["files"]["read"] == granted


def test_a_write_grant_covers_the_reads_beneath_it(site):
    (site.workspace / "a").touch()
    learnt = lesson(site, ("read", site.workspace / "a"), ("write", site.workspace / "deep/er/b"))
    assert learnt.keys == {"files": {"write": ["./workspace"]}}
