"""A jail's pid 1: builds the jail around itself, starts the program, and ends when the gateway does.

When pid 1 ends the kernel kills everything in its namespace, so nothing outlives the control socket.
It tells the gateway, in this order: "program" (sent by the program's process, so that the kernel
attaches its pid), "ready", and "exit"; or "failed" at any point. Any byte back asks for a "socket".
"""

from __future__ import annotations

import marshal
import os
import resource
import select
import signal
import socket

from dshgate.sandbox_node.jail import identity, kernel, landlock, mounts, network
from dshgate.sandbox_node.jail.layer import Layer, LayerFailed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from dshgate.sandbox_node.jail.spec import Limits, Spec

CHANNEL_FD = 3
NICENESS = 5
# Locked: uid 0 gains nothing at exec, and no capability can be kept or made ambient.
_SECUREBITS = 0b11101111
_STACK_BYTES = 8 << 20
_PENDING_SIGNALS = 1024


def tell(control: socket.socket, message: tuple[str | int, ...], fds: Sequence[int] = ()) -> None:
    socket.send_fds(control, [marshal.dumps(message)], fds)


def close_all_but(*kept: int) -> None:
    first = 0
    for fd in sorted(kept):
        if fd > first:
            kernel.close_range(first, fd - 1)
        first = fd + 1
    kernel.close_range(first, 0xFFFFFFFF)


def build(spec: Spec, trees: dict[int, int], as_root: bool) -> list[int]:
    """Everything that needs the namespace's capabilities, then their end. Returns what the gateway gets."""
    mounts.copy_sources(spec["mounts"], trees)  # first, while the host's uid can still walk its own folders
    with Layer("identity"):
        identity.become_sandbox(as_root)
        socket.sethostname("dshgate")
        os.setsid()
    with Layer("root"):
        mounts.enter_root(spec, trees)
    with Layer("network"):
        sockets = network.configure(spec["network"])
    with Layer("capabilities"):
        _drop_privileges()
    mounts.confirm_access(spec["mounts"])
    return [kernel.pidfd_open(1), kernel.open_without_links("/tmp"), *sockets]


def _drop_privileges() -> None:
    kernel.prctl(kernel.PR_SET_SECUREBITS, _SECUREBITS)
    kernel.drop_bounding_set()
    kernel.clear_capabilities()
    kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)  # the program cannot look into pid 1; exec resets its own


def _set_limits(limits: Limits) -> None:
    for which, value in (
        (resource.RLIMIT_NPROC, limits["processes"] + 1),  # pid 1 counts too
        (resource.RLIMIT_NOFILE, limits["open_files"]),
        (resource.RLIMIT_FSIZE, limits["file_size"]),
        (resource.RLIMIT_DATA, limits["data"]),
        (resource.RLIMIT_STACK, _STACK_BYTES),
        (resource.RLIMIT_SIGPENDING, _PENDING_SIGNALS),
        (resource.RLIMIT_CORE, 1),  # 0 would still feed a piped core handler
        (resource.RLIMIT_MEMLOCK, 0),
        (resource.RLIMIT_NICE, 0),
        (resource.RLIMIT_RTPRIO, 0),
    ):
        ceiling = resource.getrlimit(which)[1]
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(which, (value, value))
    os.nice(NICENESS)


def _execute(spec: Spec, program_filter: bytes, channel: int, output: int, kept: tuple[int, int]) -> None:
    """In the program's process. The filter goes last, since it forbids the steps before it."""
    with Layer("descriptors"):
        for fd, source in enumerate((os.open("/dev/null", os.O_RDONLY), output, output, channel)):
            os.dup2(source, fd)
    with Layer("workspace", spec["cwd"]):
        os.chdir(spec["cwd"])
    with Layer("landlock"):
        landlock.restrict_self(spec)
    with Layer("rlimits"):
        close_all_but(0, 1, 2, CHANNEL_FD, *kept)  # those kept close at exec
        _set_limits(spec["limits"])
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with Layer("seccomp"):
        kernel.load_filter(program_filter)
    with Layer("exec", spec["argv"][0]):
        os.execve(spec["argv"][0], spec["argv"], spec["env"])


def start(spec: Spec, program_filter: bytes, control: socket.socket, channel: int, output: int) -> int:
    """Returns the program's pid once it has been executed, or has said why not."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    executed, executing = os.pipe()
    with Layer("exec"):
        pid = kernel.clone(0)
    if pid == 0:
        try:
            tell(control, ("program",))
            _execute(spec, program_filter, channel, output, (control.fileno(), executing))
        except LayerFailed as failure:
            tell(control, ("failed", *failure.args))
        finally:
            os._exit(1)
    os.close(executing)
    os.read(executed, 1)
    return pid


def watch(control: socket.socket, program: int) -> None:
    """Reap until the program ends or the gateway hangs up."""
    close_all_but(control.fileno())
    children = kernel.signalfd(signal.SIGCHLD)
    poller = select.poll()
    for fd in (control.fileno(), children):
        poller.register(fd, select.POLLIN)
    while True:
        for fd, _ in poller.poll():
            if fd == children:
                os.read(children, 4096)
                while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                    if reaped[0] == program:
                        tell(control, ("exit", os.waitstatus_to_exitcode(reaped[1])))
                        return
            elif control.recv(1):
                with socket.socket() as inside:
                    tell(control, ("socket",), [inside.fileno()])
            else:
                return
