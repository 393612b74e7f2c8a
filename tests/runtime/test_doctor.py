"""`doctor`, with each feature really withheld where this kernel allows that, and else simulated."""

import errno
import os
import subprocess
from pathlib import Path

import pyseccomp
import pytest

from dshgate.sandbox_node.jail import cures, kernel
from dshgate.sandbox_node.jail.client import JailError
from tests.support.isolation import CLONE_NEWNS, unshare
from tests.support.jail import altered_launcher, deploy_js, python
from tests.support.site import COMMAND


def run(site, prepare, *arguments):
    options = {"cwd": site.folder, "env": site.environment(), "capture_output": True, "text": True}
    return subprocess.run([*COMMAND, *arguments], preexec_fn=prepare, **options)


def withholding(call, error, *conditions):
    def prepare():
        outer = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        outer.add_rule(pyseccomp.ERRNO(error), call, *conditions)
        outer.load()

    return prepare


def no_namespaces_left():
    uid, gid = os.geteuid(), os.getegid()
    unshare(kernel.CLONE_NEWUSER)
    if uid == 0:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    Path("/proc/sys/user/max_user_namespaces").write_text("0")  # of this new namespace alone


NEW_USER = pyseccomp.Arg(0, pyseccomp.MASKED_EQ, kernel.CLONE_NEWUSER, kernel.CLONE_NEWUSER)
WITHHELD = {
    "a container's filter": (withholding("clone", errno.EPERM, NEW_USER), "--security-opt seccomp"),
    "Landlock not built": (withholding("landlock_create_ruleset", errno.ENOSYS), "CONFIG_SECURITY_LANDLOCK"),
    "Landlock not enabled": (withholding("landlock_create_ruleset", errno.EOPNOTSUPP), "not enabled at boot"),
    "no namespaces left": (no_namespaces_left, "user.max_user_namespaces"),
}


def test_doctor_passes_here(site):
    report = site.run("doctor", status=0).stdout
    assert "MISSING" not in report and "user, mnt, pid, net, ipc, uts, cgroup" in report


@pytest.mark.parametrize("feature", WITHHELD)
def test_a_withheld_feature_gets_its_cure_and_nothing_runs(site, feature):
    deploy_js(site)
    prepare, cure = WITHHELD[feature]
    doctor = run(site, prepare, "doctor")
    assert doctor.returncode == 4 and cure in doctor.stdout
    call = run(site, prepare, "call", "js", '{"code": "return 1"}')
    assert call.returncode == 4 and cure in call.stderr


def test_a_masked_proc_means_no_proc_and_plugins_still_run(site):
    def mask():
        unshare(CLONE_NEWNS)
        kernel.mount_setattr(kernel.open_without_links("/"), 0, recursive=True)
        kernel.move_mount(kernel.fsmount("tmpfs", 0), kernel.open_without_links("/proc/fs"))

    deploy_js(site)
    assert "none, which is stricter" in run(site, mask, "doctor").stdout
    assert run(site, mask, "call", "js", '{"code": "return fs.existsSync(`/proc/self`)"}').stdout == "false\n"


@pytest.mark.root
def test_root_without_a_spare_uid_never_falls_back_to_uid_0(site):
    options = {"env": site.environment(), "capture_output": True, "text": True}
    done = subprocess.run(["unshare", "--map-root-user", *COMMAND, "doctor"], **options)
    assert done.returncode == 4 and "never as uid 0" in done.stdout


async def test_simulated_old_landlock_is_refused_and_abi_3_is_enough(site):
    pretend = "real = kernel.call\nkernel.call = lambda *a: {} if a[1:] == (None, 0, 1) else real(*a)"
    with altered_launcher(pretend.format(3)):
        assert await python(site, "report(attempt(open, '/dev/zero', 'w'))") == "EACCES"
    with altered_launcher(pretend.format(2)), pytest.raises(JailError, match=r"ABI 2.*Linux 6\.2"):
        await python(site, "")


@pytest.mark.parametrize(
    ("setting", "value", "layer", "error", "cure"),
    [
        (
            "apparmor_restrict_unprivileged_userns",
            "1",
            "identity",
            errno.EPERM,
            "profile dshgate /usr/local/",
        ),
        ("osrelease", "5.15.1-microsoft-standard-WSL2", "landlock", errno.ERANGE, "wsl --update"),
        ("unprivileged_userns_clone", "0", "namespaces", errno.EPERM, "unprivileged_userns_clone=1"),
    ],
)
def test_simulated_systems_get_their_cure(monkeypatch, setting, value, layer, error, cure):
    monkeypatch.setattr(cures, "is_host_root", lambda: False)
    assert cure not in cures.cure_for(layer, error)
    monkeypatch.setattr(cures, "_read", lambda path: value if path.endswith(setting) else "")
    assert cure in cures.cure_for(layer, error)


@pytest.mark.root
def test_a_host_proc_mounted_as_on_wsl2_still_gives_a_proc(site):
    def remount():
        unshare(CLONE_NEWNS)
        kernel.mount_setattr(kernel.open_without_links("/"), 0, recursive=True)
        subprocess.run(["mount", "-o", "remount,bind,noatime", "/proc"], check=True)

    assert "its own processes only" in run(site, remount, "doctor").stdout
