"""Builds the jail's root: an empty tmpfs with only the spec's mounts on it.

Both ends of every mount are descriptors, opened without following any link. Mount points are made
only on the jail's own filesystems and in its home, never in a granted tree.
"""

from __future__ import annotations

import errno
import os
import stat

from dshgate.sandbox_node.jail import identity, kernel
from dshgate.sandbox_node.jail.kernel import (
    MOUNT_ATTR_NODEV,
    MOUNT_ATTR_NOEXEC,
    MOUNT_ATTR_NOSUID,
    MOUNT_ATTR_RDONLY,
)
from dshgate.sandbox_node.jail.layer import Layer

TYPE_CHECKING = False  # `typing` would be a tenth of the launcher
if TYPE_CHECKING:
    from dshgate.sandbox_node.jail.spec import Mount, Spec

_DATA = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC
_CODE = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_RDONLY
_ATTRIBUTES = {
    "read": _DATA | MOUNT_ATTR_RDONLY,
    "write": _DATA,
    "home": _DATA,
    "library": _CODE,
    "program": _CODE,
    "device": MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC | MOUNT_ATTR_RDONLY,  # its mode and times, not its data
}
_NOATIME, _STRICTATIME, _NODIRATIME = 0x10, 0x20, 0x80
_OWN_KINDS = ("home", "scratch", "blank")
_SCRATCH_BYTES_PER_FILE = 8192  # an inode is kernel memory that the size does not count
_MASK = "masked"


def copy_source(mount: Mount, *, as_owner: bool = False) -> int:
    """A detached, restricted copy of the mount's source; `as_owner` gives the sandbox its owner's rights."""
    source = kernel.open_without_links(mount["source"])
    try:
        status = os.fstat(source)
        tree = kernel.open_tree(source)
    finally:
        os.close(source)
    try:
        idmap = identity.idmap_from(status.st_uid, status.st_gid) if as_owner else 0
        kernel.mount_setattr(tree, _ATTRIBUTES[mount["kind"]], recursive=True, idmap=idmap)
    except OSError:
        os.close(tree)
        raise
    return tree


def copy_sources_as_root(mounts: list[Mount]) -> dict[int, int]:
    """Before the namespaces, where root can walk any folder. What fails here is tried again inside."""
    trees = {}
    for index, mount in enumerate(mounts):
        try:
            if mount["source"]:
                trees[index] = copy_source(mount, as_owner=_needs_owner(mount))
        except OSError:
            continue  # it is bound plainly, and `confirm_access` judges that
    return trees


def _needs_owner(mount: Mount) -> bool:
    if mount["kind"] in ("read", "write", "home"):
        return True
    mode = os.stat(mount["source"]).st_mode
    return bool(mode >> 6 & ~mode & (stat.S_IROTH | stat.S_IXOTH))  # the owner may read or run it; others not


def copy_sources(mounts: list[Mount], trees: dict[int, int]) -> None:
    for index, mount in enumerate(mounts):
        if mount["source"] and index not in trees:
            with Layer("mount", mount["source"]):
                trees[index] = copy_source(mount)


class _Root:
    def __init__(self) -> None:
        self.fd = kernel.fsmount("tmpfs", _DATA, mode="755")
        old_root = kernel.open_without_links("/")
        kernel.mount_setattr(old_root, 0, recursive=True)
        kernel.move_mount(self.fd, old_root)
        self._kinds: dict[str, str] = {"": "blank"}
        self._written: dict[str, int] = {}

    def _is_ours(self, folder: str) -> bool:
        while folder not in self._kinds:
            folder = folder.rpartition("/")[0]
        return self._kinds[folder] in _OWN_KINDS

    def place(self, path: str, is_folder: bool) -> int:
        """A descriptor for the path, which is made if it is missing from a filesystem of ours."""
        try:
            return kernel.open_without_links("." + path, self.fd)
        except FileNotFoundError:
            parent, _, name = path.rpartition("/")
            if not self._is_ours(parent):
                raise
        folder = self.place(parent, True)
        if is_folder:
            os.mkdir(name, 0o755, dir_fd=folder)
        else:
            os.mknod(name, stat.S_IFREG | 0o644, dir_fd=folder)
        made = kernel.open_without_links(name, folder)
        os.close(folder)
        return made

    def attach(self, tree: int, path: str, kind: str) -> None:
        target = self.place(path, stat.S_ISDIR(os.fstat(tree).st_mode))
        kernel.move_mount(tree, target)
        os.close(target)
        self._kinds[path] = kind

    def write(self, path: str, data: bytes) -> None:
        parent, _, name = path.rpartition("/")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, 0o444, dir_fd=self.place(parent, True)), "wb") as file:
            file.write(data)
        self._written[path] = self.place(path, False)

    def link(self, path: str, target: str) -> None:
        parent, _, name = path.rpartition("/")
        if self._is_ours(parent):  # else the host's own link is there already
            os.symlink(target, name, dir_fd=self.place(parent, True))

    def mask(self, path: str) -> int:
        """The jail's own file of this path if it has one, else an unreadable one."""
        if path not in self._written and not os.access(_MASK, os.F_OK, dir_fd=self.fd):
            os.mknod(_MASK, stat.S_IFREG, dir_fd=self.fd)
        tree = kernel.open_tree(self._written.get(path) or kernel.open_without_links(_MASK, self.fd))
        kernel.mount_setattr(tree, _ATTRIBUTES["read"], recursive=False)
        return tree


def _new_tree(root: _Root, mount: Mount, scratch: int) -> int:
    if mount["kind"] == "masked":
        return root.mask(mount["target"])
    if mount["kind"] == "blank":
        return kernel.fsmount("tmpfs", _DATA, mode="755")
    files = max(scratch // _SCRATCH_BYTES_PER_FILE, 64)
    return kernel.fsmount("tmpfs", _DATA, mode="1777", size=scratch, nr_inodes=files)


def _attach_proc(root: _Root) -> None:
    # The kernel wants the same atime flags as on the host's, and WSL2's are not the default.
    flags = os.statvfs("/proc").f_flag
    atime = _NOATIME if flags & os.ST_NOATIME else 0 if flags & os.ST_RELATIME else _STRICTATIME
    atime |= _NODIRATIME if flags & os.ST_NODIRATIME else 0
    try:
        proc = kernel.fsmount("proc", _ATTRIBUTES["read"] | atime, subset="pid", hidepid="ptraceable")
    except PermissionError:
        return  # a container engine masks parts of its own; doing without is stricter
    root.attach(proc, "/proc", "read")


def enter_root(spec: Spec, trees: dict[int, int]) -> None:
    """Attach everything, parents first, then leave the host's tree for good."""
    mounts = spec["mounts"]
    root = _Root()
    for path, data in spec["files"].items():
        root.write(path, data)
    _attach_proc(root)
    for index, mount in sorted(enumerate(mounts), key=lambda entry: entry[1]["target"]):
        with Layer("mount", mount["target"]):
            if not mount["source"]:
                trees[index] = _new_tree(root, mount, spec["limits"]["scratch"])
            root.attach(trees[index], mount["target"], mount["kind"])
    for path, target in spec["links"].items():
        root.link(path, target)
    for sealed in [root.fd, *(trees[i] for i, mount in enumerate(mounts) if mount["kind"] == "blank")]:
        kernel.mount_setattr(sealed, MOUNT_ATTR_RDONLY, recursive=False)
    kernel.pivot_root(root.fd)


def confirm_access(mounts: list[Mount]) -> None:
    """Without capabilities: a grant that the sandbox's uid cannot use fails the launch, not a call."""
    for mount in mounts:
        wanted = {"read": os.R_OK, "write": os.W_OK, "home": os.W_OK}.get(mount["kind"])
        if wanted and not os.access(mount["target"], wanted):
            with Layer("access", mount["source"]):
                cause = errno.EROFS if os.statvfs(mount["target"]).f_flag & os.ST_RDONLY else errno.EACCES
                cause = cause if wanted == os.W_OK else errno.EACCES
                raise OSError(cause, os.strerror(cause))
