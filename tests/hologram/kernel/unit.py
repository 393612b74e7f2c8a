"""Runs a program under the mounts and limits of HA's stock systemd unit, in a mount namespace of its own.

    python unit.py DATA DROP_IN PROGRAM

DATA stands for /var/lib/hologram, the one writable folder. DROP_IN is the text of a drop-in, or empty.
"""

import ctypes
import os
import resource
import shlex
import struct
import sys
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
AT_FDCWD, AT_RECURSIVE, MOUNT_SETATTR, READ_ONLY = -100, 0x8000, 442, 1
PR_SET_NO_NEW_PRIVS = 38
HOMES, PRIVATE, KERNEL_FILES = (
    ("/home", "/root", "/run/user"),
    ("/tmp", "/var/tmp"),
    ("/proc", "/sys", "/dev"),
)

libc = ctypes.CDLL(None, use_errno=True)


def checked(result, what):
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def mount(source, target, kind=None, flags=0):
    checked(libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, None), f"mount {target}")


def set_writable(path, writable, recursive=False):
    attributes = struct.pack("4Q", *((0, READ_ONLY) if writable else (READ_ONLY, 0)), 0, 0)
    flags = AT_RECURSIVE * recursive
    checked(
        libc.syscall(MOUNT_SETATTR, AT_FDCWD, os.fsencode(path), flags, attributes, ctypes.c_size_t(32)), path
    )


def enter_namespace():
    uid, gid = os.geteuid(), os.getegid()
    checked(libc.unshare(CLONE_NEWNS | (CLONE_NEWUSER if uid else 0)), "unshare")
    if uid:
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{uid} {uid} 1"),
            ("gid_map", f"{gid} {gid} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)


def settings_in(drop_in):
    for line in drop_in.splitlines():
        key, _, value = line.partition("=")
        yield from ((key, word.replace("%%", "%")) for word in shlex.split(value))


def arrange_mounts(data, settings):
    binds = {value.removeprefix("-"): key != "BindReadOnlyPaths" for key, value in settings if "Paths" in key}
    if ("ProtectHome", "tmpfs") not in settings:  # systemd can mount nothing inside an inaccessible folder
        binds = {path: binds[path] for path in binds if not any(map(Path(path).is_relative_to, HOMES))}
    binds[data] = True
    sources = {path: os.open(path, os.O_PATH) for path in sorted(binds) if os.path.exists(path)}
    for folder in filter(os.path.isdir, HOMES + PRIVATE):
        mount("tmpfs", folder, b"tmpfs")
    for path, source in sources.items():
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.mkdir(path) if os.path.isdir(f"/proc/self/fd/{source}") else Path(path).touch()
        mount(f"/proc/self/fd/{source}", path, flags=MS_BIND | MS_REC)
    kept = [path for path in (*KERNEL_FILES, *PRIVATE) if os.path.ismount(path)]
    kept = [path for path in kept if not os.statvfs(path).f_flag & os.ST_RDONLY]
    set_writable("/", False, recursive=True)
    for path in kept + [path for path in sources if binds[path]]:
        set_writable(path, True)


def main(data, drop_in, *program):
    settings, folder = list(settings_in(drop_in)), os.getcwd()
    enter_namespace()
    arrange_mounts(data, settings)
    os.chdir(folder)
    processes = int(dict(settings).get("LimitNPROC", 256))
    for kind, wanted in ((resource.RLIMIT_NPROC, processes), (resource.RLIMIT_NOFILE, 65536)):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (wanted if hard < 0 else min(wanted, hard),) * 2)
    checked(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs")
    os.execv(program[0], program)


if __name__ == "__main__":
    main(*sys.argv[1:])
