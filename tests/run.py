"""Runs the suite; as root, also runs it as an ordinary user at the same time. Arguments go to pytest."""

import ctypes
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
ORDINARY_USER = 61234
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 1 << 18
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0):
    if libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, b"mode=755" if kind else None):
        raise OSError(ctypes.get_errno(), f"cannot mount on {target}")


def open_way_to(needed):
    """In this mount namespace only, replace each closed folder above these paths by an open one."""
    folders = {folder for path in needed for folder in (path, *path.parents)}
    for folder in sorted(folders):
        if folder.stat().st_mode & stat.S_IXOTH:
            continue
        whole = any(folder.is_relative_to(path) for path in needed)
        kept = {child: os.open(child, os.O_PATH) for child in folder.iterdir() if whole or child in folders}
        mount("tmpfs", folder, b"tmpfs")
        for child, fd in kept.items():
            child.mkdir() if stat.S_ISDIR(os.fstat(fd).st_mode) else child.touch()
            mount(f"/proc/self/fd/{fd}", child, flags=MS_BIND | MS_REC)


def become_ordinary_user():
    if libc.unshare(CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    open_way_to([REPOSITORY, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()])
    os.chdir(REPOSITORY)
    os.setgroups([])
    os.setgid(ORDINARY_USER)
    os.setuid(ORDINARY_USER)


def main(arguments):
    pytest = [sys.executable, "-m", "pytest", "-q", *arguments]
    if os.geteuid() != 0:
        return subprocess.call(pytest, cwd=REPOSITORY)
    with tempfile.TemporaryDirectory(dir="/tmp") as home, tempfile.TemporaryFile("w+") as report:
        os.chown(home, ORDINARY_USER, ORDINARY_USER)
        env = os.environ | {"HOME": home, "TMPDIR": home, "LOGNAME": "tester", "USER": "tester"}
        env["HYPOTHESIS_STORAGE_DIRECTORY"] = home
        user = subprocess.Popen(
            pytest, env=env, preexec_fn=become_ordinary_user, stdout=report, stderr=report
        )
        print("As root:", flush=True)
        statuses = subprocess.call(pytest, cwd=REPOSITORY), user.wait()
        report.seek(0)
        print(f"As an ordinary user:\n{report.read()}", end="")
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
