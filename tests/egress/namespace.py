"""Addresses and system files for a process that has entered a network namespace of its own."""

import ctypes
import fcntl
import socket
import struct
from contextlib import contextmanager
from ipaddress import ip_interface
from pathlib import Path

from tests.support.isolation import CLONE_NEWNS, SIOCSIFFLAGS

MS_BIND, MS_REC, MS_SLAVE, MNT_DETACH = 0x1000, 0x4000, 0x80000, 2
SIOCSIFADDR, SIOCSIFNETMASK = 0x8916, 0x891C


def _libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")


@contextmanager
def own_addresses(*addresses):
    """With a prefix, as in 44.0.0.9/24, the rest of the range can be served but is not this machine's."""
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    assert not routes, "this is not a private network namespace"
    labels = {f"lo:{number}".encode(): ip_interface(address) for number, address in enumerate(addresses)}
    with socket.socket() as sock:
        for label, address in labels.items():
            for request, value in ((SIOCSIFADDR, address.ip), (SIOCSIFNETMASK, address.netmask)):
                packed = struct.pack("16sHH4s16x", label, socket.AF_INET, 0, value.packed)
                fcntl.ioctl(sock, request, packed)
        try:
            yield
        finally:
            for label in labels:
                fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16s24x", label))


@contextmanager
def own_files(folder, files):
    """Lays {path: text} over the machine's files, in a mount namespace that only this process enters."""
    _libc("unshare", CLONE_NEWNS)
    _libc("mount", None, b"/", None, MS_REC | MS_SLAVE, None)
    for path, text in files.items():
        (folder / Path(path).name).write_text(text)
        _libc("mount", bytes(folder / Path(path).name), path.encode(), None, MS_BIND, None)
    try:
        yield
    finally:
        for path in files:
            _libc("umount2", path.encode(), MNT_DETACH)
