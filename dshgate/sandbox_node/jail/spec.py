"""What a jail is made of. Plain data, sent to the launcher with marshal."""

from typing import Any, Literal, TypedDict

Kind = Literal[
    "read",  # a host path, read-only
    "write",  # a host path, writable
    "home",  # as write, and mount points may be made in it
    "library",  # a host path, read-only, whose files may be mapped as code
    "program",  # as library, and may be executed
    "device",  # a host device such as /dev/null
    "scratch",  # a private writable tmpfs
    "blank",  # an empty read-only folder
    "masked",  # in place of the file that is there: its namesake in `files`, or an unreadable one
]


class Mount(TypedDict):
    kind: Kind
    target: str
    source: str  # a real path: a link anywhere in it fails the launch. Empty for the last three kinds.


class Limits(TypedDict):
    processes: int
    open_files: int
    file_size: int
    data: int
    scratch: int


class Spec(TypedDict):
    argv: list[str]
    env: dict[str, str]
    cwd: str
    mounts: list[Mount]
    files: dict[str, bytes]  # written on the jail's own root
    links: dict[str, str]  # likewise: path to target
    network: dict[str, Any]
    may_spawn: bool
    limits: Limits
