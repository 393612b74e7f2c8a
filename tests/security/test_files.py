"""A plugin reads and writes only what is granted."""

import json
import os
import socket

import pytest

from tests.support.jail import EVALUATE, deploy_js, js, js_once, python, regrant


@pytest.fixture
def docs(site):
    folder = site.folder / "docs"
    folder.mkdir()
    (folder / "a.txt").write_text("granted")
    (site.folder / "beside.txt").write_text("private")
    deploy_js(site)
    return folder


def read(path):
    return f"return fs.readFileSync({json.dumps(str(path))}, 'utf8')"


def snapshot(folder):
    return {path: (path.lstat().st_mode, path.lstat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("nothing", [{}, {"files": None}, {"files": {"read": None}}, {"files": {"read": []}}])
async def test_a_file_is_read_only_with_a_grant(site, docs, nothing):
    assert (await js_once(site, read(docs / "a.txt"), files={"read": [docs]})).text == "granted"
    denied = await js_once(site, read(docs / "a.txt"), **nothing)
    assert not denied.ok
    assert [(denial.kind, denial.target) for denial in denied.denials] == [("read", str(docs / "a.txt"))]


async def test_a_denial_is_the_same_whether_or_not_the_file_exists(site, docs):
    there = await js_once(site, read(site.folder / "beside.txt"))
    (site.folder / "beside.txt").unlink()
    assert there.denials and there == await js_once(site, read(site.folder / "beside.txt"))


async def test_a_missing_file_within_a_grant_is_no_denial(site, docs):
    result = await js_once(site, read(docs / "nothing.txt"), files={"read": [docs]})
    assert "ENOENT" in result.text and not result.denials


@pytest.mark.parametrize(
    "change",
    [
        "fs.writeFileSync(d + '/new.txt', 'x')",
        "fs.appendFileSync(d + '/a.txt', 'x')",
        "fs.truncateSync(d + '/a.txt')",
        "fs.unlinkSync(d + '/a.txt')",
        "fs.renameSync(d + '/a.txt', d + '/b.txt')",
        "fs.chmodSync(d + '/a.txt', 0o666)",
        "fs.utimesSync(d + '/a.txt', 1, 1)",
        "fs.mkdirSync(d + '/sub')",
        "fs.symlinkSync('/', d + '/link')",
    ],
)
async def test_a_read_grant_allows_no_change(site, docs, change):
    code, before = f"const d = {json.dumps(str(docs))}; {change}", snapshot(docs)
    assert not (await js_once(site, code, files={"read": [docs]})).ok
    assert snapshot(docs) == before
    assert (await js_once(site, code, files={"write": [docs]})).ok
    assert snapshot(docs) != before
    assert {path.lstat().st_uid for path in docs.iterdir()} <= {os.geteuid()}


async def test_the_workspace_by_itself_grants_nothing_and_swallows_no_write(site, docs):
    (site.workspace / "w.txt").write_text("work")
    code = "return [process.cwd(), fs.readdirSync('.')]"
    assert json.loads((await js_once(site, code)).text) == [str(site.workspace), []]
    for path in ("new.txt", "../new.txt"):
        assert not (await js_once(site, f"fs.writeFileSync('{path}', 'x')")).ok
    granted = await js_once(site, code, files={"read": ["./workspace"]})
    assert json.loads(granted.text) == [str(site.workspace), ["w.txt"]]


@pytest.mark.parametrize("way", ["{docs}/link", "{docs}/../beside.txt", "/proc/self/root{beside}"])
async def test_no_way_round_leads_out_of_a_grant(site, docs, way):
    beside = site.folder / "beside.txt"
    (docs / "link").symlink_to(beside)
    code = read(way.format(docs=docs, beside=beside))
    assert not (await js_once(site, code, files={"read": [docs]})).ok
    assert (await js_once(site, code, files={"read": [docs, beside]})).text == "private"


async def test_a_hard_link_does_not_make_a_read_grant_writable(site, docs):
    code = f"fs.linkSync('{docs}/a.txt', 'mine'); fs.writeFileSync('mine', 'changed')"
    assert not (await js_once(site, code, files={"read": [docs], "write": ["./workspace"]})).ok
    assert (docs / "a.txt").read_text() == "granted"
    (site.workspace / "own").write_text("")
    assert (await js_once(site, "fs.linkSync('own', 'mine')", files={"write": ["./workspace"]})).ok


async def test_proc_shows_only_its_own_processes(site, docs):
    code = "return [fs.readdirSync('/proc').sort(), process.pid]"
    assert json.loads((await js_once(site, code)).text) == [["2", "self", "thread-self"], 2]
    for name in ("environ", "mem", "cmdline"):
        assert not (await js_once(site, read(f"/proc/1/{name}"))).ok
    assert (await js_once(site, read("/proc/2/environ"))).ok


async def test_it_inherits_four_descriptors_and_no_terminal(site):
    with open(site.root / "held", "w") as held:
        os.set_inheritable(held.fileno(), True)
        found = await python(
            site,
            """
            open_now = [fd for fd in range(1024) if attempt(os.fstat, fd) == "ok"]
            report([[os.readlink(f"/proc/self/fd/{fd}").split(":")[0] for fd in open_now], os.getsid(0)])
            """,
        )
    assert found == [["/dev/null", "pipe", "pipe", "socket"], 1]


def test_the_environment_holds_only_what_is_granted(site):
    deploy_js(site, env={"GIVEN": "yes"})
    code = "return fs.readFileSync('/proc/self/environ', 'utf8') + JSON.stringify(process.env)"
    seen = site.call("js", {"code": code}, env={"CANARY": "canary-value"})["text"]
    assert "GIVEN=yes" in seen
    assert "canary" not in seen.lower() and str(site.home) not in seen


async def test_a_unix_socket_in_a_grant_cannot_be_reached(site, docs, monkeypatch):
    monkeypatch.chdir(docs)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("daemon")
        server.listen()
        server.setblocking(False)
        code = f"""
            const connection = require('net').connect('{docs}/daemon')
            return [fs.statSync('{docs}/daemon').isSocket(),
                    await new Promise(done => connection.on('error', e => done(e.code)).on('connect', done))]"""
        assert json.loads((await js_once(site, code, files={"write": [docs]})).text) == [True, "EACCES"]
        with pytest.raises(BlockingIOError):
            server.accept()
        with socket.socket(socket.AF_UNIX) as outsider:
            outsider.connect("daemon")


async def test_a_home_is_its_plugins_alone_and_lasts(site):
    site.deploy({name: site.plugin(name, EVALUATE, prefix=f"{name}_") for name in "ab"})
    keep = "for (const folder of [process.env.HOME, '/tmp']) fs.writeFileSync(folder + '/kept', 'x')"
    look = "return [process.env.HOME + '/kept', '/tmp/kept', '%s/kept'].map(path => fs.existsSync(path))"
    look %= site.state.home(site.policy, "a")
    async with site.gateway() as gateway:
        assert (await js(gateway, keep, "a_js")).ok
        assert (await js(gateway, look, "a_js")).text == "[true,true,false]"
        assert (await js(gateway, look, "b_js")).text == "[false,false,false]"
    async with site.gateway() as gateway:
        assert (await js(gateway, look, "a_js")).text == "[true,false,false]"


async def test_home_files_are_placed_read_only(site, docs):
    home = {".config/tool/rc": "./beside.txt"}
    path = "process.env.HOME + '/.config/tool/rc'"
    assert (await js_once(site, f"return fs.readFileSync({path}, 'utf8')", home=home)).text == "private"
    assert not (await js_once(site, f"fs.writeFileSync({path}, 'x')", home=home)).ok
    assert (await js_once(site, f"return fs.readFileSync({path}, 'utf8')")).text == ""


async def test_a_link_planted_in_a_home_does_not_move_a_mount_point(site, docs):
    assert (await js_once(site, f"fs.symlinkSync('{docs}', process.env.HOME + '/.config')")).ok
    result = await js_once(site, "return 1", home={".config/rc": "./beside.txt"}, files={"write": [docs]})
    assert result.status == 4 and "link" in result.text
    assert os.listdir(docs) == ["a.txt"]


async def test_a_grant_follows_the_deployers_link_but_never_a_plugins(site, docs):
    (site.folder / "alias").symlink_to("docs")
    by_alias = read(site.folder / "alias/a.txt")
    assert (await js_once(site, by_alias, files={"read": ["./alias"]})).text == "granted"
    assert (await js_once(site, f"fs.symlinkSync('{docs}', 'sub')", files={"write": ["./workspace"]})).ok
    for files in ({"read": ["./workspace/sub"], "write": ["./workspace"]}, {"read": ["./workspace/sub"]}):
        result = await js_once(site, read(site.workspace / "sub/a.txt"), files=files)
        assert result.status == 2 and "leads through the link" in result.text


async def test_its_own_code_and_the_runtime_are_read_only(site, docs):
    for path in ("/dshgate/packages/0/index.js", "/dshgate/runtime/boot.cjs", "/new"):
        assert not (await js_once(site, f"fs.appendFileSync('{path}', '')")).ok
    assert (await js_once(site, "fs.appendFileSync('/tmp/new', '')")).ok


async def test_a_killed_sandbox_leaves_no_litter_and_no_mount(site, docs):
    (docs / ".ssh").mkdir()
    regrant(site, files={"write": [docs]})
    before = snapshot(docs)
    async with site.gateway() as gateway:
        assert (await js(gateway, "return 1")).ok
        with open("/proc/self/mounts") as mounts:
            assert str(site.root) not in mounts.read()
        assert not (await js(gateway, "process.kill(process.pid, 'SIGKILL')")).ok
    assert snapshot(docs) == before


async def test_a_granted_path_may_hold_spaces_and_other_scripts(site, docs):
    folder = site.folder / "我的 文档"
    folder.mkdir()
    (folder / "é.txt").write_text("好")
    assert (await js_once(site, read(folder / "é.txt"), files={"read": [folder]})).text == "好"
