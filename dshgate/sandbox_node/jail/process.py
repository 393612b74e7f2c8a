"""Starts the launcher. Light to import, so that a command can start it before its own imports."""

import importlib.util
import os
import socket
import subprocess
import sys
from functools import cache

from dshgate.sandbox_node.jail import kernel

# Where AppArmor reserves user namespaces for named programs, a root-owned copy of the interpreter goes here.
PROFILED_INTERPRETER = f"/usr/local/libexec/dshgate/python{sys.version_info.major}.{sys.version_info.minor}"
_BOOT = "import sys; sys.path += sys.argv[1:]; from dshgate.sandbox_node.jail.launcher import main; main()"

_running: tuple[subprocess.Popen[bytes], socket.socket] | None = None


def command() -> list[str]:
    interpreter = PROFILED_INTERPRETER if os.path.exists(PROFILED_INTERPRETER) else sys.executable
    folders = [os.path.abspath(os.path.join(__file__, "../../../.."))]
    if (pyseccomp := importlib.util.find_spec("pyseccomp")) and pyseccomp.origin:
        folders.append(os.path.dirname(pyseccomp.origin))
    return [interpreter, "-S", "-P", "-X", "utf8", "-c", _BOOT, *folders]


def _environment() -> dict[str, str]:
    """Only what finds the interpreter's own parts, for a copy of it too. No jail inherits this."""
    libraries = [os.environ.get("LD_LIBRARY_PATH", "")]
    if os.path.exists(PROFILED_INTERPRETER):
        libraries.append(f"{sys.base_prefix}/lib")
    home = f"{sys.base_prefix}:{sys.base_exec_prefix}"
    return {"PYTHONHOME": home, "LD_LIBRARY_PATH": ":".join(filter(None, libraries))}


@cache
def _errors() -> int:
    return kernel.memfd_create("launcher-errors")


def last_words() -> str:
    said = os.pread(_errors(), 1000, max(os.fstat(_errors()).st_size - 1000, 0)).decode(errors="replace")
    return "\n".join(["the launcher ended before the jail was built", *said.splitlines()[-3:]])


def launcher() -> socket.socket:
    """The socket of this process's launcher, which is started if it is not running."""
    global _running
    if _running is None or _running[0].poll() is not None:
        if _running:
            _running[1].close()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                command(),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=_errors(),
                cwd="/",
                env=_environment(),
                start_new_session=True,
            )
        _running = process, ours
    return _running[1]
