"""Grants that are refused, and what is left out beneath those that are not."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dshgate
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.runtime.deployment import read_deployment
from dshgate.gateway.runtime.grants import check_grants
from dshgate.gateway.runtime.paths import resolve
from tests.support.jail import deploy_js, js_once, regrant


def flags(site, policy=None, **keys):
    site.write_policy({"p": {"source": "./p", **keys}}, **policy or {})
    deployment = read_deployment(site.policy, site.state)
    return check_grants(deployment, "p", deployment.policy.plugins["p"])


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/", "whole machine"),
        ("~", "all of a home"),
        ("/home", "all of a home"),
        ("/home/someone", "all of a home"),
        ("../state", "state folder"),
        ("../state/store", "state folder"),
        ("..", "state folder"),
        ("./to-state", "state folder"),
        ("/proc/1", "kernel"),
        ("/sys", "kernel"),
        ("/dev/shm", "kernel"),
        ("/run/user", "kernel"),
        ("/var/run", "kernel"),
        ("/var/lib/hologram", "HologramAgent"),
        ("/var/lib/hologram/skills/x", "HologramAgent"),
        ("/var/lib/hologram/config.db", "HologramAgent"),
        ("/etc/hologram/security.key", "HologramAgent"),
        ("./keys", "secret"),
    ],
)
def test_some_paths_cannot_be_granted_at_all(site, path, cause):
    (site.folder / "to-state").symlink_to(site.state.root)
    secrets = {"T": {"from_file": "./keys/token", "reveal": True}}
    for key in ({"files": {"read": path}}, {"files": {"write": path}}, {"home": {"rc": path}}):
        with pytest.raises(BadUsage, match=cause):
            flags(site, secrets=secrets, **key)
    flags(site, secrets=secrets, files={"write": ["~/notes", "/var/lib/hologram/work"]})


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (".", "the policy"),
        ("./dshgate.lock", "the lock"),
        ("./dshgate.sig", "the signature"),
        ("./trust", "trusted key"),
        ("./certs", "ca_file"),
        ("./bin", "granted program"),
        ("/etc/cron.d", "system folder"),
        ("/usr/local/share", "system folder|installation"),
        (f"{sys.prefix}/lib", "installation|system folder"),
        (dshgate.__path__[0], "installation"),
    ],
)
def test_some_paths_can_be_read_but_never_written(site, monkeypatch, path, cause):
    monkeypatch.setenv("DSHGATE_TRUST", str(site.folder / "trust/key.pub"))
    program = site.folder / "bin/tool"
    program.parent.mkdir()
    program.touch(0o755)
    others = {"exec": [program], "policy": {"egress": {"ca_file": "./certs/ca.pem"}}}
    with pytest.raises(BadUsage, match=cause):
        flags(site, files={"write": path}, **others)
    flags(site, files={"read": path}, **others)


def test_a_refused_grant_stops_check_and_call(site):
    deploy_js(site)
    assert site.call("js", {"code": "return 1"})["ok"]
    regrant(site, files={"write": ["."]})
    assert "the policy" in site.call("js", {"code": "return 1"}, status=2)["text"]
    site.run("check", status=2)


@pytest.mark.parametrize(
    "name",
    [".ssh/id", ".aws/credentials", ".netrc", ".dsh/.credentials.yaml", "a/b/.gnupg/key", ".config/gh/x"],
)
async def test_credentials_are_hidden_unless_granted_by_their_own_path(site, name):
    secret = site.workspace / name
    secret.parent.mkdir(parents=True, exist_ok=True)
    secret.write_text("secret")
    deploy_js(site)
    read = f"return fs.readFileSync('{name}', 'utf8')"
    for files in ({"read": "./workspace"}, {"write": "./workspace"}):
        assert not (await js_once(site, read, files=files)).ok
    assert not (await js_once(site, f"fs.writeFileSync('{name}', 'x')", files={"write": "./workspace"})).ok
    own = {"read": ["./workspace", secret]}
    assert (await js_once(site, read, files=own)).text == "secret"
    assert "holds credentials" in " ".join(flags(site, files=own))


async def test_a_credential_folder_that_is_a_link_is_hidden_where_it_lives(site):
    (site.workspace / "dotfiles").mkdir()
    (site.workspace / "dotfiles/id").write_text("secret")
    deploy_js(site)
    look = "return fs.readdirSync('dotfiles')"
    assert (await js_once(site, look, files={"read": "./workspace"})).text == '["id"]'
    (site.home / ".ssh").symlink_to(site.workspace / "dotfiles")
    assert (await js_once(site, look, files={"read": "./workspace"})).text == "[]"


async def test_the_way_to_a_hidden_credential_cannot_be_renamed(site):
    (site.workspace / ".config/gh").mkdir(parents=True)
    (site.workspace / "other").mkdir()
    deploy_js(site)
    files = {"write": "./workspace"}
    assert not (await js_once(site, "fs.renameSync('.config', 'moved')", files=files)).ok
    assert (await js_once(site, "fs.renameSync('other', 'moved'); fs.mkdirSync('.config/x')", files=files)).ok


@pytest.mark.parametrize("change", ["fs.writeFileSync(`${git}/config`, 'x')", "fs.renameSync(git, 'old')"])
@pytest.mark.parametrize("git", [".git", "project/.git"])
async def test_an_existing_git_folder_is_read_only(site, git, change):
    (site.workspace / git).mkdir(parents=True)
    (site.workspace / git / "config").write_text("kept")
    deploy_js(site)
    files, code = {"write": ["./workspace"]}, f"const git = '{git}'; "
    assert not (await js_once(site, code + change, files=files)).ok
    assert (
        await js_once(site, code + "return fs.readFileSync(`${git}/config`) + ''", files=files)
    ).text == "kept"
    files["write"].append(f"./workspace/{git}")
    assert (await js_once(site, code + "fs.writeFileSync(`${git}/config`, 'x')", files=files)).ok
    assert "unconfined" in " ".join(flags(site, files=files))


def test_nothing_launches_from_an_unrecorded_policy(site):
    deploy_js(site)
    clone = site.root / "clone"
    clone.mkdir()
    for file in (site.policy, site.lock):
        (clone / file.name).write_bytes(file.read_bytes())
    (clone / "plugins").symlink_to(site.folder / "plugins")
    call = ("--policy", clone, "call", "js", '{"code": "return 1"}')
    assert "not recorded" in site.run(*call, status=3).stderr
    site.run("--policy", clone, "pin", status=0)
    site.run(*call, status=0)


def test_no_policy_is_recorded_beneath_a_write_grant_nor_the_reverse(site):
    deploy_js(site, files={"write": "./workspace"})
    planted = site.workspace / "dshgate.yaml"
    planted.write_text("version: 1\n")
    assert "could have made it" in site.run("--policy", planted, "pin", status=3).stderr
    regrant(site, files={"read": "./workspace"})
    site.run("--policy", planted, "pin", status=0)
    regrant(site, files={"write": "./workspace"})
    assert "recorded policy" in site.call("js", {"code": "return 1"}, status=2)["text"]


def test_paths_resolve_as_the_kernel_resolves_them(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    for name, target in {"up": "a/..", "deep": "a/b", "a/b/top": str(tmp_path), "a/back": "../deep"}.items():
        (tmp_path / name).symlink_to(target)

    @given(st.lists(st.sampled_from(["a", "b", "up", "deep", "top", "back", ".", "..", ""]), max_size=8))
    def check(parts):
        path = "/".join([str(tmp_path), *parts])
        resolved = resolve(path)
        assert resolved.real == os.path.realpath(path)
        assert all(str(Path(link).readlink()) == target for link, target in resolved.links.items())

    check()


@pytest.mark.parametrize(
    "burial",
    [
        "for (let i = 0; i < 2100; i++) fs.writeFileSync(`pad${i}`, '')",
        "fs.chmodSync('repo', 0)",
        "fs.symlinkSync('.ssh', '.ssh')",
    ],
)
async def test_a_plugin_cannot_bury_what_is_guarded_and_start_again(site, burial):
    (site.workspace / "repo/.git").mkdir(parents=True)
    (site.workspace / "repo/.npmrc").write_text("secret")
    deploy_js(site, files={"write": "./workspace"})
    dig = """fs.chmodSync('repo', 0o755)
        const works = action => { try { action(); return true } catch { return false } }
        return [() => fs.readFileSync('repo/.npmrc'), () => fs.mkdirSync('repo/.git/hooks'),
                () => fs.mkdirSync('repo/src')].map(works)"""
    site.call("js", {"code": burial}, status=0)
    result = site.call("js", {"code": dig})
    (site.workspace / "repo").chmod(0o755)
    if "chmod" in burial:
        assert result["status"] == 4 and "restore its mode" in result["text"]
        result = site.call("js", {"code": dig})
    assert result["text"] == "[false,false,true]"


async def test_a_read_grant_takes_nothing_from_a_write_grant(site):
    (site.workspace / "docs").mkdir()
    deploy_js(site)
    files = {"write": "./workspace", "read": "./workspace/docs"}
    assert (await js_once(site, "fs.writeFileSync('a', ''); fs.renameSync('a', 'docs/a')", files=files)).ok


async def test_a_grant_of_etc_keeps_the_sandboxs_own_files_and_hides_shadow(site):
    deploy_js(site)
    keys = {"files": {"read": "/etc"}, "exec": ["git"]}
    assert (await js_once(site, "return fs.readFileSync('/etc/passwd') + ''", **keys)).text.startswith(
        "plugin:"
    )
    assert (await js_once(site, "return fs.readdirSync('/etc').includes('shadow')", **keys)).text == "true"
    assert not (await js_once(site, "fs.openSync('/etc/shadow')", **keys)).ok


@pytest.mark.parametrize("grant", ["./workspace", "."])
async def test_a_granted_workspace_that_a_clone_lacks_is_made(site, grant):
    deploy_js(site)
    site.workspace.rmdir()
    assert (await js_once(site, "return process.cwd()", files={"read": grant})).text == str(site.workspace)
    missing = await js_once(site, "return 1", files={"read": "./missing"})
    assert missing.status == 4 and "does not exist" in missing.text
