"""A second fence around the files, which holds even if the mounts were wrong."""

from __future__ import annotations

import errno
import os
import stat
import struct

from dshgate.sandbox_node.jail import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dshgate.sandbox_node.jail.spec import Spec

LEAST_ABI = 3  # the first that covers truncation

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE = 1, 2, 4, 8, 16, 32
MAKE_DIR, MAKE_REG, MAKE_SYM, REFER, TRUNCATE, IOCTL_DEV = 1 << 7, 1 << 8, 1 << 12, 1 << 13, 1 << 14, 1 << 15
_ALL_OF_ABI_3 = (1 << 15) - 1
_FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
_SCOPE_SOCKETS_AND_SIGNALS = 3
_CREATE_RULESET_VERSION = _RULE_PATH_BENEATH = 1

_READ = READ_FILE | READ_DIR
# Not sockets, pipes or devices.
_WRITE = _READ | WRITE_FILE | TRUNCATE | REMOVE_DIR | REMOVE_FILE | MAKE_DIR | MAKE_REG | MAKE_SYM | REFER
_RIGHTS = {
    "read": _READ,
    "write": _WRITE,
    "home": _WRITE,
    "scratch": _WRITE,
    "library": _READ,
    "program": _READ | EXECUTE,
    "device": READ_FILE,  # a writable shared mapping of /dev/zero would be memory that no sample sees
    "blank": READ_DIR,
}


def usable_abi() -> int:
    version = kernel.call("landlock_create_ruleset", None, 0, _CREATE_RULESET_VERSION)
    if version < LEAST_ABI:
        raise OSError(errno.ERANGE, f"this kernel has Landlock ABI {version}")
    return version


def _rules(spec: Spec) -> list[tuple[str, int]]:
    rules = [
        (mount["target"], _RIGHTS[mount["kind"]]) for mount in spec["mounts"] if mount["kind"] in _RIGHTS
    ]
    rules += [(path, READ_FILE) for path in spec["files"]]
    rules.append(("/dev/null", READ_FILE | WRITE_FILE | TRUNCATE))
    if os.access("/proc", os.F_OK):
        rules.append(("/proc", _READ))
    return rules


def restrict_self(spec: Spec) -> None:
    version = usable_abi()
    handled = _ALL_OF_ABI_3 | (IOCTL_DEV if version >= 5 else 0)
    ruleset_attr = struct.pack("QQQ", handled, 0, _SCOPE_SOCKETS_AND_SIGNALS if version >= 6 else 0)
    ruleset = kernel.call("landlock_create_ruleset", ruleset_attr, len(ruleset_attr), 0)
    for path, rights in _rules(spec):
        fd = kernel.open_without_links(path)
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _FILE_RIGHTS
        kernel.call("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
        os.close(fd)
    kernel.call("landlock_restrict_self", ruleset, 0)
