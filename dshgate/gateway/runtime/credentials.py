"""What a grant leaves out: well-known credentials are hidden, and a repository's .git is read-only."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dshgate.gateway.errors import LaunchFailed
from dshgate.gateway.runtime.paths import enclosing, lineage, resolve, within

# Hidden under these names in any folder that is searched. A second part is a file within the first.
_BY_NAME: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".password-store"), ()),
    **dict.fromkeys((".netrc", ".pgpass", ".git-credentials", ".npmrc", ".pypirc", ".vault-token"), ()),
    **dict.fromkeys((".mozilla", ".thunderbird"), ()),
    ".dsh": (".credentials.yaml", ".env"),
    ".config": ("gh", "gcloud", "rclone", "git/credentials", "google-chrome", "chromium"),
    ".cargo": ("credentials", "credentials.toml"),
    ".local": ("share/keyrings",),
}
_ABSOLUTE = (
    *(f"/etc/{name}{backup}" for name in ("shadow", "gshadow") for backup in ("", "-")),
    *("/etc/ssh", "/etc/ssl/private", "/etc/sudoers", "/etc/sudoers.d", "/etc/security/opasswd"),
    *("/etc/hologram", "/etc/credstore", "/etc/credstore.encrypted", "/etc/krb5.keytab"),
)
REPOSITORY = ".git"
# A launch must not wait for a walk of a large tree. The grant's own top level is always searched.
SEARCH_DEPTH = 3
SEARCH_ENTRIES = 2000
_KERNEL_FILESYSTEMS = frozenset(b"proc sysfs devtmpfs devpts cgroup cgroup2 debugfs tracefs bpf nsfs".split())


def _named(folder: str, name: str) -> list[str]:
    return [f"{folder}/{name}/{part}" for part in _BY_NAME[name]] or [f"{folder}/{name}"]


def _real(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        with suppress(OSError):  # a link that loops leads to nothing
            yield resolve(path).real


def _known() -> list[str]:
    """At their real places, so that a credential folder which is a link is hidden where it lives."""
    home, dsh_home = os.path.expanduser("~"), os.environ.get("DSH_HOME")
    paths = [*_ABSOLUTE, *(path for name in _BY_NAME for path in _named(home, name))]
    paths += [os.path.abspath(f"{dsh_home}/{part}") for part in _BY_NAME[".dsh"] if dsh_home]
    return list(_real(paths))


def _by_name_above(path: str) -> Iterator[str]:
    for parent in lineage(path):
        folder, _, name = parent.rpartition("/")
        if name in _BY_NAME:
            yield from _named(folder, name)


def is_credential(path: str) -> bool:
    return any(within(path, credential) for credential in (*_known(), *_by_name_above(path)))


def is_in_repository(path: str) -> bool:
    return REPOSITORY in path.split("/")


def is_left_out(path: str) -> bool:
    """Whether only a grant of its own path reaches it."""
    return is_in_repository(path) or is_credential(path)


def _search(grant: str) -> Iterator[tuple[str, str]]:
    """The folder and name of each well-known entry near the top of the grant."""
    for name in (REPOSITORY, *_BY_NAME):
        if os.path.lexists(f"{grant}/{name}"):
            yield grant, name
    budget, folders = SEARCH_ENTRIES, deque([(grant, 1)])
    while folders:
        folder, depth = folders.popleft()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if (budget := budget - 1) < 0:
                        return
                    if entry.name in _BY_NAME or entry.name == REPOSITORY:
                        yield folder, entry.name
                    elif depth < SEARCH_DEPTH and entry.name != "node_modules":
                        folders += [(entry.path, depth + 1)] * entry.is_dir(follow_symlinks=False)
        except OSError:
            continue


def _kernel_mounts() -> Iterator[str]:
    """A chroot beneath a grant can hold a /proc or /dev of the host's."""
    with open("/proc/self/mounts", "rb") as table:
        for _, point, filesystem, *_ in map(bytes.split, table):
            if filesystem in _KERNEL_FILESYSTEMS:
                yield os.fsdecode(point.decode("unicode_escape").encode("latin-1"))


def names_near(grant: str) -> set[str]:
    """The well-known entries that a search of this grant finds, as they are named."""
    return {f"{folder}/{name}" for folder, name in _search(grant)}


def _exists(path: str) -> bool:
    """A plugin can close a folder of its own to the gateway, and open it again once it runs."""
    try:
        os.stat(path)
    except PermissionError:
        raise LaunchFailed(
            f"{path} must be guarded, but a folder above it is closed; restore its mode"
        ) from None
    except OSError:
        return False
    return True


def carve_outs(grants: set[str], names: set[str]) -> tuple[set[str], set[str]]:
    """The existing real paths beneath these grants that are to be hidden, and those to be read-only."""

    def beneath(paths: Iterable[str]) -> set[str]:
        return {path for path in paths if path not in grants and enclosing(path, grants)}

    standing = [*_known(), *_kernel_mounts(), *(path for grant in grants for path in _by_name_above(grant))]
    hidden = set(filter(os.path.exists, beneath(standing)))
    frozen: set[str] = set()
    for folder, name in map(os.path.split, names):
        if name == REPOSITORY:
            frozen.update(filter(_exists, beneath(_real([f"{folder}/{name}"]))))
        elif name in _BY_NAME:
            hidden.update(filter(_exists, beneath(_real(_named(folder, name)))))
    return hidden, frozen
