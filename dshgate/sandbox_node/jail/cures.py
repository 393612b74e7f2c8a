"""What to do about a layer that could not be applied."""

import errno
import os
import sys
from pathlib import Path

from dshgate.sandbox_node.jail.identity import SPARE_HOST_ID, is_host_root
from dshgate.sandbox_node.jail.landlock import LEAST_ABI
from dshgate.sandbox_node.jail.process import PROFILED_INTERPRETER

_APPARMOR = f"""AppArmor reserves user namespaces for named programs, as on Ubuntu 24.04. Give the launcher a
root-owned interpreter of its own, and a profile. This frees whoever runs that path, and nothing else:

  sudo install -D -o root -m 755 {os.path.realpath(sys.executable)} {PROFILED_INTERPRETER}
  sudo tee /etc/apparmor.d/dshgate <<'EOF'
abi <abi/4.0>,
profile dshgate {PROFILED_INTERPRETER} flags=(unconfined) {{
  userns,
}}
EOF
  sudo apparmor_parser -r /etc/apparmor.d/dshgate"""

_FILTERED = """A system call filter around dshgate forbids it. In Docker or Podman, start the container with
`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`; it needs neither --privileged nor
a capability. Under systemd, remove RestrictNamespaces= and SystemCallFilter= from the unit."""

_WSL = "On WSL2, run `wsl --update` and then `wsl --shutdown`: its kernel 6.6 has what is needed."
_NAMESPACE_LAYERS = ("namespaces", "identity", "root", "mount", "network", "capabilities")


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _is_filtered() -> bool:
    return "Seccomp:\t2" in _read("/proc/self/status")


def _landlock(error: int) -> str:
    if "microsoft" in _read("/proc/sys/kernel/osrelease").lower():
        return _WSL
    if error == errno.EOPNOTSUPP:
        return (
            "Landlock is built into this kernel but not enabled at boot. Put `landlock` at the front of the"
            " kernel's lsm= parameter, keeping what /sys/kernel/security/lsm lists, and reboot."
        )
    if error == errno.ERANGE:
        return f"dshgate needs ABI {LEAST_ABI}. Use Linux 6.2 or newer."
    cure = "Landlock is not built into this kernel. Use Linux 6.2 or newer with CONFIG_SECURITY_LANDLOCK=y."
    return f"{cure}\nOr else: {_FILTERED}" if _is_filtered() else cure


def _namespaces(layer: str, error: int) -> str:
    if error == errno.ENOSPC:
        return "The limit on namespaces is zero or used up. Raise it: sysctl user.max_user_namespaces=16384"
    if error == errno.EAGAIN:
        return "This user may start no more processes. Raise `ulimit -u`, or the unit's LimitNPROC=."
    if error not in (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EINVAL):
        return ""
    if _read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1" and not is_host_root():
        return _APPARMOR
    if _read("/proc/sys/kernel/unprivileged_userns_clone") == "0":
        return "User namespaces are turned off. Turn them on: sysctl kernel.unprivileged_userns_clone=1"
    if layer == "identity" and is_host_root():
        return (
            f"As root, a sandbox runs as uid {SPARE_HOST_ID}, never as uid 0. Give dshgate CAP_SETUID,"
            " CAP_SETGID and a user namespace that maps that uid, or run it as an ordinary user."
        )
    if _is_filtered():
        return _FILTERED
    if layer == "namespaces":
        return "dshgate needs a kernel with CONFIG_USER_NS=y, and cannot run inside a chroot."
    return ""


def _access(error: int) -> str:
    if error == errno.EROFS:
        return "Grant it for reading only, or make it writable: under systemd, add it to ReadWritePaths=."
    if is_host_root():
        return (
            "If its owner lacks that access, restore its mode. Else it cannot be id-mapped (NFS, WSL's"
            f" drives, a container without CAP_SYS_ADMIN). Give uid {SPARE_HOST_ID} access to it, or run"
            " dshgate as an ordinary user."
        )
    return "Give this user access to it, or take the grant out."


def cure_for(layer: str, error: int) -> str:
    if layer == "landlock" and error in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ERANGE, errno.EPERM):
        return _landlock(error)
    if layer == "libseccomp":
        return "Install libseccomp 2.5 or newer (libseccomp2 on Debian and Ubuntu), on x86_64 or aarch64."
    if layer == "seccomp":
        return "dshgate needs a kernel with CONFIG_SECCOMP_FILTER=y."
    if layer == "access":
        return _access(error)
    if layer == "mount" and error == errno.ELOOP:
        return "A link stands where a real path was checked. Remove it, or grant the path that it names."
    return _namespaces(layer, error) if layer in _NAMESPACE_LAYERS else ""


def explain(layer: str, error: int, detail: str) -> str:
    return f"the sandbox could not be built ({layer}: {detail}). {cure_for(layer, error)}".strip()
