"""The system calls that Python lacks, each wrapped once, under the kernel's name.

Portable builds of Python, such as conda's, are compiled against old headers and lack more of them.
"""

import ctypes
import errno
import os
import struct

# PyDLL keeps the interpreter's lock through a call, which `clone` needs.
_libc = ctypes.PyDLL(None, use_errno=True)
_syscall = _libc.syscall
_syscall.restype = ctypes.c_long

# Calls added since Linux 5.1 have one number everywhere.
_SHARED_NUMBERS = {
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "pidfd_open": 434,
    "close_range": 436,
    "openat2": 437,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}
NUMBERS = {
    "x86_64": {"clone": 56, "capset": 126, "pivot_root": 155, "prctl": 157, "umount2": 166, "signalfd4": 289},
    "aarch64": {"clone": 220, "capset": 91, "pivot_root": 41, "prctl": 167, "umount2": 39, "signalfd4": 74},
}
_numbers = _SHARED_NUMBERS | NUMBERS.get(os.uname().machine, {})

CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWUTS, CLONE_NEWIPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET = 0x10000000, 0x20000000, 0x40000000
NAMESPACES = (
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP
)
MOUNT_ATTR_RDONLY, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC = 1, 2, 4, 8
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_CAPBSET_DROP, PR_SET_SECUREBITS, PR_SET_NO_NEW_PRIVS = 4, 22, 24, 28, 38

_SIGCHLD = 17
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_RESOLVE_NO_SYMLINKS = 4
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH, _MOVE_MOUNT_T_EMPTY_PATH = 0x4, 0x40
_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 1, 6
_MOUNT_ATTR_IDMAP = 0x100000
_MFD_CLOEXEC = 1
_MS_PRIVATE = 1 << 18
_MNT_DETACH = 2
_CAPABILITY_VERSION_3 = 0x20080522
_SECCOMP_MODE_FILTER = 2


def _failure(name: str) -> OSError:
    return OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def call(name: str, *args: int | bytes | None) -> int:
    # syscall() is variadic: a bare int would go as 32 bits and leave the register's top half undefined.
    result: int = _syscall(_numbers[name], *[ctypes.c_long(a) if isinstance(a, int) else a for a in args])
    if result < 0:
        raise _failure(name)
    return result


def clone(flags: int) -> int:
    """Like fork, into new namespaces. Only for a process with one thread."""
    return call("clone", flags | _SIGCHLD, 0, 0, 0, 0)


def prctl(option: int, argument: int) -> None:
    call("prctl", option, argument, 0, 0, 0)


def drop_bounding_set() -> None:
    for capability in range(64):
        # Not through `call`: this runs some forty times for each jail.
        if _libc.prctl(PR_CAPBSET_DROP, capability, 0, 0, 0):
            if ctypes.get_errno() != errno.EINVAL or not capability:  # EINVAL: past the last one
                raise _failure("prctl")
            return


def clear_capabilities() -> None:
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def load_filter(program: bytes) -> None:
    buffer = ctypes.create_string_buffer(program)
    sock_fprog = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    call("prctl", PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, sock_fprog, 0, 0)


def signalfd(signal: int) -> int:
    return call("signalfd4", -1, struct.pack("Q", 1 << signal - 1), 8, os.O_CLOEXEC)


def close_range(first: int, last: int) -> None:
    call("close_range", first, last, 0)


def pidfd_open(pid: int) -> int:
    return call("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    call("pidfd_send_signal", pidfd, signal, None, 0)


def memfd_create(name: str) -> int:
    """Through libc, since the gateway needs it before it can say that a machine is not supported."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise _failure("memfd_create")
    return fd


def open_without_links(path: str, folder: int = _AT_FDCWD) -> int:
    open_how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS)
    return call("openat2", folder, os.fsencode(path), open_how, len(open_how))


def open_tree(fd: int) -> int:
    """A detached copy of what is mounted at and beneath the descriptor."""
    return call("open_tree", fd, b"", _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE)


def mount_setattr(fd: int, attributes: int, *, recursive: bool, idmap: int = 0) -> None:
    """Also makes the mount private: a copy of a shared mount would show the host what is put on it."""
    mount_attr = struct.pack("QQQQ", attributes | (_MOUNT_ATTR_IDMAP if idmap else 0), 0, _MS_PRIVATE, idmap)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    call("mount_setattr", fd, b"", flags, mount_attr, len(mount_attr))


def move_mount(tree: int, target: int) -> None:
    call("move_mount", tree, b"", target, b"", _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH)


def fsmount(filesystem: str, attributes: int, **options: object) -> int:
    """A new, detached filesystem."""
    context = call("fsopen", filesystem.encode(), 1)
    try:
        for key, value in options.items():
            call("fsconfig", context, _FSCONFIG_SET_STRING, key.encode(), str(value).encode(), 0)
        call("fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0)
        return call("fsmount", context, 1, attributes)
    finally:
        os.close(context)


def pivot_root(new_root: int) -> None:
    """Make the mount the root, and detach the old one."""
    os.fchdir(new_root)
    call("pivot_root", b".", b".")
    call("umount2", b".", _MNT_DETACH)
    os.chdir("/")
