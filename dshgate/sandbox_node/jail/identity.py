"""Who a sandbox is, inside and on the host.

RLIMIT_NPROC ignores host uid 0, so root's sandboxes run as a spare uid and reach their grants through
id-mapped mounts. An ordinary user's sandboxes run as that user.
"""

import os

from dshgate.sandbox_node.jail import kernel

INSIDE_ID = 1000
SPARE_HOST_ID = 65521  # between systemd's dynamic users and `nobody`, where no distribution allocates


def is_host_root() -> bool:
    """Whether this process is uid 0 outside its user namespace, whatever it is called inside."""
    uid = os.geteuid()
    with open("/proc/self/uid_map", "rb") as uid_map:
        return any(
            int(inside) == uid and int(outside) == 0 for inside, outside, _ in map(bytes.split, uid_map)
        )


def write_proc(pid: int, name: str, text: str) -> None:
    fd = os.open(f"/proc/{pid}/{name}", os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def map_sandbox(pid: int, as_root: bool) -> None:
    uid, gid = (SPARE_HOST_ID, SPARE_HOST_ID) if as_root else (os.geteuid(), os.getegid())
    if not as_root:
        write_proc(pid, "setgroups", "deny")
    write_proc(pid, "uid_map", f"{INSIDE_ID} {uid} 1")
    write_proc(pid, "gid_map", f"{INSIDE_ID} {gid} 1")


def become_sandbox(as_root: bool) -> None:
    if as_root:
        os.setgroups([])
    os.setresgid(INSIDE_ID, INSIDE_ID, INSIDE_ID)
    os.setresuid(INSIDE_ID, INSIDE_ID, INSIDE_ID)


def _swapping(owner: int) -> str:
    """Every other id stays as it is: a file whose group is unmapped could not be written."""
    low, high = sorted((owner, SPARE_HOST_ID))
    extents = {(0, 0, low), (low, high, 1), (low + 1, low + 1, high - low - 1), (high, low, 1)}
    extents.add((high + 1, high + 1, 0xFFFFFFFE - high))
    return "".join(f"{first} {mapped} {count}\n" for first, mapped, count in extents if count > 0)


_idmaps: dict[tuple[int, int], int] = {}


def idmap_from(uid: int, gid: int) -> int:
    """A user namespace through which this owner's files belong to the sandbox, and the reverse."""
    if (uid, gid) not in _idmaps:
        hold, release = os.pipe()
        try:
            pid = kernel.clone(kernel.CLONE_NEWUSER)
            if pid == 0:
                os.close(release)
                os.read(hold, 1)
                os._exit(0)
            write_proc(pid, "uid_map", _swapping(uid))
            write_proc(pid, "gid_map", _swapping(gid))
            _idmaps[uid, gid] = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
        finally:
            os.close(hold)
            os.close(release)
    return _idmaps[uid, gid]
