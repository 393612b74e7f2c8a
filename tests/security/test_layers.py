"""Each layer holds with the others off, and nothing runs if one cannot be applied."""

import importlib.util
import os
import socket
from pathlib import Path

import pytest

from dshgate.sandbox_node.jail import identity
from dshgate.sandbox_node.jail.client import JailError
from tests.support.jail import (
    WITHOUT,
    altered_launcher,
    deploy_js,
    js,
    js_once,
    python,
    python_spec,
    run_spec,
)

# Every grant is mounted writable and executable, and the test's whole folder with it, unknown to Landlock.
LOOSE_MOUNTS = """
    mounts._ATTRIBUTES["read"] = mounts._ATTRIBUTES["write"] = 0
    rules = landlock._rules
    landlock._rules = lambda spec: [rule for rule in rules(spec) if rule[0] not in ("/tmp", {root!r})]
"""
FILE_ATTEMPTS = """
    report([attempt(open, "../docs/a"), attempt(open, "../docs/a", "w"), attempt(os.truncate, "../docs/a", 0),
            attempt(open, "../beside"), attempt(open, "new", "w")])
"""


@pytest.fixture
def files(site):
    (site.folder / "docs").mkdir()
    for name in ("docs/a", "beside"):
        (site.folder / name).write_text("x")
    return {"read": "./docs", "write": "./workspace"}


async def test_the_mounts_alone_keep_the_files(site, files):
    with altered_launcher(*WITHOUT.values()):
        assert await python(site, FILE_ATTEMPTS, files=files) == ["ok", "EROFS", "EROFS", "ENOENT", "ok"]


async def test_landlock_alone_keeps_the_files(site, files):
    root = str(site.folder)
    spec = python_spec(site, FILE_ATTEMPTS, files=files)
    spec["mounts"].append({"kind": "write", "target": root, "source": root})
    loose = WITHOUT["seccomp"], LOOSE_MOUNTS.format(root=root)
    with altered_launcher(*loose):
        assert await run_spec(spec) == (0, '["ok", "EACCES", "EACCES", "EACCES", "ok"]\n')
    with altered_launcher(*loose, WITHOUT["landlock"]):
        assert await run_spec(spec) == (0, '["ok", "ok", "ok", "ok", "ok"]\n')


async def test_the_namespaces_alone_hide_the_host(site):
    names = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"]
    with socket.create_server(("127.0.0.1", 0)) as server, altered_launcher(*WITHOUT.values()):
        socket.create_connection(server.getsockname()).close()
        inside, connected, signalled = await python(
            site,
            f"""
            import socket
            report([[os.readlink(f"/proc/self/ns/{{name}}") for name in {names}],
                    attempt(socket.socket().connect, {server.getsockname()}), attempt(os.kill, {os.getpid()}, 0)])
            """,
        )
    assert not set(inside) & {os.readlink(f"/proc/self/ns/{name}") for name in names}
    assert (connected, signalled) == ("ECONNREFUSED", "ESRCH")


async def test_without_capabilities_the_mounts_cannot_be_undone(site):
    code = """report([libc.umount2(b"/dev/null", 2), attempt(os.chroot, "/tmp"), attempt(open, "/proc/1/mem")])"""
    with altered_launcher(*WITHOUT.values()):
        unmounted, chrooted, looked = await python(site, code)
    assert (unmounted, chrooted) == (-1, "EPERM") and looked != "ok"


@pytest.mark.witness
async def test_python_prctl_witnesses_the_privileges(site):
    spec = python_spec(
        site,
        """
        sys.path.append("/witness")
        import prctl
        sets = prctl.cap_effective, prctl.cap_permitted, prctl.cap_inheritable, prctl.capbset
        held = [name for each in sets for name in prctl.ALL_CAP_NAMES if getattr(each, name)]
        bits = [prctl.securebits.noroot, prctl.securebits.noroot_locked, prctl.securebits.keep_caps_locked]
        report([held, bits, prctl.get_no_new_privs(), prctl.get_seccomp(), len(prctl.ALL_CAP_NAMES) > 30])
        """,
    )
    spec["mounts"].append({"kind": "blank", "target": "/witness", "source": ""})
    for module in ("prctl", "_prctl"):
        source = Path(importlib.util.find_spec(module).origin).resolve()
        spec["mounts"].append({"kind": "library", "target": f"/witness/{source.name}", "source": str(source)})
    assert await run_spec(spec) == (0, "[[], [true, true, true], 1, true, true]\n")


async def test_a_sandbox_is_never_the_hosts_root(site):
    deploy_js(site)
    async with site.gateway() as gateway:
        assert (await js(gateway, "return process.getuid()")).text == "1000"
        status = Path(f"/proc/{gateway.plugins['p'].pid}/status").read_text()
    expected = os.geteuid() or identity.SPARE_HOST_ID
    assert f"Uid:\t{expected}\t{expected}\t{expected}\t{expected}\n" in status


@pytest.mark.parametrize(
    "step",
    [
        "kernel.clone",
        "identity.map_sandbox",
        "identity.become_sandbox",
        "kernel.mount_setattr",
        "kernel.pivot_root",
        "init.network.configure",
        "kernel.drop_bounding_set",
        "kernel.clear_capabilities",
        "landlock.restrict_self",
        "init._set_limits",
        "kernel.load_filter",
        "seccomp.compile_filter",
    ],
)
async def test_nothing_runs_if_a_layer_fails(site, step):
    spec = python_spec(site, "open('ran', 'w')", files={"write": "./workspace"})
    broken = f"def fail(*args, **options): raise OSError(5, 'injected')\n{step} = fail"
    with altered_launcher(broken), pytest.raises(JailError, match="injected"):
        await run_spec(spec)
    assert not (site.workspace / "ran").exists()
    await run_spec(spec)
    assert (site.workspace / "ran").exists()


async def test_a_link_swapped_in_after_the_check_fails_the_launch(site, files):
    spec = python_spec(site, "", files=files)
    assert await run_spec(spec) == (0, "")
    (site.folder / "docs").rename(site.folder / "private")
    (site.folder / "docs").symlink_to("private")
    with pytest.raises(JailError, match="link"):
        await run_spec(spec)


@pytest.mark.root
async def test_where_id_mapping_fails_root_binds_plainly_or_names_the_cure(site):
    deploy_js(site)
    write, files = "fs.writeFileSync('made', '')", {"write": "./workspace"}
    unmappable = f"""
        needs_owner = mounts._needs_owner
        mounts._needs_owner = lambda mount: mount["source"] != {str(site.workspace)!r} and needs_owner(mount)
    """
    with altered_launcher(unmappable):
        refused = await js_once(site, write, files=files)
        assert refused.status == 4 and f"Give uid {identity.SPARE_HOST_ID} access" in refused.text
        site.workspace.chmod(0o777)
        assert (await js_once(site, write, files=files)).ok
    assert (site.workspace / "made").stat().st_uid == identity.SPARE_HOST_ID


@pytest.mark.root
async def test_under_root_a_new_file_belongs_to_the_grants_owner(site):
    deploy_js(site)
    os.chown(site.workspace, 1234, 1235)
    assert (await js_once(site, "fs.writeFileSync('made', '')", files={"write": "./workspace"})).ok
    made = (site.workspace / "made").stat()
    assert (made.st_uid, made.st_gid) == (1234, 1235)


@pytest.mark.root
async def test_under_root_a_file_of_another_group_can_be_written(site):
    deploy_js(site)
    (site.workspace / "shared").touch()
    os.chown(site.workspace / "shared", 0, 50)
    assert (await js_once(site, "fs.writeFileSync('shared', 'x')", files={"write": "./workspace"})).ok


async def test_a_launcher_that_cannot_start_says_why(site):
    with altered_launcher("import no_such_module"), pytest.raises(JailError, match="no_such_module"):
        await python(site, "")
